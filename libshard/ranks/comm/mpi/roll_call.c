#include "ranks/comm/mpi/roll_call.h"

#include "base/clock.h"

#define PRESENT_TAG 1
#define LISTENING_SECONDS 1.0

/* The messages are never received: they stay as the list of who is there. */
static bool has_heard(const cs_channel *channel, int peer) {
    int found = 0;
    MPI_Iprobe(peer, PRESENT_TAG, channel->world, &found, MPI_STATUS_IGNORE);
    return found;
}

static void announce(cs_channel *channel) {
    for (int peer = 0; !channel->has_announced && peer < channel->size; peer++)
        if (peer != channel->rank && MPI_Isend(NULL, 0, MPI_BYTE, peer, PRESENT_TAG, channel->world,
                                               &channel->announcement) == MPI_SUCCESS)
            MPI_Request_free(&channel->announcement);
    channel->has_announced = true;
}

void cs_roll_call_answer(cs_channel *channel) {
    if (channel->has_joined && has_heard(channel, MPI_ANY_SOURCE))
        announce(channel);
}

static int count_missing(const cs_channel *channel, int *first) {
    int missing = 0;
    for (int peer = 0; peer < channel->size; peer++)
        if (peer != channel->rank && !has_heard(channel, peer) && missing++ == 0)
            *first = peer;
    return missing;
}

cs_status cs_roll_call(cs_channel *channel, int peer) {
    int missing = 0;
    if (channel->has_joined) {
        announce(channel);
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
