#include "ranks/shard/fill.h"

#include "base/memory.h"

static size_t position_of_flow(const void *state, size_t item) {
    const cs_shard *shard = state;
    const cs_flow *flow = &shard->plan->flows[item];
    return shard->keeper->position(shard->keeper, flow->tensor, flow->roles[0]);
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
    CS_TRY(CS_NEW(self->parcels, slots));
    CS_TRY(CS_NEW(self->portions, slots * ranks));
    for (size_t i = 0; i < slots; i++)
        self->parcels[i].portions = &self->portions[i * ranks];
    CS_TRY(CS_NEW(self->sent, ranks));
    CS_TRY(cs_landing_begin(&self->landing, self->shard, self->report, buffers));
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
    CS_TRY(self->shard->mode == CS_OWN_READ ? cs_fill_from_own_files(self)
                                            : cs_fill_by_exchange(self));
    CS_TRY(cs_group_xor(group, self->sent, (size_t)group->size));
    return cs_group_agree(group, cs_landing_end(&self->landing, self->sent[group->rank]));
}

cs_status cs_shard_fill(cs_shard *shard, cs_report *report) {
    cs_group *group = shard->group;
    cs_filling self = {shard, group, shard->plan, report,
                       .buffers = cs_load_buffers_of(shard->budget, group->kind, group->size,
                                                     cs_shard_is_paged(shard))};
    cs_status status = run(&self);
    cs_uploader_free(&self.uploader);
    cs_landing_free(&self.landing);
    cs_reader_free(&self.reader);
    cs_file_close(&shard->plan->stash.file);
    cs_tiling_free(&self.tiling);
    cs_census_free(&self.census);
    free(self.parcels);
    free(self.portions);
    free(self.sent);
    return status;
}
