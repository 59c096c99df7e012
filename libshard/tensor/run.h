/* A run's folder, which holds a checkpoint step-N for each step that was saved. */
#ifndef CS_TENSOR_RUN_H
#define CS_TENSOR_RUN_H

#include "storage/path.h"

#define CS_NO_STEP (-1)

/* The latest step up to `limit`; CS_NO_STEP if there is none, or no such folder. A folder that has
 * a step's name but nothing of a sharded checkpoint is no step. */
int64_t cs_run_latest(const char *run, int64_t limit);
/* Likewise by the names alone, for other trainers that name their checkpoints as we do. */
int64_t cs_run_latest_by_name(const char *run, int64_t limit);
cs_status cs_run_step_path(cs_path *path, const char *run, int64_t step);
/* Whether the step can be read, and is of the run with that id. NULL stands for a run without one.
 */
bool cs_run_owns(const char *run, int64_t step, const char *id);
/* Fails if a folder with the name of a step after `start` holds anything that no save wrote. */
cs_status cs_run_check_room(const char *run, int64_t start);

/* For a run that has gone from the step `previous` to `newest`. */
typedef struct {
    const char *id;
    int64_t previous, newest;
    int keep; /* of its own steps; 0: all */
    /* Any other step after `previous` is left from an earlier attempt, and is removed. With this,
     * so is one of another run, or one that cannot be read. */
    bool discards_other_runs;
} cs_pruning;

/* Removes only what a save wrote. A step loses its name before its files, so a kill leaves none
 * that is partly there. */
void cs_run_prune(const char *run, const cs_pruning *pruning);

#endif
