/* The collectives, as records that can wait in a queue, and the functions that carry them out. */
#ifndef CS_MPI_OPERATION_H
#define CS_MPI_OPERATION_H

#include "base/memory.h"
#include "ranks/comm/mpi/channel.h"

/* An array that is divided among a subgroup, in bytes. The last shards may be short, or empty. */
typedef struct {
    char *data;
    size_t shard, size;
} cs_sharded_bytes;

typedef struct cs_operation cs_operation;

/* The operation is complete when this returns CS_OK. */
typedef cs_status cs_run_fn(cs_channel *channel, const cs_operation *operation);

struct cs_operation {
    cs_run_fn *run;
    const cs_subgroup *subgroup;
    cs_dtype dtype;
    size_t receive_count; /* the first messages of an exchange; the rest are sends */
    cs_operation *next;
    size_t count;
    union {
        cs_message message;
        cs_sharded_bytes array;
    } items[];
};

/* Of messages. */
cs_run_fn cs_run_broadcast, cs_run_exchange;
/* Of arrays. A gather to all has one, and the whole job as its subgroup. */
cs_run_fn cs_run_gather, cs_run_gather_to_all, cs_run_reduce_scatter, cs_run_all_reduce;

#endif
