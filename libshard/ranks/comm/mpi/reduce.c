/* Sums. Each member adds up its own share, a piece at a time so that the work stays in cache: to
 * its own values, those of the member before it, then of the one before that, and so on. */
#include "convert.h"
#include "ranks/comm/mpi/operation.h"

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
    if (++at->distance < operation->team->size)
        return;
    at->distance = 1;
    at->offset += PIECE;
    if (at->offset >= operation->items[at->array].array.share) {
        at->offset = 0;
        at->array++;
    }
}

static cs_message piece_of(const cs_operation *operation, const step *at, int owner, int peer) {
    return cs_part_of_share(operation->team, peer, &operation->items[at->array].array, owner,
                            at->offset, PIECE);
}

/* The piece that a step adds to, with the rank that its addend comes from. */
static cs_message own_piece(const cs_operation *operation, const step *at) {
    const cs_team *team = operation->team;
    return piece_of(operation, at, team->member, cs_member_at(team, -at->distance));
}

/* Starts the transfers that there is room for once `done` steps are over. */
static cs_status run_ahead(reduction *self, size_t done) {
    const cs_operation *operation = self->operation;
    for (step *at = &self->to_send; !is_past_end(operation, at) && at->number < done + SENDS_AHEAD;
         advance(operation, at)) {
        cs_transfer *send = &self->sends[at->number % SEND_SLOTS];
        if (at->number >= SEND_SLOTS)
            CS_TRY(cs_transfer_finish(self->channel, send));
        int to = cs_member_at(operation->team, at->distance);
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
    if (at->distance == self->operation->team->size - 1)
        cast(device, own.data, dtype, sums, CS_F32, count);
}

cs_status cs_run_reduce(cs_channel *channel, const cs_operation *operation) {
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
    CS_TRY(cs_run_reduce(channel, operation));
    return cs_run_gather(channel, operation);
}
