#include "suite.h"

#include "base/clock.h"

const cs_dtype floats[] = {CS_F32, CS_BF16, CS_F16};

cs_status split_subgroups(suite *self) {
    cs_comm *comm = self->group->comm;
    int ranks = self->group->size, rank = self->group->rank;
    if (ranks == 1) {
        cs_subgroup *none;
        bool is_refused = comm->collectives->split(comm, &none, 2, 1) == CS_INVALID;
        return is_refused ? CS_OK : cs_fail(CS_INVALID, "a lone process formed a subgroup");
    }
    for (int size = 2; size <= ranks; size++) {
        for (int stride = 1; size * stride <= ranks && self->subgroup_count < MAX_SUBGROUPS;
             stride++) {
            if (ranks % (size * stride) != 0)
                continue;
            int first = rank - rank % (size * stride) + rank % stride;
            subgroup *formed = &self->subgroups[self->subgroup_count++];
            *formed = (subgroup){NULL, first, stride, size, (rank - first) / stride};
            CS_TRY(comm->collectives->split(comm, &formed->handle, size, stride));
        }
    }
    return CS_OK;
}

void free_trials(suite *self) {
    while (self->trial_count > 0)
        trial_free(&self->trials[--self->trial_count]);
}

cs_status add_trial(suite *self, trial settings) {
    trial *added = &self->trials[self->trial_count++];
    *added = settings;
    added->seed = settings.seed ? settings.seed : ++self->seed;
    return trial_prepare(added, self->group);
}

cs_status follow_and_collect(suite *self, size_t index) {
    cs_comm *comm = self->group->comm;
    CS_TRY(comm->collectives->wait_event(comm, self->trials[index].event));
    return trial_collect(&self->trials[index]);
}

/* `wait` comes after all of the device's work is queued, so it cannot make up for `wait_event`. */
cs_status check_trials(suite *self) {
    cs_group *group = self->group;
    CS_TRY(group->comm->collectives->wait(group->comm));
    CS_TRY(group->device->kernels->finish(group->device));
    for (size_t i = 0; i < self->trial_count; i++, self->checked++)
        CS_TRY(trial_check(&self->trials[i]));
    return CS_OK;
}

cs_status add_mixed_trials(suite *self, size_t count) {
    for (size_t i = 0; i < count; i++) {
        trial settings = {
            .kind = (kind)(i % (self->subgroup_count ? ALL_REDUCE + 1 : ALL_GATHER_SHARDS)),
            .subgroup = &self->everyone,
            .dtype = CS_U8,
            .length = i % 5 == 0 ? 20011 : i,
            .count = 3};
        if (settings.kind >= ALL_GATHER_SHARDS) {
            settings.subgroup = &self->subgroups[(i + i / 6) % self->subgroup_count];
            settings.dtype = settings.kind == REDUCE_SCATTER ? CS_F32 : floats[i / 6 % 3];
        }
        CS_TRY(add_trial(self, settings));
    }
    return CS_OK;
}

cs_status start_all(suite *self) {
    for (size_t i = 0; i < self->trial_count; i++)
        CS_TRY(trial_start(&self->trials[i]));
    return CS_OK;
}

cs_status collect_all(suite *self) {
    for (size_t i = 0; i < self->trial_count; i++)
        CS_TRY(trial_collect(&self->trials[i]));
    return check_trials(self);
}

void sleep_until(double when) {
    while (cs_now() < when)
        nanosleep(&(struct timespec){.tv_nsec = 5000000}, NULL);
}
