/* One collective operation on guarded arrays, with the device's work before and after it. Every
 * value follows from its rank and place, so each rank knows alone what it must end up with. */
#ifndef CS_TESTS_COLLECTIVES_TRIAL_H
#define CS_TESTS_COLLECTIVES_TRIAL_H

#include "ranks/comm/group.h"

#define MAX_ARRAYS 150

typedef struct {
    cs_subgroup *handle; /* NULL for the whole job */
    int first, stride, size;
    int member;
} subgroup;

typedef enum {
    BROADCAST,
    ALL_GATHER,
    EXCHANGE,
    ALL_GATHER_SHARDS,
    REDUCE_SCATTER,
    ALL_REDUCE
} kind;

typedef struct {
    kind kind;
    const subgroup *subgroup;
    cs_dtype dtype;
    size_t length; /* elements in a shard of the first array, or in an array without shards */
    size_t count;  /* of arrays, where the operation takes a list */
    uint32_t seed; /* the same on all ranks */
    bool inexact;  /* the sums depend on the order of their terms */

    cs_group *group;
    size_t starts[MAX_ARRAYS], size; /* bytes, in each of the three images */
    char *memory;                    /* on the device */
    char *before, *after;            /* pinned */
    cs_comm_event event;
} trial;

/* Takes the memory, and leaves the device's image all poison. */
cs_status trial_prepare(trial *self, cs_group *group);
/* Has the device write the inputs, starts the operation without waiting for that, and takes a
 * event. */
cs_status trial_start(trial *self);
/* Has the device read the results and then destroy them, again without waiting. */
cs_status trial_collect(trial *self);
/* Once the device has finished. CS_INVALID names the first wrong byte, guards included. */
cs_status trial_check(trial *self);
void trial_free(trial *self);

#endif
