#include "ranks/comm/nccl/communicators.h"

#include "base/clock.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* NCCL takes some settings only from the environment. They are there while it makes an id or a
 * communicator, and then these changes are undone, so that the host program has its own back. */
typedef struct {
    char *comm_id;
    bool sets_interface, sets_algorithms;
} environment_changes;

/* To us, NCCL_COMM_ID names the rendezvous. NCCL would use it in place of the id: rank 0 would
 * listen on whatever the name resolves to, and the others would have to share its subnet. */
static bool hide_comm_id(environment_changes *changes) {
    const char *value = getenv("NCCL_COMM_ID");
    return !value || ((changes->comm_id = strdup(value)) && unsetenv("NCCL_COMM_ID") == 0);
}

/* A user who has chosen the interface or the address family knows better. */
static bool set_interface(environment_changes *changes, const char *interface) {
    changes->sets_interface =
        *interface && !getenv("NCCL_SOCKET_IFNAME") && !getenv("NCCL_SOCKET_FAMILY");
    char exactly[IF_NAMESIZE + 1];
    snprintf(exactly, sizeof exactly, "=%s", interface);
    return !changes->sets_interface || setenv("NCCL_SOCKET_IFNAME", exactly, true) == 0;
}

/* With NVLS, an NVSwitch adds the terms of a sum in an order that may differ from run to run, so a
 * resumed run would not repeat the original. Each communicator reads NCCL_ALGO anew, whereas
 * NCCL_NVLS_ENABLE is read once, and would hold for the host program's communicators too. */
static bool exclude_nvls(environment_changes *changes) {
    changes->sets_algorithms = !getenv("NCCL_ALGO");
    return !changes->sets_algorithms || setenv("NCCL_ALGO", "^NVLS,NVLSTree", true) == 0;
}

/* `interface` is the default for NCCL's sockets; with "", NCCL chooses. Returns false if memory
 * runs out. Restore it even then, but not before a non-blocking call has settled: NCCL reads its
 * variables on the thread that does the work. */
static bool set_environment(environment_changes *changes, const char *interface) {
    *changes = (environment_changes){0};
    /* An empty group makes NCCL copy nccl.conf into the environment now. It skips the variables
     * that are set, so our defaults would otherwise override the administrator's. */
    ncclGroupStart();
    ncclGroupEnd();
    return hide_comm_id(changes) && set_interface(changes, interface) && exclude_nvls(changes);
}

static void restore_environment(environment_changes *changes) {
    if (changes->sets_algorithms)
        unsetenv("NCCL_ALGO");
    if (changes->sets_interface)
        unsetenv("NCCL_SOCKET_IFNAME");
    if (changes->comm_id)
        setenv("NCCL_COMM_ID", changes->comm_id, true);
    free(changes->comm_id);
}

_Static_assert(sizeof(ncclUniqueId) == sizeof(cs_comm_id){0}.bytes, "an id holds NCCL's");

/* In one group: an abort frees GPU memory, which would wait for the other communicators' kernels
 * unless all had been told to stop. */
void cs_communicators_abort(cs_communicators *comms) {
    ncclGroupStart();
    for (cs_subgroup *subgroup = &comms->everyone; subgroup; subgroup = subgroup->next) {
        if (subgroup->nccl) {
            ncclCommAbort(subgroup->nccl);
            subgroup->nccl = NULL;
        }
    }
    ncclGroupEnd();
}

#define fail(comms, status, ...)                                                                   \
    ((comms)->set_error(__VA_ARGS__), cs_communicators_abort(comms), (status))

static ncclResult_t state_of(const cs_subgroup *subgroup) {
    ncclResult_t state, asked = ncclCommGetAsyncError(subgroup->nccl, &state);
    return asked == ncclSuccess ? state : asked;
}

/* Only the communicator's state tells for sure that a call is over: a split, for one, may return
 * ncclSuccess before that. */
static ncclResult_t poll_until_done(const cs_communicators *comms, const cs_subgroup *subgroup,
                                    ncclResult_t result) {
    if (!cs_nccl_accepted(result))
        return result;
    double start = cs_now();
    do
        result = state_of(subgroup);
    while (result == ncclInProgress && cs_keep_waiting(start, comms->timeout));
    return result;
}

static cs_status to_status(cs_communicators *comms, ncclResult_t result, const char *action) {
    if (result == ncclSuccess)
        return CS_OK;
    if (result == ncclInProgress)
        return fail(comms, CS_TIMED_OUT, "timed out after %g s waiting for the other ranks to %s",
                    comms->timeout, action);
    const char *detail = ncclGetLastError(NULL);
    return fail(comms, CS_SYSTEM, "NCCL failed to %s: %s%s%s", action, ncclGetErrorString(result),
                *detail ? ": " : "", detail);
}

cs_status cs_communicators_check(cs_communicators *comms, const cs_subgroup *subgroup,
                                 ncclResult_t result, const char *action) {
    return to_status(comms, poll_until_done(comms, subgroup, result), action);
}

