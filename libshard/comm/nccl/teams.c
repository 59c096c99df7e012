#include "comm/nccl/teams.h"

#include "base/clock.h"
#include "comm/nccl/rendezvous.h"

#include <stdio.h>
#include <stdlib.h>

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

/* With NCCL_COMM_ID set, the unique id is that address, so every rank can make its own copy. */
cs_status cs_teams_join(cs_teams *teams, const cs_launch *launch) {
    cs_team *everyone = &teams->everyone;
    *everyone = (cs_team){
        .size = launch->size, .stride = 1, .member = launch->rank, .next = &teams->exchange};
    CS_TRY(cs_choose_rendezvous(launch, teams->set_error));
    const char *address = getenv("NCCL_COMM_ID");
    char action[320];
    snprintf(action, sizeof action, "meet at %s", address ? address : "this host");
    ncclUniqueId id;
    CS_TRY(conclude(teams, ncclGetUniqueId(&id), action));
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    ncclResult_t result =
        ncclCommInitRankConfig(&everyone->nccl, launch->size, id, launch->rank, &config);
    return cs_teams_check(teams, everyone, result, action);
}

/* Ranks of one `color` get one communicator. Without a `config`, it inherits the job's. It is set
 * only once the job's has settled. */
static cs_status split(cs_teams *teams, cs_team *team, int color, int member, ncclConfig_t *config,
                       const char *action) {
    const cs_team *everyone = &teams->everyone;
    ncclResult_t result = ncclCommSplit(everyone->nccl, color, member, &team->nccl, config);
    CS_TRY(cs_teams_check(teams, everyone, result, action));
    return cs_teams_check(teams, team, ncclSuccess, action);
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
    return split(teams, *team, teams->everyone.member - member * stride, member, NULL,
                 "form a team");
}

/* NCCL gives a pair's buffers back only with their communicator. On the job's own, which has many
 * channels, they would take gigabytes of every GPU for the whole of a training run. */
cs_status cs_teams_begin_exchange(cs_teams *teams) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    config.maxCTAs = CS_EXCHANGE_CHANNELS;
    return split(teams, &teams->exchange, 0, teams->everyone.member, &config, "start an exchange");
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
