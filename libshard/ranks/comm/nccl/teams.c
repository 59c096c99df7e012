#include "ranks/comm/nccl/teams.h"

#include "base/clock.h"
#include "ranks/comm/nccl/environment.h"

#include <stdlib.h>
#include <string.h>

_Static_assert(sizeof(ncclUniqueId) == sizeof(cs_comm_id){0}.bytes, "an id holds NCCL's");

/* In one group: an abort frees GPU memory, which would wait for the other communicators' kernels
 * unless all had been told to stop. */
void cs_teams_abort(cs_teams *teams) {
    ncclGroupStart();
    for (cs_team *team = &teams->everyone; team; team = team->next) {
        if (team->nccl) {
            ncclCommAbort(team->nccl);
            team->nccl = NULL;
        }
    }
    ncclGroupEnd();
}

#define fail(teams, status, ...) ((teams)->set_error(__VA_ARGS__), cs_teams_abort(teams), (status))

static ncclResult_t state_of(const cs_team *team) {
    ncclResult_t state, asked = ncclCommGetAsyncError(team->nccl, &state);
    return asked == ncclSuccess ? state : asked;
}

/* Only the communicator's state tells for sure that a call is over: a split, for one, may return
 * ncclSuccess before that. */
static ncclResult_t settle(const cs_teams *teams, const cs_team *team, ncclResult_t result) {
    if (!cs_nccl_accepted(result))
        return result;
    double start = cs_now();
    do
        result = state_of(team);
    while (result == ncclInProgress && cs_keep_waiting(start, teams->timeout));
    return result;
}

static cs_status conclude(cs_teams *teams, ncclResult_t result, const char *action) {
    if (result == ncclSuccess)
        return CS_OK;
    if (result == ncclInProgress)
        return fail(teams, CS_TIMED_OUT, "timed out after %g s waiting for the other ranks to %s",
                    teams->timeout, action);
    const char *detail = ncclGetLastError(NULL);
    return fail(teams, CS_SYSTEM, "NCCL failed to %s: %s%s%s", action, ncclGetErrorString(result),
                *detail ? ": " : "", detail);
}

cs_status cs_teams_check(cs_teams *teams, const cs_team *team, ncclResult_t result,
                         const char *action) {
    return conclude(teams, settle(teams, team, result), action);
}

/* NCCL is asked after the event, because a kernel that gives up on a peer also ends. */
cs_status cs_teams_await(cs_teams *teams, cudaEvent_t event) {
    for (double start = cs_now(), timeout = teams->timeout;;) {
        cudaError_t work = cudaEventQuery(event);
        for (const cs_team *team = &teams->everyone; team; team = team->next)
            if (team->nccl)
                CS_TRY(cs_teams_check(teams, team, ncclSuccess, "transfer data"));
        if (work == cudaSuccess)
            return CS_OK;
        if (work != cudaErrorNotReady)
            return fail(teams, CS_SYSTEM, "the GPU failed: %s", cudaGetErrorString(work));
        if (!cs_keep_waiting(start, timeout))
            return conclude(teams, ncclInProgress, "transfer data");
    }
}

cs_status cs_teams_make_id(cs_comm_id *id, cs_error_fn *set_error) {
    cs_nccl_environment changes;
    ncclUniqueId made = {{0}};
    ncclResult_t result =
        cs_nccl_environment_set(&changes, id->interface) ? ncclGetUniqueId(&made) : ncclSystemError;
    cs_nccl_environment_restore(&changes);
    memcpy(id->bytes, &made, sizeof made);
    if (result == ncclSuccess)
        return CS_OK;
    set_error(
        "NCCL cannot listen for the other ranks: %s: %s; check that NCCL_SOCKET_IFNAME, if it "
        "is set, names a network interface that is up",
        ncclGetErrorString(result), ncclGetLastError(NULL));
    return CS_SYSTEM;
}

/* The job's communicator comes from the id, and any other is split from it by `color`. */
static ncclResult_t start_creating(cs_teams *teams, cs_team *team, int color, int channels) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    config.maxCTAs = channels;
    if (team != &teams->everyone)
        return ncclCommSplit(teams->everyone.nccl, color, team->member, &team->nccl, &config);
    ncclUniqueId id;
    memcpy(&id, teams->id.bytes, sizeof id);
    return ncclCommInitRankConfig(&team->nccl, team->size, id, team->member, &config);
}

/* A communicator that is split from the job's is set only once the job's has settled. */
static cs_status create(cs_teams *teams, cs_team *team, int color, int channels,
                        const char *action) {
    cs_nccl_environment changes;
    ncclResult_t result = cs_nccl_environment_set(&changes, teams->id.interface)
                              ? start_creating(teams, team, color, channels)
                              : ncclSystemError;
    cs_status status = cs_teams_check(teams, &teams->everyone, result, action);
    if (status == CS_OK)
        status = cs_teams_check(teams, team, ncclSuccess, action);
    cs_nccl_environment_restore(&changes);
    return status;
}

cs_status cs_teams_join(cs_teams *teams, const cs_launch *launch, const cs_comm_id *id) {
    teams->id = *id;
    teams->exchange = (cs_team){.member = launch->rank};
    teams->everyone = (cs_team){
        .size = launch->size, .stride = 1, .member = launch->rank, .next = &teams->exchange};
    return create(teams, &teams->everyone, 0, CS_COLLECTIVE_CHANNELS, "connect");
}

/* A communicator takes GPU memory, so teams of the same ranks share one. */
cs_status cs_teams_form(cs_teams *teams, cs_team **team, int size, int stride) {
    int member = cs_team_member(teams->everyone.member, size, stride);
    for (*team = &teams->everyone; *team; *team = (*team)->next)
        if ((*team)->size == size && (*team)->stride == stride)
            return CS_OK;
    *team = malloc(sizeof **team);
    if (!*team)
        return fail(teams, CS_SYSTEM, "out of memory");
    **team =
        (cs_team){.size = size, .stride = stride, .member = member, .next = teams->everyone.next};
    teams->everyone.next = *team;
    int first_rank = teams->everyone.member - member * stride;
    return create(teams, *team, first_rank, CS_COLLECTIVE_CHANNELS, "form a team");
}

/* NCCL gives a pair's buffers back only with their communicator. On the job's own, which has many
 * channels, they would take gigabytes of every GPU for the whole of a training run. */
cs_status cs_teams_begin_exchange(cs_teams *teams) {
    return create(teams, &teams->exchange, 0, CS_EXCHANGE_CHANNELS, "start an exchange");
}

cs_status cs_teams_end_exchange(cs_teams *teams) {
    cs_team *team = &teams->exchange;
    if (!team->nccl)
        return CS_OK;
    CS_TRY(cs_teams_check(teams, team, ncclCommFinalize(team->nccl), "end an exchange"));
    ncclResult_t result = ncclCommDestroy(team->nccl);
    team->nccl = NULL;
    return conclude(teams, result, "end an exchange");
}

void cs_teams_close(cs_teams *teams, bool abandon) {
    for (cs_team *team = &teams->everyone; team && !abandon; team = team->next)
        abandon = team->nccl && settle(teams, team, ncclCommFinalize(team->nccl)) != ncclSuccess;
    if (abandon)
        cs_teams_abort(teams);
    for (cs_team *team = &teams->everyone, *next; team; team = next) {
        next = team->next;
        if (team->nccl)
            ncclCommDestroy(team->nccl);
        if (team != &teams->everyone && team != &teams->exchange)
            free(team);
    }
}