/* NCCL is asked after the event, because a kernel that gives up on a peer also ends. */
cs_status cs_communicators_await(cs_communicators *comms, cudaEvent_t event) {
    for (double start = cs_now(), timeout = comms->timeout;;) {
        cudaError_t work = cudaEventQuery(event);
        for (const cs_subgroup *subgroup = &comms->everyone; subgroup; subgroup = subgroup->next)
            if (subgroup->nccl)
                CS_TRY(cs_communicators_check(comms, subgroup, ncclSuccess, "transfer data"));
        if (work == cudaSuccess)
            return CS_OK;
        if (work != cudaErrorNotReady)
            return fail(comms, CS_SYSTEM, "the GPU failed: %s", cudaGetErrorString(work));
        if (!cs_keep_waiting(start, timeout))
            return to_status(comms, ncclInProgress, "transfer data");
    }
}

cs_status cs_communicators_make_id(cs_comm_id *id, cs_error_fn *set_error) {
    environment_changes changes;
    ncclUniqueId made = {{0}};
    ncclResult_t result =
        set_environment(&changes, id->interface) ? ncclGetUniqueId(&made) : ncclSystemError;
    restore_environment(&changes);
    memcpy(id->bytes, &made, sizeof made);
    if (result == ncclSuccess)
        return CS_OK;
    set_error(
        "NCCL cannot listen for the other ranks: %s: %s; check that NCCL_SOCKET_IFNAME, if it "
        "is set, names a network interface that is up",
        ncclGetErrorString(result), ncclGetLastError(NULL));
    return CS_SYSTEM;
}

/* The job's communicator comes from the id, and any other is split from it, with its first rank as
 * color. */
static ncclResult_t start_creating(cs_communicators *comms, cs_subgroup *subgroup, int channels) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    config.maxCTAs = channels;
    if (subgroup != &comms->everyone)
        return ncclCommSplit(comms->everyone.nccl, subgroup->first, subgroup->member,
                             &subgroup->nccl, &config);
    ncclUniqueId id;
    memcpy(&id, comms->id.bytes, sizeof id);
    return ncclCommInitRankConfig(&subgroup->nccl, subgroup->size, id, subgroup->member, &config);
}

/* A communicator that is split from the job's is set only once the job's has settled. */
static cs_status create(cs_communicators *comms, cs_subgroup *subgroup, int channels,
                        const char *action) {
    environment_changes changes;
    ncclResult_t result = set_environment(&changes, comms->id.interface)
                              ? start_creating(comms, subgroup, channels)
                              : ncclSystemError;
    cs_status status = cs_communicators_check(comms, &comms->everyone, result, action);
    if (status == CS_OK)
        status = cs_communicators_check(comms, subgroup, ncclSuccess, action);
    restore_environment(&changes);
    return status;
}

cs_status cs_communicators_join(cs_communicators *comms, const cs_launch *launch,
                                const cs_comm_id *id) {
    comms->id = *id;
    comms->exchange = (cs_subgroup){.member = launch->rank};
    comms->everyone = cs_subgroup_of(launch->rank, launch->size, 1);
    comms->everyone.next = &comms->exchange;
    return create(comms, &comms->everyone, CS_COLLECTIVE_CHANNELS, "connect");
}

/* A communicator takes GPU memory, so subgroups of the same ranks share one. */
cs_status cs_communicators_split(cs_communicators *comms, cs_subgroup **subgroup, int size,
                                 int stride) {
    cs_subgroup wanted = cs_subgroup_of(comms->everyone.member, size, stride);
    for (*subgroup = &comms->everyone; *subgroup; *subgroup = (*subgroup)->next)
        if ((*subgroup)->size == size && (*subgroup)->stride == stride)
            return CS_OK;
    *subgroup = malloc(sizeof **subgroup);
    if (!*subgroup)
        return fail(comms, CS_SYSTEM, "out of memory");
    **subgroup = wanted;
    (*subgroup)->next = comms->everyone.next;
    comms->everyone.next = *subgroup;
    return create(comms, *subgroup, CS_COLLECTIVE_CHANNELS, "form a subgroup");
}

/* NCCL gives a pair's buffers back only with their communicator. On the job's own, which has many
 * channels, they would take gigabytes of every GPU for the whole of a training run. */
cs_status cs_communicators_begin_exchange(cs_communicators *comms) {
    return create(comms, &comms->exchange, CS_EXCHANGE_CHANNELS, "start an exchange");
}

cs_status cs_communicators_end_exchange(cs_communicators *comms) {
    cs_subgroup *subgroup = &comms->exchange;
    if (!subgroup->nccl)
        return CS_OK;
    CS_TRY(cs_communicators_check(comms, subgroup, ncclCommFinalize(subgroup->nccl),
                                  "end an exchange"));
    ncclResult_t result = ncclCommDestroy(subgroup->nccl);
    subgroup->nccl = NULL;
    return to_status(comms, result, "end an exchange");
}

void cs_communicators_close(cs_communicators *comms, bool abandon) {
    for (cs_subgroup *subgroup = &comms->everyone; subgroup && !abandon; subgroup = subgroup->next)
        abandon = subgroup->nccl &&
                  poll_until_done(comms, subgroup, ncclCommFinalize(subgroup->nccl)) != ncclSuccess;
    if (abandon)
        cs_communicators_abort(comms);
    for (cs_subgroup *subgroup = &comms->everyone, *next; subgroup; subgroup = next) {
        next = subgroup->next;
        if (subgroup->nccl)
            ncclCommDestroy(subgroup->nccl);
        if (subgroup != &comms->everyone && subgroup != &comms->exchange)
            free(subgroup);
    }
}
