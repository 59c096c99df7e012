/* The last rank stops taking part. No other may block in starting an operation, wait past the
 * deadline, or hang in freeing its memory. */
#include "suite.h"

#include "base/clock.h"
#include "cpu/paths.h"

#include <stdio.h>

/* A back end may connect to a peer, and block, when it first needs to. */
static cs_status connecting(suite *self) {
    CS_TRY(add_mixed_trials(self, 12));
    CS_TRY(start_all(self));
    CS_TRY(self->group->comm->collectives->wait(self->group->comm));
    return collect_all(self);
}

static cs_status wait_in_vain(suite *self) {
    cs_comm *comm = self->group->comm;
    cs_status status = comm->collectives->wait(comm);
    if (status == CS_OK)
        return cs_fail(CS_INVALID, "operations were completed without the last rank");
    if (status != CS_TIMED_OUT)
        return status;
    printf("rank %d gave up: %s\n", self->group->rank, cs_last_error());
    if (comm->collectives->wait(comm) == CS_OK)
        return cs_fail(CS_INVALID, "a second wait forgot the failure");
    return CS_OK;
}

/* Leaves with operations under way, which the device is following if that does not block. */
static cs_status abandon(suite *self, double when) {
    cs_group *group = self->group;
    if (group->device != cs_cpu_device())
        CS_TRY(follow_and_collect(self, 0));
    sleep_until(when);
    group->comm->collectives->close(group->comm, true);
    group->comm = NULL;
    free_trials(self);
    printf("rank %d left without waiting\n", group->rank);
    return CS_OK;
}

/* Nobody leaves before the deadline, or exits before all are done: the others would notice. */
static cs_status giving_up(suite *self) {
    cs_group *group = self->group;
    CS_TRY(add_trial(self, (trial){ALL_GATHER, &self->everyone, CS_U8, .length = 20011}));
    CS_TRY(add_mixed_trials(self, 12));
    CS_TRY(cs_group_agree(group, CS_OK));
    group->broken = true;
    double start = cs_now(), timeout = group->context.timeout;
    if (group->rank < group->size - 1) {
        CS_TRY(start_all(self));
        CS_TRY(group->rank == 1 ? abandon(self, start + 1.25 * timeout) : wait_in_vain(self));
    }
    sleep_until(start + 1.5 * timeout);
    return CS_OK;
}

const suite_case absent_rank_cases[] = {
    {"forming subgroups", split_subgroups},
    {"connecting", connecting},
    {"giving up on an absent rank", giving_up},
    {0},
};
