/* The source has the plan's layout, or generates its values, so each rank gets its own boxes from
 * it and nothing is sent. */
#include "ranks/shard/fill.h"

/* As cs_plan_cast, but what happens to a replica is counted on the rank with the original. */
static cs_status cast_own(cs_slab *slab, cs_filling *self, const cs_flow *flow,
                          const cs_holding *holding, char *buffer) {
    cs_dtype dtype = cs_flow_dtype(self->plan, flow);
    if (dtype == slab->dtype)
        return CS_OK;
    for (cs_range left = slab->range; left.begin < left.end;) {
        cs_stretch stretch = cs_holding_stretch(holding, left);
        int64_t done = left.begin - slab->range.begin;
        cs_slab part = {slab->shape, stretch.range, slab->dtype,
                        (char *)slab->data + cs_dtype_bytes(slab->dtype, done)};
        CS_TRY(cs_plan_cast(&part, stretch.is_replica ? &(cs_report){0} : self->report, self->plan,
                            flow, flow->roles[0], buffer + cs_dtype_bytes(dtype, done)));
        left.begin = stretch.range.end;
    }
    slab->dtype = dtype;
    slab->data = buffer;
    return CS_OK;
}

/* A slab of the rank's local tensor, and the source's tensor that fills it. */
typedef struct {
    const cs_slab *slab;
    cs_reader *reader;
    cs_ref tensor;
    cs_scratch scratch;
} local_slab;

static cs_status read_piece(void *user, const cs_piece *piece) {
    const local_slab *self = user;
    cs_piece local = *piece;
    local.shape = self->slab->shape;
    local.box = piece->local;
    return cs_reader_fill_piece(self->slab, self->reader, self->tensor, &local, self->scratch);
}

/* For a source that has no pieces by rank: each box is a strided piece of the whole tensor. */
static cs_status read_boxes(local_slab *self, const cs_holding *holding) {
    const cs_shape *whole = &cs_ref_tensor(self->tensor)->shape;
    int64_t strides[CS_MAX_DIMS];
    cs_shape_strides(strides, whole);
    for (const cs_held_box *box = holding->boxes; box < holding->boxes + holding->count; box++)
        CS_TRY(read_piece(self, &(cs_piece){.source = self->tensor,
                                            .first = cs_box_span(&box->global, whole).begin,
                                            .strides = strides,
                                            .is_exclusive = true,
                                            .local = box->local}));
    return CS_OK;
}

static cs_status read_own(void *state, cs_tile *tile) {
    cs_filling *self = state;
    const cs_flow *flow = &self->plan->flows[tile->item];
    cs_use_slot_for(tile, cs_flow_casts(self->plan, flow) ? CS_CAST_BUFFER : CS_READ_BUFFER);
    cs_holding holding;
    cs_catalog_holding(&holding, &self->plan->target, flow->tensor, self->group->rank);
    cs_slab slab = {&holding.local, tile->range, flow->source_dtype, tile->buffers[CS_READ_BUFFER]};
    local_slab local = {&slab,
                        &self->reader,
                        {self->plan->store, flow->source_tensor, flow->source_role},
                        cs_tile_scratch(tile, CS_PACK_BUFFER)};
    cs_range all = {0, cs_shape_count(&cs_ref_tensor(local.tensor)->shape)};
    CS_TRY(self->plan->source->init.enabled
               ? read_boxes(&local, &holding)
               : cs_list_pieces(local.tensor, &(cs_piece_query){all, read_piece, &local,
                                                                .ranks = {self->group->rank, 1}}));
    cs_census_add(&self->census, tile->item, flow->tensor, &slab, tile->buffers[CS_PACK_BUFFER]);
    CS_TRY(cast_own(&slab, self, flow, &holding, tile->buffers[CS_CAST_BUFFER]));
    cs_parcel *parcel = &self->parcels[tile->slot];
    parcel->data = slab.data;
    parcel->size = cs_slab_size(&slab);
    parcel->portions[0].remainder = cs_slab_remainder(&slab);
    return CS_OK;
}

static cs_status upload_own(void *state, cs_tile *tile) {
    cs_filling *self = state;
    const cs_parcel *parcel = &self->parcels[tile->slot];
    cs_local_piece piece = {tile->item, tile->range};
    self->sent[self->group->rank] ^= cs_fold(parcel->portions[0].remainder, tile->item);
    CS_TRY(cs_uploader_add(&self->uploader, cs_landing_expect(&self->landing, piece, 0),
                           parcel->data, parcel->size));
    CS_TRY(cs_uploader_end_tile(&self->uploader));
    CS_TRY(cs_uploader_follow(&self->uploader));
    return cs_landing_check(&self->landing, self->landing.expected);
}

static cs_status read_all(cs_filling *self) {
    CS_TRY(
        cs_census_begin(&self->census, self->group, &self->plan->target, self->plan->flow_count));
    cs_job job = {.activity = "loading",
                  .tiling = &self->tiling,
                  .ring = &self->uploader.ring,
                  .state = self,
                  .work = read_own,
                  .in_turn = upload_own};
    CS_TRY(cs_stream(&job, &self->group->context));
    return cs_reader_end(&self->reader);
}

static cs_status check_census(const cs_filling *self) {
    for (size_t i = 0; i < self->plan->flow_count; i++) {
        const cs_flow *flow = &self->plan->flows[i];
        if (cs_census_check(&self->census, i, flow->tensor, flow->source_role) != CS_OK)
            return cs_fail(CS_DAMAGED, "%s: %s; `coloshard verify` tells which",
                           self->plan->source->contents.path, cs_last_error());
        CS_TRY(cs_reader_check_fingerprint(
            &self->reader, flow->source_tensor, flow->source_role,
            self->census.entries[i].remainder,
            cs_shape_count(&self->plan->target.tensors[flow->tensor].shape)));
    }
    return CS_OK;
}

cs_status cs_fill_from_own_files(cs_filling *self) {
    CS_TRY(cs_group_agree(self->group, read_all(self)));
    CS_TRY(cs_census_combine(&self->census));
    return cs_group_agree(self->group, check_census(self));
}
