/* The tiles are dealt out to the readers in contiguous shares, and sent in rounds of a few tiles
 * from each. All ranks work out the same schedule, so nothing but tensor data has to be sent.
 *
 * A reader uploads its own segment of a tile straight to its place, and the other ranks' segments
 * to one half of its outbox. While round r is exchanged from there, round r + 1 is uploaded to the
 * other half, the workers read further ahead, and the device checks what round r - 1 completed. */
#include "ranks/shard/fill.h"

#include "base/crc32c.h"
#include "base/memory.h"

/* ---- Dividing a tile among the ranks ---- */

/* Where a rank's `size` bytes start in the slab, or NULL if they are not contiguous there. */
static const char *find_in_place(const cs_holding *holding, const cs_slab *slab, size_t size) {
    for (int b = 0; b < holding->count; b++) {
        cs_slice slice;
        if (cs_slab_slice(&slice, slab, &holding->boxes[b].global))
            return slice.size == size ? slice.in_place : NULL;
    }
    return slab->data;
}

static void pack(void *to, const cs_holding *holding, const cs_slab *slab, cs_range local) {
    for (int b = 0; b < holding->count; b++) {
        cs_slice slice;
        if (cs_slab_slice(&slice, slab, &holding->boxes[b].global))
            cs_runs_copy(
                to, cs_runs_of(&holding->boxes[b].local, &holding->local, slice.part, local.begin),
                slab->data, slice.runs, slab->dtype);
    }
}

/* False if every rank's segment is contiguous in the slab. It reads none of the slab's values. */
static bool needs_packing(const cs_slab *slab, const cs_tensor *tensor, cs_mesh mesh) {
    for (int rank = 0; rank < cs_mesh_size(mesh); rank++) {
        if (cs_split_twin(&tensor->split, mesh, rank) != rank)
            continue;
        cs_holding holding;
        cs_split_holding(&holding, &tensor->split, &tensor->shape, mesh, rank);
        cs_range local = cs_holding_overlap(&holding, &tensor->shape, slab->range);
        if (!find_in_place(&holding, slab, cs_dtype_bytes(slab->dtype, cs_range_length(local))))
            return true;
    }
    return false;
}

/* Packs the segments into `packed`, which has room for the slab times cs_split_repeats. Where none
 * needs that, `packed` may be NULL, and the send buffer is the slab itself. Replicas share a
 * segment. */
static void make_send_buffer(cs_send_buffer *send_buffer, const cs_slab *slab,
                             const cs_tensor *tensor, cs_mesh mesh, char *packed) {
    send_buffer->data = packed ? packed : slab->data;
    send_buffer->size = packed ? 0 : cs_slab_size(slab);
    for (int rank = 0; rank < cs_mesh_size(mesh); rank++) {
        int twin = cs_split_twin(&tensor->split, mesh, rank);
        if (twin != rank) {
            send_buffer->segments[rank] = send_buffer->segments[twin];
            continue;
        }
        cs_holding holding;
        cs_split_holding(&holding, &tensor->split, &tensor->shape, mesh, rank);
        cs_range local = cs_holding_overlap(&holding, &tensor->shape, slab->range);
        size_t size = cs_dtype_bytes(slab->dtype, cs_range_length(local));
        const char *start =
            packed ? packed + send_buffer->size : find_in_place(&holding, slab, size);
        if (packed) {
            pack(packed + send_buffer->size, &holding, slab, local);
            send_buffer->size += size;
        }
        uint64_t after = cs_dtype_bytes(slab->dtype, cs_shape_count(&holding.local) - local.end);
        send_buffer->segments[rank] = (cs_send_segment){(size_t)(start - send_buffer->data), size,
                                                        cs_crc_part(start, size, after)};
    }
}

/* ---- The rounds ---- */

typedef struct {
    cs_filling *filling;
    cs_group *group;
    int readers;
    int64_t next_tile, round;
    bool stopped; /* all ranks have learnt of a failure */
    void *outbox;
    cs_message *sends, *receives;
    size_t send_count, receive_count;
    size_t exchanged;     /* the receiver's `expected` when the last exchange started */
    uint32_t *remainders; /* the readers' tallies, by the items of the source */
    uint64_t *elements;
} exchange;

static cs_range share_of(const exchange *self, int rank) {
    if (rank >= self->readers)
        return (cs_range){0, 0};
    int64_t tiles = self->filling->tiling.tiles;
    return (cs_range){CS_CEIL_DIV(tiles * rank, self->readers),
                      CS_CEIL_DIV(tiles * (rank + 1), self->readers)};
}

/* The tiles that a reader sends in this round; perhaps none. */
static cs_range round_of(const exchange *self, int reader) {
    cs_range share = share_of(self, reader);
    int64_t length = self->filling->buffers.round_tiles;
    int64_t begin = CS_MIN(share.begin + self->round * length, share.end);
    return (cs_range){begin, CS_MIN(begin + length, share.end)};
}

