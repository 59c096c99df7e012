#include "ranks/comm/mpi/channel.h"

#include "base/clock.h"
#include "base/memory.h"

#include <assert.h>
#include <string.h>

/* ---- Naming the rank that holds up a job ----
 *
 * The rank that this one waits for may itself be waiting for another. So at its deadline a rank
 * sends a heartbeat to all, and each rank that is in a wait answers with its own. Those that are
 * not heard from within LISTENING_SECONDS are the missing ones. */

#define HEARTBEAT_TAG 1
#define LISTENING_SECONDS 1.0

/* The messages are never received: they stay as the list of who is there. */
static bool has_heard(const cs_channel *channel, int peer) {
    int found = 0;
    MPI_Iprobe(peer, HEARTBEAT_TAG, channel->world, &found, MPI_STATUS_IGNORE);
    return found;
}

static void send_heartbeat(cs_channel *channel) {
    for (int peer = 0; !channel->has_sent_heartbeat && peer < channel->size; peer++)
        if (peer != channel->rank && MPI_Isend(NULL, 0, MPI_BYTE, peer, HEARTBEAT_TAG,
                                               channel->world, &channel->heartbeat) == MPI_SUCCESS)
            MPI_Request_free(&channel->heartbeat);
    channel->has_sent_heartbeat = true;
}

static void answer_heartbeat(cs_channel *channel) {
    if (channel->has_joined && has_heard(channel, MPI_ANY_SOURCE))
        send_heartbeat(channel);
}

static int count_missing(const cs_channel *channel, int *first) {
    int missing = 0;
    for (int peer = 0; peer < channel->size; peer++)
        if (peer != channel->rank && !has_heard(channel, peer) && missing++ == 0)
            *first = peer;
    return missing;
}

/* Gives CS_TIMED_OUT, naming the missing ranks, or else the `peer` that was being waited for. */
static cs_status time_out(cs_channel *channel, int peer) {
    int missing = 0;
    if (channel->has_joined) {
        send_heartbeat(channel);
        for (double start = cs_now(); cs_keep_waiting(start, LISTENING_SECONDS);)
            has_heard(channel, MPI_ANY_SOURCE); /* MPI advances only while it is called */
        missing = count_missing(channel, &peer);
    }
    char who[64] = "the other ranks";
    if (missing > 1)
        snprintf(who, sizeof who, "rank %d and %d more", peer, missing - 1);
    else if (peer != CS_ALL_PEERS)
        snprintf(who, sizeof who, "rank %d", peer);
    return cs_channel_fail(channel, CS_TIMED_OUT, "timed out after %g s waiting for %s",
                           channel->timeout, who);
}

/* ---- Transfers ---- */

/* Seconds, for a wait beside the caller's computing. */
#define SPIN 50e-6
#define LONGEST_SLEEP 500e-6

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
    assert(message.size <= CS_MAX_TRANSFER);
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
static void back_off(double waited) {
    if (waited > SPIN)
        nanosleep(&(struct timespec){.tv_nsec = (long)(1e9 * CS_MIN(waited / 4, LONGEST_SLEEP))},
                  NULL);
}

cs_status cs_transfer_finish(cs_channel *channel, cs_transfer *transfer) {
    double start = cs_now(), awaited_since = start;
    for (;;) {
        int done, code = MPI_Test(&transfer->request, &done, MPI_STATUS_IGNORE);
        if (code != MPI_SUCCESS || done)
            return cs_channel_check(channel, code, "transfer");
        if (cs_now() - start > ANSWER_AFTER_SECONDS)
            answer_heartbeat(channel);
        switch (atomic_load(&channel->caller)) {
        case CS_CALLER_WAITS:
            if (!cs_keep_waiting(awaited_since, channel->timeout))
                return time_out(channel, transfer->peer);
            break;
        case CS_CALLER_COMPUTES:
            awaited_since = cs_now();
            back_off(awaited_since - start);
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

/* ---- Joining and leaving ---- */

static cs_status start_mpi(cs_channel *channel) {
    int started, ended, level;
    MPI_Initialized(&started);
    MPI_Finalized(&ended);
    if (ended)
        return cs_channel_fail(channel, CS_INVALID,
                               "MPI has been shut down; a process can join only once");
    int code = started ? MPI_Query_thread(&level)
                       : MPI_Init_thread(NULL, NULL, MPI_THREAD_SERIALIZED, &level);
    CS_TRY(cs_channel_check(channel, code, "start"));
    channel->started_mpi = !started;
    channel->allows_threads = level >= MPI_THREAD_SERIALIZED;
    if (started)
        return CS_OK;
    code = MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    return cs_channel_check(channel, code, "start");
}

cs_status cs_channel_join(cs_channel *channel, const cs_launch *launch) {
    if (strcmp(launch->launcher, "torchrun") == 0)
        return cs_channel_fail(
            channel, CS_UNSUPPORTED,
            "CPU ranks talk through MPI, which cannot join processes that torchrun "
            "started (RANK and WORLD_SIZE are set); start them with mpirun, or use GPUs");
    CS_TRY(start_mpi(channel));
    MPI_Comm_rank(MPI_COMM_WORLD, &channel->rank);
    MPI_Comm_size(MPI_COMM_WORLD, &channel->size);
    if (channel->rank != launch->rank || channel->size != launch->size)
        return cs_channel_fail(
            channel, CS_UNSUPPORTED,
            "%s started this process as rank %d of %d, but MPI sees rank %d of %d; use "
            "the mpirun of the MPI that coloshard was built with, or srun --mpi=pmix",
            launch->launcher, launch->rank, launch->size, channel->rank, channel->size);
    cs_transfer meeting = {.peer = CS_ALL_PEERS};
    int code = MPI_Comm_idup(MPI_COMM_WORLD, &channel->world, &meeting.request);
    CS_TRY(cs_channel_check(channel, code, "join the ranks"));
    CS_TRY(cs_transfer_finish(channel, &meeting));
    channel->has_joined = true;
    code = MPI_Comm_set_errhandler(channel->world, MPI_ERRORS_RETURN);
    return cs_channel_check(channel, code, "join the ranks");
}

/* MPI_Finalize waits for all ranks without a deadline, so it is called only once all are here. */
cs_status cs_channel_leave(cs_channel *channel) {
    cs_transfer barrier = {.peer = CS_ALL_PEERS};
    int code = MPI_Ibarrier(channel->world, &barrier.request);
    CS_TRY(cs_channel_check(channel, code, "start a barrier"));
    CS_TRY(cs_transfer_finish(channel, &barrier));
    MPI_Comm_free(&channel->world);
    if (channel->started_mpi)
        MPI_Finalize();
    return CS_OK;
}
