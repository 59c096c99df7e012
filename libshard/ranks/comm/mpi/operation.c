#include "ranks/comm/mpi/operation.h"

#include "convert.h"

/* The member that is `distance` places after this rank, or before it if negative, in a circle. */
static int member_at(const cs_subgroup *subgroup, int distance) {
    return (subgroup->member + distance + subgroup->size) % subgroup->size;
}

static int rank_of(const cs_subgroup *subgroup, int member) {
    return subgroup->first + member * subgroup->stride;
}

/* A message with member `peer`: up to `most` bytes from `offset` in the shard of member `owner`. */
static cs_message part_of_shard(const cs_subgroup *subgroup, int peer,
                                const cs_sharded_bytes *array, int owner, size_t offset,
                                size_t most) {
    size_t start = (size_t)owner * array->shard + offset;
    size_t end = CS_MIN((size_t)(owner + 1) * array->shard, array->size);
    if (start >= end)
        return (cs_message){rank_of(subgroup, peer), NULL, 0};
    return (cs_message){rank_of(subgroup, peer), array->data + start, CS_MIN(end - start, most)};
}

/* ---- Broadcast, exchange and all-gather ---- */

#define MAX_DIRECT_RANKS 32
#define MAX_PENDING 128

cs_status cs_run_broadcast(cs_channel *channel, const cs_operation *operation) {
    CS_TRY(cs_channel_post(channel, CS_BROADCAST, operation->items[0].message));
    return cs_channel_drain(channel);
}

cs_status cs_run_exchange(cs_channel *channel, const cs_operation *operation) {
    for (size_t i = 0; i < operation->count; i++)
        CS_TRY(cs_channel_post(channel, i < operation->receive_count ? CS_RECEIVE : CS_SEND,
                               operation->items[i].message));
    return cs_channel_drain(channel);
}

/* Each step's send meets the same step's receive, so a rank may drain after any step. */
cs_status cs_run_gather(cs_channel *channel, const cs_operation *operation) {
    const cs_subgroup *subgroup = operation->subgroup;
    for (size_t i = 0; i < operation->count; i++) {
        const cs_sharded_bytes *array = &operation->items[i].array;
        for (int distance = 1; distance < subgroup->size; distance++) {
            int to = member_at(subgroup, distance), from = member_at(subgroup, -distance);
            CS_TRY(
                cs_channel_post(channel, CS_SEND,
                                part_of_shard(subgroup, to, array, subgroup->member, 0, SIZE_MAX)));
            CS_TRY(cs_channel_post(channel, CS_RECEIVE,
                                   part_of_shard(subgroup, from, array, from, 0, SIZE_MAX)));
            if (channel->pending_count >= MAX_PENDING)
                CS_TRY(cs_channel_drain(channel));
        }
    }
    return cs_channel_drain(channel);
}

/* MPI's own gather takes fewer steps among many ranks, but not any size. */
cs_status cs_run_gather_to_all(cs_channel *channel, const cs_operation *operation) {
    const cs_sharded_bytes *array = &operation->items[0].array;
    if (channel->size <= MAX_DIRECT_RANKS || array->size > CS_MAX_TRANSFER)
        return cs_run_gather(channel, operation);
    cs_transfer gather = {.peer = CS_ALL_PEERS};
    int code = MPI_Iallgather(MPI_IN_PLACE, 0, MPI_BYTE, array->data, (int)array->shard, MPI_BYTE,
                              channel->world, &gather.request);
    CS_TRY(cs_channel_check(channel, code, "start a gather"));
    return cs_transfer_finish(channel, &gather);
}

/* ---- Reduce-scatter and all-reduce ----
 *
 * MPI's own reductions may add in any order, so these are built from sends. Each member adds up its
 * own shard, a piece at a time so that the work stays in cache: to its own values it adds those of
 * the member before it, then of the one before that, and so on. */

#define PIECE ((size_t)256 << 10) /* bytes */
#define RECEIVES_AHEAD 2
/* Sends take no scratch, and let a peer get on while this thread has no core. */
#define SENDS_AHEAD 32
/* Twice that, so that a slot is reused only for a send that the peer should long have taken. */
#define SEND_SLOTS ((size_t)2 * SENDS_AHEAD)

typedef struct {
    _Alignas(64) char arrivals[RECEIVES_AHEAD][PIECE];
    float sums[PIECE / 2], widened[PIECE / 2]; /* for 16-bit values */
} scratch;

_Static_assert(sizeof(scratch) <= CS_COMM_SCRATCH_SIZE, "the scratch keeps to its stated bound");

/* In one step, every member sends a piece `distance` places on and receives one from as far back.
 * All go through the same steps. */
typedef struct {
    size_t number;
    size_t array, offset;
    int distance;
} step;