/* What this rank holds of a tile; perhaps nothing. */
static cs_local_piece own_piece(const exchange *self, int64_t tile) {
    const cs_plan *plan = self->filling->plan;
    cs_local_piece piece;
    cs_range range = cs_tiling_find(&piece.flow, &self->filling->tiling, tile);
    size_t index = plan->flows[piece.flow].tensor;
    cs_holding holding;
    cs_catalog_holding(&holding, &plan->target, index, self->group->rank);
    piece.range = cs_holding_overlap(&holding, &plan->target.tensors[index].shape, range);
    return piece;
}

static cs_status read_tile(void *state, cs_tile *tile) {
    cs_filling *self = ((exchange *)state)->filling;
    const cs_plan *plan = self->plan;
    const cs_flow *flow = &plan->flows[tile->item];
    const cs_tensor *tensor = &plan->target.tensors[flow->tensor];
    cs_slab slab = {&tensor->shape, tile->range, cs_flow_dtype(plan, flow), tile->buffers[0]};
    bool packs = needs_packing(&slab, tensor, plan->target.mesh);
    cs_use_slot_for(tile, packs                       ? CS_PACK_BUFFER
                          : cs_flow_casts(plan, flow) ? CS_CAST_BUFFER
                                                      : CS_READ_BUFFER);
    CS_TRY(cs_reader_fill(&slab, &self->reader, cs_flow_origin(plan, flow), flow->source_role,
                          tile->range, tile->buffers[CS_READ_BUFFER],
                          cs_tile_scratch(tile, CS_PACK_BUFFER)));
    CS_TRY(cs_plan_cast(&slab, self->report, plan, flow, flow->roles[0],
                        tile->buffers[CS_CAST_BUFFER]));
    make_send_buffer(&self->send_buffers[tile->slot], &slab, tensor, plan->target.mesh,
                     packs ? tile->buffers[CS_PACK_BUFFER] : NULL);
    return CS_OK;
}

/* Uploads what the other ranks get of a send buffer, and lists the sends. That lies before the
 * rank's own segment and after it, unless another rank holds some of the same values. */
static cs_status upload_to_outbox(exchange *self, const cs_send_buffer *send_buffer, char *outbox) {
    cs_send_segment own = send_buffer->segments[self->group->rank];
    size_t gap_begin = own.offset, gap_end = own.offset + own.size;
    for (int rank = 0; rank < self->group->size; rank++) {
        cs_send_segment segment = send_buffer->segments[rank];
        if (rank == self->group->rank || segment.size == 0)
            continue;
        self->sends[self->send_count++] = (cs_message){rank, outbox + segment.offset, segment.size};
        if (segment.offset < gap_end && gap_begin < segment.offset + segment.size)
            gap_begin = gap_end = 0;
    }
    cs_uploader *uploader = &self->filling->uploader;
    CS_TRY(cs_uploader_add(uploader, outbox, send_buffer->data, gap_begin));
    return cs_uploader_add(uploader, outbox + gap_end, send_buffer->data + gap_end,
                           send_buffer->size - gap_end);
}

static cs_status upload_tile(exchange *self, const cs_tile *tile, int64_t number) {
    cs_filling *filling = self->filling;
    const cs_load_buffers *buffers = &filling->buffers;
    const cs_send_buffer *send_buffer = &filling->send_buffers[tile->slot];
    int own_rank = self->group->rank;
    for (int rank = 0; rank < self->group->size; rank++)
        filling->sent[rank] ^= cs_fold(send_buffer->segments[rank].remainder, tile->item);

    cs_send_segment own = send_buffer->segments[own_rank];
    if (own.size > 0) {
        void *place = cs_receiver_expect(&filling->receiver, own_piece(self, number), own_rank);
        CS_TRY(
            cs_uploader_add(&filling->uploader, place, send_buffer->data + own.offset, own.size));
    }
    if (self->group->size > 1) {
        int64_t place =
            (number - share_of(self, own_rank).begin) % (2 * (int64_t)buffers->round_tiles);
        CS_TRY(upload_to_outbox(self, send_buffer,
                                (char *)self->outbox + (size_t)place * buffers->budget.tile_size));
    }
    return cs_uploader_end_tile(&filling->uploader);
}

static void list_receives(exchange *self, int reader) {
    const cs_plan *plan = self->filling->plan;
    for (cs_range tiles = round_of(self, reader); tiles.begin < tiles.end; tiles.begin++) {
        cs_local_piece piece = own_piece(self, tiles.begin);
        size_t size = cs_dtype_bytes(cs_flow_dtype(plan, &plan->flows[piece.flow]),
                                     cs_range_length(piece.range));
        if (size > 0)
            self->receives[self->receive_count++] = (cs_message){
                reader, cs_receiver_expect(&self->filling->receiver, piece, reader), size};
    }
}

/* The agreement keeps any rank from waiting for the data of one that has failed. It also waits for
 * the exchange before, which frees that half of the outbox. */
