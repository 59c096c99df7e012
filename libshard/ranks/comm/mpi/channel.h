/* Transfers between ranks. All are non-blocking, so that a wait can end. One thread at a time uses
 * a channel, and a failure leaves its message there, for whichever thread reports it. */
#ifndef CS_MPI_CHANNEL_H
#define CS_MPI_CHANNEL_H

#include "ranks/comm/comm.h"

#include <mpi.h>
#include <stdatomic.h>
#include <stdio.h>

#define CS_MAX_TRANSFER ((size_t)1 << 30) /* MPI counts in int */
#define CS_ALL_PEERS (-1)

typedef enum { CS_SEND, CS_RECEIVE, CS_BROADCAST } cs_direction;

typedef struct {
    MPI_Request request;
    int peer;
} cs_transfer;

/* What the thread that starts the operations is doing. Deadlines run only while it waits. */
typedef enum { CS_CALLER_WAITS, CS_CALLER_COMPUTES, CS_CALLER_LEFT } cs_caller_state;

typedef struct {
    MPI_Comm world; /* our own copy, apart from any messages of the calling program */
    int rank, size;
    bool started_mpi;    /* and not the calling program */
    bool allows_threads; /* any one thread at a time may call MPI */
    bool has_joined, has_sent_heartbeat;
    MPI_Request heartbeat;
    double timeout;
    _Atomic cs_caller_state caller;
    cs_device *device;
    void *scratch; /* CS_COMM_SCRATCH_SIZE bytes, once there is a subgroup */
    cs_transfer *pending;
    size_t pending_count, capacity;
    char message[CS_MESSAGE_SIZE];
} cs_channel;

#define cs_channel_fail(channel, status, ...)                                                      \
    (snprintf((channel)->message, sizeof(channel)->message, __VA_ARGS__), (status))

/* Starts MPI, and gives the channel its communicator, rank and size. */
cs_status cs_channel_join(cs_channel *channel, const cs_launch *launch);
/* When a rank exits without this, the launcher ends the others. */
cs_status cs_channel_leave(cs_channel *channel);

/* `code` is what MPI returned from an attempt to `action`. */
cs_status cs_channel_check(cs_channel *channel, int code, const char *action);

/* One transfer of at most CS_MAX_TRANSFER bytes. An empty one is complete at once, and the peer
 * sees nothing of it. The peer of a broadcast is its root. */
cs_status cs_transfer_start(cs_channel *channel, cs_transfer *transfer, cs_direction way,
                            cs_message message);
/* Advances all other transfers meanwhile. Each call has a deadline of its own. */
cs_status cs_transfer_finish(cs_channel *channel, cs_transfer *transfer);

/* Starts a message of any size, and keeps its transfers pending. */
cs_status cs_channel_post(cs_channel *channel, cs_direction way, cs_message message);
/* Finishes the pending transfers. */
cs_status cs_channel_drain(cs_channel *channel);

#endif