typedef struct {
    cs_channel *channel;
    const cs_operation *operation;
    scratch *scratch;
    step to_send, to_receive;
    cs_transfer sends[SEND_SLOTS], receives[RECEIVES_AHEAD];
} reduction;

static bool is_past_end(const cs_operation *operation, const step *at) {
    return at->array == operation->count;
}

static void advance(const cs_operation *operation, step *at) {
    at->number++;
    if (++at->distance < operation->subgroup->size)
        return;
    at->distance = 1;
    at->offset += PIECE;
    if (at->offset >= operation->items[at->array].array.shard) {
        at->offset = 0;
        at->array++;
    }
}

static cs_message piece_of(const cs_operation *operation, const step *at, int owner, int peer) {
    return part_of_shard(operation->subgroup, peer, &operation->items[at->array].array, owner,
                         at->offset, PIECE);
}

/* The piece that a step adds to, with the rank that its addend comes from. */
static cs_message own_piece(const cs_operation *operation, const step *at) {
    const cs_subgroup *subgroup = operation->subgroup;
    return piece_of(operation, at, subgroup->member, member_at(subgroup, -at->distance));
}

/* Starts the transfers that there is room for once `done` steps are over. */
static cs_status run_ahead(reduction *self, size_t done) {
    const cs_operation *operation = self->operation;
    for (step *at = &self->to_send; !is_past_end(operation, at) && at->number < done + SENDS_AHEAD;
         advance(operation, at)) {
        cs_transfer *send = &self->sends[at->number % SEND_SLOTS];
        if (at->number >= SEND_SLOTS)
            CS_TRY(cs_transfer_finish(self->channel, send));
        int to = member_at(operation->subgroup, at->distance);
        CS_TRY(cs_transfer_start(self->channel, send, CS_SEND, piece_of(operation, at, to, to)));
    }
    for (step *at = &self->to_receive;
         !is_past_end(operation, at) && at->number < done + RECEIVES_AHEAD;
         advance(operation, at)) {
        size_t slot = at->number % RECEIVES_AHEAD;
        cs_message addend = own_piece(operation, at);
        addend.data = self->scratch->arrivals[slot];
        CS_TRY(cs_transfer_start(self->channel, &self->receives[slot], CS_RECEIVE, addend));
    }
    return CS_OK;
}

static void add(float *restrict sums, const float *restrict addends, size_t count) {
    for (size_t i = 0; i < count; i++)
        sums[i] += addends[i];
}

/* Host memory's cast cannot fail. A sum that overflows becomes infinite. */
static void cast(cs_device *device, void *to, cs_dtype to_dtype, const void *from,
                 cs_dtype from_dtype, size_t count) {
    cs_cast_counts ignored = {0};
    device->kernels->cast(device, to, to_dtype, from, from_dtype, (int64_t)count, false, &ignored);
}

/* 16-bit values are summed in fp32, and rounded after the last addend. */
static void add_arrival(reduction *self, const step *at) {
    cs_message own = own_piece(self->operation, at);
    const void *arrival = self->scratch->arrivals[at->number % RECEIVES_AHEAD];
    cs_dtype dtype = self->operation->dtype;
    size_t count = own.size / cs_float_size(dtype);
    if (dtype == CS_F32) {
        add(own.data, arrival, count);
        return;
    }
    cs_device *device = self->channel->device;
    float *sums = self->scratch->sums, *widened = self->scratch->widened;
    if (at->distance == 1)
        cast(device, sums, CS_F32, own.data, dtype, count);
    cast(device, widened, CS_F32, arrival, dtype, count);
    add(sums, widened, count);
    if (at->distance == self->operation->subgroup->size - 1)
        cast(device, own.data, dtype, sums, CS_F32, count);
}

cs_status cs_run_reduce_scatter(cs_channel *channel, const cs_operation *operation) {
    step at = {.distance = 1};
    reduction self = {.channel = channel,
                      .operation = operation,
                      .scratch = channel->scratch,
                      .to_send = at,
                      .to_receive = at};
    for (; !is_past_end(operation, &at); advance(operation, &at)) {
        CS_TRY(run_ahead(&self, at.number));
        CS_TRY(cs_transfer_finish(channel, &self.receives[at.number % RECEIVES_AHEAD]));
        add_arrival(&self, &at);
    }
    for (size_t i = 0; i < CS_MIN(at.number, SEND_SLOTS); i++)
        CS_TRY(cs_transfer_finish(channel, &self.sends[i]));
    return CS_OK;
}

/* Each sum is made by one member alone, so all get the same bits. */
cs_status cs_run_all_reduce(cs_channel *channel, const cs_operation *operation) {
    CS_TRY(cs_run_reduce_scatter(channel, operation));
    return cs_run_gather(channel, operation);
}
