#include "ranks/comm/mpi/channel.h"

#include "base/clock.h"
#include "base/memory.h"
#include "ranks/comm/mpi/roll_call.h"

/* Seconds, for a wait beside the caller's computing. */
#define SPIN 50e-6
#define LONGEST_NAP 500e-6

#define ANSWER_AFTER_SECONDS 0.1

cs_status cs_channel_check(cs_channel *channel, int code, const char *action) {
    if (code == MPI_SUCCESS)
        return CS_OK;
    char cause[MPI_MAX_ERROR_STRING] = "";
    int length;
    MPI_Error_string(code, cause, &length);
    return cs_channel_fail(channel, CS_SYSTEM, "MPI failed to %s: %s", action, cause);
}

cs_status cs_transfer_start(cs_channel *channel, cs_transfer *transfer, cs_direction way,
                            cs_message message) {
    int size = (int)message.size, peer = message.peer;
    *transfer = (cs_transfer){MPI_REQUEST_NULL, way == CS_BROADCAST ? CS_ALL_PEERS : peer};
    if (size == 0)
        return CS_OK;
    MPI_Comm world = channel->world;
    MPI_Request *request = &transfer->request;
    int code = way == CS_SEND ? MPI_Isend(message.data, size, MPI_BYTE, peer, 0, world, request)
               : way == CS_RECEIVE
                   ? MPI_Irecv(message.data, size, MPI_BYTE, peer, 0, world, request)
                   : MPI_Ibcast(message.data, size, MPI_BYTE, peer, world, request);
    return cs_channel_check(channel, code, "start a transfer");
}

/* The cores are busy computing, so the later the peer is, the more rarely it is polled. */
static void nap(double waited) {
    if (waited > SPIN)
        nanosleep(&(struct timespec){.tv_nsec = (long)(1e9 * CS_MIN(waited / 4, LONGEST_NAP))},
                  NULL);
}

cs_status cs_transfer_finish(cs_channel *channel, cs_transfer *transfer) {
    double start = cs_now(), awaited_since = start;
    for (;;) {
        int done, code = MPI_Test(&transfer->request, &done, MPI_STATUS_IGNORE);
        if (code != MPI_SUCCESS || done)
            return cs_channel_check(channel, code, "transfer");
        if (cs_now() - start > ANSWER_AFTER_SECONDS)
            cs_roll_call_answer(channel);
        switch (atomic_load(&channel->caller)) {
        case CS_CALLER_WAITS:
            if (!cs_keep_waiting(awaited_since, channel->timeout))
                return cs_roll_call(channel, transfer->peer);
            break;
        case CS_CALLER_COMPUTES:
            awaited_since = cs_now();
            nap(awaited_since - start);
            break;
        case CS_CALLER_LEFT: return cs_channel_fail(channel, CS_CANCELLED, "left the other ranks");
        }
    }
}

static cs_status make_room(cs_channel *channel) {
    if (channel->pending_count < channel->capacity)
        return CS_OK;
    size_t capacity = CS_MAX(2 * channel->capacity, 64);
    cs_transfer *pending = reallocarray(channel->pending, capacity, sizeof *pending);
    if (!pending)
        return cs_channel_fail(channel, CS_SYSTEM, "out of memory");
    channel->pending = pending;
    channel->capacity = capacity;
    return CS_OK;
}

cs_status cs_channel_post(cs_channel *channel, cs_direction way, cs_message message) {
    for (size_t done = 0; done < message.size; done += CS_MAX_TRANSFER) {
        cs_message part = {message.peer, (char *)message.data + done,
                           CS_MIN(message.size - done, CS_MAX_TRANSFER)};
        CS_TRY(make_room(channel));
        CS_TRY(cs_transfer_start(channel, &channel->pending[channel->pending_count++], way, part));
    }
    return CS_OK;
}

cs_status cs_channel_drain(cs_channel *channel) {
    for (size_t i = 0; i < channel->pending_count; i++)
        CS_TRY(cs_transfer_finish(channel, &channel->pending[i]));
    channel->pending_count = 0;
    return CS_OK;
}
