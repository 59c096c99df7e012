/* The collectives, as records that can wait in a queue, and the functions that carry them out. */
#ifndef CS_MPI_OPERATION_H
#define CS_MPI_OPERATION_H

#include "base/memory.h"
#include "ranks/comm/mpi/channel.h"

/* It needs no communicator: all ranks run operations in one order, so their messages match. */
struct cs_team {
    int first, stride, size; /* member m is rank `first + m * stride` */
    int member;              /* this rank */
    cs_team *next;
};

/* The member that is `distance` places after this rank, or before it if negative, in a circle. */
static inline int cs_member_at(const cs_team *team, int distance) {
    return (team->member + distance + team->size) % team->size;
}

static inline int cs_rank_of(const cs_team *team, int member) {
    return team->first + member * team->stride;
}

/* An array that is divided among a team, in bytes. The last shares may be short, or empty. */
typedef struct {
    char *data;
    size_t share, size;
} cs_divided;

/* A message with member `peer`: up to `most` bytes from `offset` in the share of member `owner`. */
static inline cs_message cs_part_of_share(const cs_team *team, int peer, const cs_divided *array,
                                          int owner, size_t offset, size_t most) {
    size_t start = (size_t)owner * array->share + offset;
    size_t end = CS_MIN((size_t)(owner + 1) * array->share, array->size);
    if (start >= end)
        return (cs_message){cs_rank_of(team, peer), NULL, 0};
    return (cs_message){cs_rank_of(team, peer), array->data + start, CS_MIN(end - start, most)};
}

typedef struct cs_operation cs_operation;

/* The operation is complete when this returns CS_OK. */
typedef cs_status cs_run_fn(cs_channel *channel, const cs_operation *operation);

struct cs_operation {
    cs_run_fn *run;
    const cs_team *team;
    cs_dtype dtype;
    size_t receive_count; /* the first messages of an exchange; the rest are sends */
    cs_operation *next;
    size_t count;
    union {
        cs_message message;
        cs_divided array;
    } items[];
};

/* Of messages. */
cs_run_fn cs_run_broadcast, cs_run_exchange;
/* Of arrays. A gather to all has one, and the whole job as its team. */
cs_run_fn cs_run_gather, cs_run_gather_to_all, cs_run_reduce, cs_run_all_reduce;

#endif
