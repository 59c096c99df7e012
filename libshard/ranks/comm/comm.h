/* One table of collectives. A lone process, MPI and NCCL each fill it. */
#ifndef CS_COMM_COMM_H
#define CS_COMM_COMM_H

#include "kernels.h"

#include <net/if.h>

/* The most host memory that a rank takes for sums, whatever the sizes and the teams. */
#define CS_COMM_SCRATCH_SIZE ((size_t)2 << 20)

/* NCCL keeps this much GPU memory for each channel between two ranks, from its first use until the
 * end of its communicator. A communicator for collectives has at most CS_COLLECTIVE_CHANNELS. That
 * of `exchange` connects all pairs, and has only enough to carry what a PCIe link can upload. */
#define CS_CHANNEL_BYTES ((uint64_t)12 << 20)
#define CS_COLLECTIVE_CHANNELS 32
#define CS_EXCHANGE_CHANNELS 4

typedef struct {
    int peer; /* may be this rank itself */
    void *data;
    size_t size;
} cs_message;

typedef struct cs_comm cs_comm;

/* Some of the ranks, numbered in their order. */
typedef struct cs_team cs_team;

/* The number that `rank` has in its team of `size`, whose members are `stride` apart. */
static inline int cs_team_member(int rank, int size, int stride) {
    return rank / stride % size;
}

/* An array of equal shares, one for each member of a team: member m's starts at m * `share`. */
typedef struct {
    void *data;
    size_t share; /* elements; may be 0 */
} cs_shared_array;

/* Stands for all the operations that were started before it was taken; 0 for none. */
typedef uint64_t cs_ticket;

/* Buffers are in the device's memory. An operation starts after the device's earlier work and the
 * earlier operations, and runs beside the device's later work until `follow` or `wait`. Lists may
 * be reused when a call returns. All ranks make the same calls in the same order, on one thread.
 * Even on the way out of a failure, call `wait` or `close` before freeing any device memory. */
typedef struct {
    cs_status (*broadcast)(cs_comm *comm, void *data, size_t size, int root);
    /* In place: rank r's `size` bytes are at `data + r * size`. */
    cs_status (*all_gather)(cs_comm *comm, void *data, size_t size);
    /* Messages between two ranks match in order, and agree in size. None is empty. Every rank
     * calls it, even with nothing to send or receive. The first call, and the first after
     * `end_exchange`, may block until every rank has made it and the earlier operations are over.
     */
    cs_status (*exchange)(cs_comm *comm, const cs_message *sends, size_t send_count,
                          const cs_message *receives, size_t receive_count);
    /* Gives back the buffers that `exchange` made the library keep for each peer. It may block as
     * `wait` does, but is no substitute for it. Another `exchange` may follow. */
    cs_status (*end_exchange)(cs_comm *comm);
    /* Divides all ranks into teams of `size`, whose members are `stride` apart, and gives this
     * rank's. It lasts until `close`. `size` is at least 2, and `size * stride` divides the job. */
    cs_status (*form_team)(cs_comm *comm, cs_team **team, int size, int stride);
    /* In place: every member gets all shares of each array, in F32, BF16 or F16. */
    cs_status (*gather_shares)(cs_comm *comm, cs_team *team, const cs_shared_array *arrays,
                               size_t count, cs_dtype dtype);
    /* In place, in fp32: each member gets the sum of its own share, and the rest is undefined. */
    cs_status (*reduce_shares)(cs_comm *comm, cs_team *team, const cs_shared_array *arrays,
                               size_t count);
    /* In place, in F32, BF16 or F16. Every member gets the same bits, and every run does. */
    cs_status (*all_reduce)(cs_comm *comm, cs_team *team, void *data, size_t count, cs_dtype dtype);

    cs_status (*take_ticket)(cs_comm *comm, cs_ticket *ticket);
    /* The device's later work starts after the ticket's operations. A host may block here. */
    cs_status (*follow)(cs_comm *comm, cs_ticket ticket);
    /* Blocks until every operation is complete; CS_TIMED_OUT at the deadline. */
    cs_status (*wait)(cs_comm *comm);
    /* With `abandon`, does not wait for the other ranks. */
    void (*close)(cs_comm *comm, bool abandon);
} cs_collectives;

struct cs_comm {
    const cs_collectives *collectives;
};

/* What a rank needs from the rendezvous to find the others. */
typedef struct {
    char bytes[128];             /* the library's id for the job, which is the same on all ranks */
    char interface[IF_NAMESIZE]; /* this host's way to the other ranks; empty if it is not known */
} cs_comm_id;

/* What the MPI and NCCL modules export as `cs_comm_backend`. */
typedef struct {
    /* On rank 0: fills the `bytes` of an id whose `interface` is set. It needs no GPU. NULL where
     * the library finds the ranks by itself, and `open` then takes no id. */
    cs_status (*make_id)(cs_comm_id *id, cs_error_fn *set_error);
    cs_status (*open)(cs_comm **comm, cs_device *device, const cs_launch *launch,
                      const cs_comm_id *id, double timeout, cs_error_fn *set_error);
    /* Writes the loaded library's name and version, such as "NCCL 2.28.9", as one line without its
     * end. It needs no GPU, no network and no launcher. */
    void (*describe)(char *text, size_t capacity);
} cs_comm_module;

/* The collectives of a lone process, on any device. They need no module and no network. */
cs_status cs_single_comm_open(cs_comm **comm, cs_device *device);

#endif
