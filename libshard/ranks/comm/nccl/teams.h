/* NCCL's communicators: one for the job, one for each team, and a temporary one for exchanges. NCCL
 * has no timeouts, so they are non-blocking, and every wait polls them against the deadline. */
#ifndef CS_NCCL_TEAMS_H
#define CS_NCCL_TEAMS_H

#include "ranks/comm/comm.h"

#include <nccl.h>

#if NCCL_VERSION_CODE < NCCL_VERSION(2, 22, 0)
#error "aborting several communicators together needs NCCL 2.22 or later"
#endif

struct cs_team {
    ncclComm_t nccl; /* NULL once aborted or destroyed */
    int size, stride;
    int member; /* this rank */
    cs_team *next;
};

/* A failure in any function here aborts every communicator at once: until NCCL's kernels stop
 * waiting for their peers, no stream that follows them ends, and freeing GPU memory hangs. */
typedef struct {
    cs_team everyone; /* heads the list */
    /* All ranks again, for messages between pairs. It ends the list, and has no shape. */
    cs_team exchange;
    cs_comm_id id;
    double timeout;
    cs_error_fn *set_error;
} cs_teams;

/* As a cs_comm_module's `make_id`. */
cs_status cs_teams_make_id(cs_comm_id *id, cs_error_fn *set_error);
cs_status cs_teams_join(cs_teams *teams, const cs_launch *launch, const cs_comm_id *id);
/* For these three, no operation may be under way. */
cs_status cs_teams_form(cs_teams *teams, cs_team **team, int size, int stride);
cs_status cs_teams_begin_exchange(cs_teams *teams);
cs_status cs_teams_end_exchange(cs_teams *teams);

/* `result` is from a call on `team`, or the end of a group of calls. On CS_OK their work is on the
 * stream, and the team takes calls again. */
cs_status cs_teams_check(cs_teams *teams, const cs_team *team, ncclResult_t result,
                         const char *action);
/* Blocks until `event` has happened, watching every communicator. */
cs_status cs_teams_await(cs_teams *teams, cudaEvent_t event);

void cs_teams_abort(cs_teams *teams);
/* Without `abandon`, no operation may be under way. */
void cs_teams_close(cs_teams *teams, bool abandon);

static inline bool cs_nccl_accepted(ncclResult_t result) {
    return result == ncclSuccess || result == ncclInProgress;
}

#endif
