#include "ranks/shard/receiver.h"

#include "base/memory.h"

static int64_t local_count(const cs_receiver *self, size_t flow) {
    cs_shape local = cs_shard_local_shape(self->shard, self->shard->plan->flows[flow].tensor);
    return cs_shape_count(&local);
}

cs_status cs_receiver_begin(cs_receiver *self, cs_shard *shard, cs_report *report,
                            const cs_load_buffers *buffers) {
    size_t flows = shard->plan->flow_count;
    *self = (cs_receiver){shard, report, .tile_size = buffers->budget.tile_size,
                          .capacity = CS_MAX(flows, CS_MAX_PAGED_READERS)};
    CS_TRY(CS_NEW(self->items, self->capacity));
    CS_TRY(CS_NEW(self->missing, flows));
    for (size_t i = 0; i < flows; i++)
        self->missing[i] = local_count(self, i);

    cs_device *device = shard->group->device;
    void *memory;
    if (buffers->inbox_size > 0) {
        CS_TRY(device->kernels->alloc(device, &memory, buffers->inbox_size));
        self->inbox = memory;
        return CS_OK;
    }
    CS_TRY(device->kernels->alloc(device, &memory, flows * sizeof *self->remainders));
    self->remainders = memory;
    return device->kernels->zero(device, memory, flows * sizeof *self->remainders);
}

void cs_receiver_free(cs_receiver *self) {
    if (!self->shard)
        return;
    cs_device *device = self->shard->group->device;
    device->kernels->free(device, self->inbox);
    device->kernels->free(device, self->remainders);
    free(self->missing);
    free(self->items);
}

static char *inbox_tile(const cs_receiver *self, int tile) {
    return self->inbox + (size_t)tile * self->tile_size;
}

static void expect(cs_receiver *self, cs_local_piece piece, const char *data) {
    self->items[self->expected++ % self->capacity] = (cs_arrival){piece, data};
}

void *cs_receiver_expect(cs_receiver *self, cs_local_piece piece, int reader) {
    if (self->inbox) {
        expect(self, piece, inbox_tile(self, reader));
        return inbox_tile(self, reader);
    }
    const cs_plan *plan = self->shard->plan;
    const cs_flow *flow = &plan->flows[piece.flow];
    char *local = cs_shard_data(self->shard, flow->tensor, flow->roles[0]);
    self->missing[piece.flow] -= cs_range_length(piece.range);
    if (self->missing[piece.flow] == 0)
        expect(self, (cs_local_piece){piece.flow, {0, local_count(self, piece.flow)}}, local);
    return local + cs_dtype_bytes(cs_flow_dtype(plan, flow), piece.range.begin);
}

static cs_status hand_over(cs_shard *shard, size_t index, cs_role role, cs_range range,
                           const void *data) {
    const cs_tensor *tensor = &shard->plan->target.tensors[index];
    if (!tensor->is_buffer)
        return shard->hooks->put(shard->hooks, index, role, range, data);
    cs_device *device = shard->group->device;
    char *local = cs_shard_data(shard, index, role);
    return device->kernels->copy(device, local + cs_dtype_bytes(tensor->dtype[role], range.begin),
                                 data, cs_dtype_bytes(tensor->dtype[role], cs_range_length(range)));
}

typedef struct {
    uint32_t remainder;
    cs_local_counts counts;
} piece_check;

static cs_status take_from_inbox(cs_receiver *self, cs_local_piece piece, const void *data) {
    cs_shard *shard = self->shard;
    const cs_flow *flow = &shard->plan->flows[piece.flow];
    cs_dtype dtype = cs_flow_dtype(shard->plan, flow);
    cs_role first = flow->roles[0], last = flow->roles[flow->role_count - 1];
    cs_device *device = shard->group->device;
    const cs_kernels *kernels = device->kernels;
    void *derived = inbox_tile(self, CS_MAX_PAGED_READERS);
    piece_check found, *on_device = (piece_check *)inbox_tile(self, CS_MAX_PAGED_READERS + 2);

    CS_TRY(kernels->zero(device, on_device, sizeof found));
    CS_TRY(kernels->checksum(device, &on_device->remainder, data,
                             cs_dtype_bytes(dtype, cs_range_length(piece.range))));
    CS_TRY(hand_over(shard, flow->tensor, first, piece.range, data));
    if (last != first) {
        CS_TRY(cs_shard_derive(derived, data, &on_device->counts, shard, flow, piece.range));
        CS_TRY(hand_over(shard, flow->tensor, last, piece.range, derived));
    }
    CS_TRY(kernels->download(device, &found, on_device, sizeof found));
    CS_TRY(kernels->finish(device));

    uint64_t after = cs_dtype_bytes(dtype, local_count(self, piece.flow) - piece.range.end);
    self->found ^= cs_fold(cs_crc_shift(found.remainder, after), piece.flow);
    return cs_plan_account(self->report, shard->plan, flow->tensor, last, found.counts.originals);
}

static cs_status check_in_place(cs_receiver *self, cs_local_piece whole, const void *data) {
    const cs_plan *plan = self->shard->plan;
    cs_device *device = self->shard->group->device;
    size_t size = cs_dtype_bytes(cs_flow_dtype(plan, &plan->flows[whole.flow]), whole.range.end);
    return device->kernels->checksum(device, &self->remainders[whole.flow], data, size);
}

cs_status cs_receiver_check(cs_receiver *self, size_t expected) {
    while (self->checked < expected) {
        cs_arrival item = self->items[self->checked++ % self->capacity];
        CS_TRY((self->inbox ? take_from_inbox : check_in_place)(self, item.piece, item.data));
    }
    return CS_OK;
}

static cs_status add_up(cs_receiver *self) {
    size_t flows = self->shard->plan->flow_count;
    CS_SCOPED(cs_text) on_host = {0};
    CS_TRY(cs_text_allocate(&on_host, flows * sizeof(uint32_t)));
    cs_device *device = self->shard->group->device;
    CS_TRY(device->kernels->finish(device)); /* a copy to unpinned memory has no deadline */
    CS_TRY(device->kernels->download(device, on_host.data, self->remainders, on_host.length));
    CS_TRY(device->kernels->finish(device));
    for (size_t i = 0; i < flows; i++)
        self->found ^= cs_fold(((uint32_t *)on_host.data)[i], i);
    return CS_OK;
}

cs_status cs_receiver_end(cs_receiver *self, uint32_t sent) {
    CS_TRY(cs_receiver_check(self, self->expected));
    if (!self->inbox)
        CS_TRY(add_up(self));
    if (self->found != sent)
        return cs_fail(CS_SYSTEM, "the shard in memory is not what was read; suspect the network, "
                                  "the device or its memory");
    return CS_OK;
}