static cs_status start_exchange(exchange *self, cs_status own) {
    cs_group *group = self->group;
    CS_TRY(cs_group_agree(group, own));
    for (int reader = 0; reader < self->readers; reader++)
        if (reader != group->rank)
            list_receives(self, reader);
    CS_TRY(cs_group_break_on(group, cs_uploader_wait(&self->filling->uploader)));
    return cs_group_start_exchange(group, self->sends, self->send_count, self->receives,
                                   self->receive_count);
}

/* `own` is this rank's status since the last round. If a failure leaves `stopped` false, the other
 * ranks have yet to learn of it. */
static cs_status end_round(exchange *self, cs_status own) {
    cs_receiver *receiver = &self->filling->receiver;
    cs_status status = start_exchange(self, own);
    if (status == CS_OK && receiver->inbox) /* it has no room for another round */
        status = cs_group_wait(self->group);
    self->stopped = status != CS_OK;
    CS_TRY(status);

    size_t arrived = receiver->inbox ? receiver->expected : self->exchanged;
    self->exchanged = receiver->expected;
    self->send_count = self->receive_count = 0;
    self->round++;
    return cs_receiver_check(receiver, arrived);
}

static cs_status send_tile(void *state, cs_tile *tile) {
    exchange *self = state;
    CS_TRY(upload_tile(self, tile, self->next_tile++));
    return self->next_tile == round_of(self, self->group->rank).end ? end_round(self, CS_OK)
                                                                    : CS_OK;
}

/* Each reader has seen a share of each of the source's tensors. Adds up the shares, and checks the
 * tensors that have been read whole. */
static cs_status check_fingerprints(exchange *self, size_t items) {
    const cs_reader *reader = &self->filling->reader;
    size_t own = (size_t)cs_range_length(reader->tensors) * CS_ROLE_COUNT;
    for (size_t i = 0; i < own; i++) {
        self->remainders[i] = reader->tallies[cs_item_index(i)][cs_item_role(i)].remainder;
        self->elements[i] = (uint64_t)reader->tallies[cs_item_index(i)][cs_item_role(i)].elements;
    }
    CS_TRY(cs_group_xor(self->group, self->remainders, items));
    CS_TRY(cs_group_sum(self->group, self->elements, items));
    cs_status status = CS_OK;
    for (size_t i = 0; status == CS_OK && i < own; i++)
        status = cs_reader_check_fingerprint(reader, cs_item_index(i), cs_item_role(i),
                                             self->remainders[i], (int64_t)self->elements[i]);
    return cs_group_agree(self->group, status);
}

static cs_status prepare(exchange *self, size_t items) {
    const cs_load_buffers *buffers = &self->filling->buffers;
    size_t messages = (size_t)buffers->round_tiles * (size_t)self->group->size;
    CS_TRY(CS_NEW(self->sends, messages));
    CS_TRY(CS_NEW(self->receives, messages));
    CS_TRY(CS_NEW(self->remainders, items));
    CS_TRY(CS_NEW(self->elements, items));
    cs_device *device = self->group->device;
    return device->kernels->alloc(device, &self->outbox, buffers->outbox_size);
}

static cs_status run(exchange *self) {
    cs_filling *filling = self->filling;
    cs_group *group = self->group;
    uint64_t items = (uint64_t)cs_range_length(filling->reader.tensors) * CS_ROLE_COUNT;
    CS_TRY(cs_group_max(group, &items, 1)); /* a rank that does not read knows of none */
    CS_TRY(cs_group_agree(group, prepare(self, items)));
    cs_range share = share_of(self, group->rank);
    int64_t round_tiles = filling->buffers.round_tiles, longest = share_of(self, 0).end;
    self->next_tile = share.begin;
    cs_job job = {.activity = "loading",
                  .tiling = &filling->tiling,
                  .share = &share,
                  .ring = &filling->uploader.ring,
                  .state = self,
                  .work = read_tile,
                  .in_turn = send_tile};
    cs_status status = cs_stream(&job, &group->context);
    while (!self->stopped && self->round * round_tiles < longest) {
        if (status == CS_OK)
            status =
                cs_progress(&group->context, "receiving",
                            cs_tiling_bytes_before(&filling->tiling, self->round * round_tiles),
                            cs_tiling_bytes_before(&filling->tiling, longest));
        status = end_round(self, status);
    }
    if (!self->stopped && status == CS_OK && filling->plan->source)
        status = cs_reader_end(&filling->reader);
    if (!self->stopped)
        status = cs_group_agree(group, status);
    if (!cs_group_is_broken(group)) /* even after a failure, since the group may be used again */
        CS_TRY(cs_group_end_exchange(group));
    return status == CS_OK && items > 0 ? check_fingerprints(self, items) : status;
}

cs_status cs_fill_by_exchange(cs_filling *filling) {
    exchange self = {filling, filling->group, .readers = filling->shard->readers};
    if (filling->receiver.inbox)
        self.readers = CS_MIN(self.readers, CS_MAX_PAGED_READERS);
    cs_status status = run(&self);
    cs_device *device = filling->group->device;
    device->kernels->free(device, self.outbox);
    free(self.sends);
    free(self.receives);
    free(self.remainders);
    free(self.elements);
    return status;
}
