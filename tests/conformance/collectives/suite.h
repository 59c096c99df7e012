/* The collectives' suite, and the steps that its cases share. Every rank runs the same cases. */
#ifndef CS_TESTS_COLLECTIVES_SUITE_H
#define CS_TESTS_COLLECTIVES_SUITE_H

#include "trial.h"

#define MAX_SUBGROUPS 16
#define MAX_TRIALS 160

typedef struct {
    cs_group *group;
    subgroup everyone;
    subgroup subgroups[MAX_SUBGROUPS]; /* one of each shape that divides the job */
    size_t subgroup_count;
    trial trials[MAX_TRIALS]; /* those that hold memory */
    size_t trial_count;
    uint32_t seed;
    size_t checked;
} suite;

typedef struct {
    const char *name;
    /* On a failure, the other ranks know nothing, and operations may be under way. */
    cs_status (*run)(suite *self);
} suite_case;

/* Each list ends with an empty case. The second leaves the group unusable. */
extern const suite_case working_cases[], absent_rank_cases[];

extern const cs_dtype floats[3];

cs_status split_subgroups(suite *self);
cs_status add_trial(suite *self, trial settings);
/* Operations of every kind, on every subgroup in turn. */
cs_status add_mixed_trials(suite *self, size_t count);
cs_status start_all(suite *self);
cs_status follow_and_collect(suite *self, size_t index);
/* Collects every trial, with no `wait_event`, and checks it. */
cs_status collect_all(suite *self);
/* Of trials that have all been collected. */
cs_status check_trials(suite *self);
void free_trials(suite *self);

void sleep_until(double when);

#endif
