#include "ranks/shard/fill.h"

#include "base/memory.h"

/* ---- Without an exchange. The source has the plan's layout, or generates its values, so each rank
 * gets its own boxes from it. ---- */

/* As cs_plan_cast, but the report leaves replicas out: the rank with the original counts them. */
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
                        {self->plan->store, cs_flow_origin(self->plan, flow), flow->source_role},
                        cs_tile_scratch(tile, CS_PACK_BUFFER)};
    cs_range all = cs_ref_range(local.tensor);
    CS_TRY(self->plan->source->init.enabled
               ? read_boxes(&local, &holding)
               : cs_list_pieces(local.tensor, &(cs_piece_query){all, read_piece, &local,
                                                                .ranks = {self->group->rank, 1}}));
    cs_fingerprints_add(&self->fingerprints, tile->item, flow->tensor, &slab,
                        tile->buffers[CS_PACK_BUFFER]);
    CS_TRY(cast_own(&slab, self, flow, &holding, tile->buffers[CS_CAST_BUFFER]));
    cs_send_buffer *send_buffer = &self->send_buffers[tile->slot];
    send_buffer->data = slab.data;
    send_buffer->size = cs_slab_size(&slab);
    send_buffer->segments[0].remainder = cs_slab_remainder(&slab);
    return CS_OK;
}

static cs_status upload_own(void *state, cs_tile *tile) {
    cs_filling *self = state;
    const cs_send_buffer *send_buffer = &self->send_buffers[tile->slot];
    cs_local_piece piece = {tile->item, tile->range};
    self->sent[self->group->rank] ^= cs_fold(send_buffer->segments[0].remainder, tile->item);
    CS_TRY(cs_uploader_add(&self->uploader, cs_receiver_expect(&self->receiver, piece, 0),
                           send_buffer->data, send_buffer->size));
    CS_TRY(cs_uploader_end_tile(&self->uploader));
    CS_TRY(cs_uploader_wait(&self->uploader));
    return cs_receiver_check(&self->receiver, self->receiver.expected);
}

static cs_status read_all(cs_filling *self) {
    CS_TRY(cs_fingerprints_begin(&self->fingerprints, self->group, &self->plan->target,
                                 self->plan->flow_count));
    cs_job job = {.activity = "loading",
                  .tiling = &self->tiling,
                  .ring = &self->uploader.ring,
                  .state = self,
                  .work = read_own,
                  .in_turn = upload_own};
    CS_TRY(cs_stream(&job, &self->group->context));
    return cs_reader_end(&self->reader);
}

static cs_status check_own_fingerprints(const cs_filling *self) {
    for (size_t i = 0; i < self->plan->flow_count; i++) {
        const cs_flow *flow = &self->plan->flows[i];
        if (cs_fingerprints_check(&self->fingerprints, i, flow->tensor, flow->source_role) != CS_OK)
            return cs_fail(CS_DAMAGED, "%s: %s; `coloshard verify` tells which",
                           self->plan->source->contents.path, cs_last_error());
        CS_TRY(cs_reader_check_fingerprint(
            &self->reader, cs_flow_origin(self->plan, flow), flow->source_role,
            self->fingerprints.entries[i].remainder,
            cs_shape_count(&self->plan->target.tensors[flow->tensor].shape)));
    }
    return CS_OK;
}

static cs_status fill_from_own_files(cs_filling *self) {
    CS_TRY(cs_group_agree(self->group, read_all(self)));
    CS_TRY(cs_fingerprints_combine(&self->fingerprints));
    return cs_group_agree(self->group, check_own_fingerprints(self));
}

/* ---- Either way ---- */

static size_t position_of_flow(const void *state, size_t item) {
    const cs_shard *shard = state;
    const cs_flow *flow = &shard->plan->flows[item];
    return shard->hooks->position(shard->hooks, flow->tensor, flow->roles[0]);
}

static cs_status tile_flows(cs_filling *self) {
    const cs_catalog *target = &self->plan->target;
    bool own = self->shard->mode == CS_OWN_READ;
    self->tiling.budget = self->buffers.budget;
    for (size_t i = 0; i < self->plan->flow_count; i++) {
        const cs_flow *flow = &self->plan->flows[i];
        const cs_tensor *tensor = &target->tensors[flow->tensor];
        cs_shape shape = own ? cs_shard_local_shape(self->shard, flow->tensor) : tensor->shape;
        size_t copies = own ? 1 : (size_t)cs_split_repeats(&tensor->split, target->mesh);
        CS_TRY(cs_tiling_add(
            &self->tiling, i, (cs_range){0, cs_shape_count(&shape)}, flow->source_dtype,
            copies * cs_room_for(flow->source_dtype, cs_flow_dtype(self->plan, flow))));
    }
    if (cs_shard_is_paged(self->shard))
        cs_tiling_sort(&self->tiling, position_of_flow, self->shard);
    return CS_OK;
}

static cs_status prepare(cs_filling *self) {
    const cs_load_buffers *buffers = &self->buffers;
    size_t ranks = (size_t)self->group->size, slots = (size_t)buffers->ring.slots;
    CS_TRY(tile_flows(self));
    CS_TRY(CS_NEW(self->send_buffers, slots));
    CS_TRY(CS_NEW(self->segments, slots * ranks));
    for (size_t i = 0; i < slots; i++)
        self->send_buffers[i].segments = &self->segments[i * ranks];
    CS_TRY(CS_NEW(self->sent, ranks));
    CS_TRY(cs_receiver_begin(&self->receiver, self->shard, self->report, buffers));
    size_t slot_size = self->plan->source ? buffers->budget.tile_size : 0; /* only a reader's */
    CS_TRY(cs_uploader_begin(&self->uploader, self->group->device, buffers->ring, slot_size));
    if (!self->plan->source)
        return CS_OK;
    const cs_context *context = &self->plan->source->context;
    CS_TRY(cs_stash_fill(&self->shard->plan->stash, cs_temporary_folder(), context));
    return cs_reader_begin(&self->reader, self->plan->store, context, NULL);
}

static cs_status run(cs_filling *self) {
    cs_group *group = self->group;
    CS_TRY(cs_group_agree(group, prepare(self)));
    CS_TRY(self->shard->mode == CS_OWN_READ ? fill_from_own_files(self)
                                            : cs_fill_by_exchange(self));
    CS_TRY(cs_group_xor(group, self->sent, (size_t)group->size));
    return cs_group_agree(group, cs_receiver_end(&self->receiver, self->sent[group->rank]));
}

cs_status cs_shard_fill(cs_shard *shard, cs_report *report) {
    cs_group *group = shard->group;
    cs_filling self = {shard, group, shard->plan, report,
                       .buffers = cs_load_buffers_of(shard->budget, group->kind, group->size,
                                                     cs_shard_is_paged(shard))};
    cs_status status = run(&self);
    cs_uploader_free(&self.uploader);
    cs_receiver_free(&self.receiver);
    cs_reader_free(&self.reader);
    cs_file_close(&shard->plan->stash.file);
    cs_tiling_free(&self.tiling);
    cs_fingerprints_free(&self.fingerprints);
    free(self.send_buffers);
    free(self.segments);
    free(self.sent);
    return status;
}
