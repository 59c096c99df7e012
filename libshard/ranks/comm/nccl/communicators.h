/* NCCL's communicators: one for the job, one for each subgroup, and a temporary one for exchanges.
 * NCCL has no timeouts, so they are non-blocking, and every wait polls them against the deadline.
 */
#ifndef CS_NCCL_COMMUNICATORS_H
#define CS_NCCL_COMMUNICATORS_H

#include "ranks/comm/comm.h"

#include <nccl.h>

#if NCCL_VERSION_CODE < NCCL_VERSION(2, 22, 0)
#error "aborting several communicators together needs NCCL 2.22 or later"
#endif

/* A failure in any function here aborts every communicator at once: until NCCL's kernels stop
 * waiting for their peers, no stream that follows them ends, and freeing GPU memory hangs. */
typedef struct {
    cs_subgroup everyone; /* heads the list */
    /* All ranks again, for messages between pairs. It ends the list, and has no shape. */
    cs_subgroup exchange;
    cs_comm_id id;
    double timeout;
    cs_error_fn *set_error;
} cs_communicators;

/* As a cs_comm_module's `make_id`. */
cs_status cs_communicators_make_id(cs_comm_id *id, cs_error_fn *set_error);
cs_status cs_communicators_join(cs_communicators *comms, const cs_launch *launch,
                                const cs_comm_id *id);
/* For these three, no operation may be under way. */
cs_status cs_communicators_split(cs_communicators *comms, cs_subgroup **subgroup, int size,
                                 int stride);
cs_status cs_communicators_begin_exchange(cs_communicators *comms);
cs_status cs_communicators_end_exchange(cs_communicators *comms);

/* `result` is from a call on `subgroup`, or the end of a group of calls. On CS_OK their work is on
 * the stream, and the subgroup takes calls again. */
cs_status cs_communicators_check(cs_communicators *comms, const cs_subgroup *subgroup,
                                 ncclResult_t result, const char *action);
/* Blocks until `event` has happened, watching every communicator. */
cs_status cs_communicators_await(cs_communicators *comms, cudaEvent_t event);

void cs_communicators_abort(cs_communicators *comms);
/* Without `abandon`, no operation may be under way. */
void cs_communicators_close(cs_communicators *comms, bool abandon);

static inline bool cs_nccl_accepted(ncclResult_t result) {
    return result == ncclSuccess || result == ncclInProgress;
}

#endif
