/* The run's record: metrics.jsonl, eval.jsonl and loss.svg. */
#ifndef COLOTRAIN_HISTORY_H
#define COLOTRAIN_HISTORY_H

#include "colotrain.h"
#include "curve.h"

#include <limits.h>

#define CURVE_FILE "loss.svg"

/* A path that does not fit is still too long when it is cut, so the system refuses it. */
typedef struct {
    char text[PATH_MAX + 1];
} run_path;

/* The path of `name` in the run's folder. */
run_path in_run(const cs_train_options *options, const char *name);

/* A file with a line for each of some steps, in rising order. */
typedef struct {
    run_path path;
    int64_t last_step; /* -1 while it has no line */
    curve losses;
} step_log;

typedef struct {
    step_log steps, evaluations;
    run_path picture;
} history;

/* Fails if a file that the run would write is there already, and is not of colotrain's making. */
cs_status history_check(const cs_train_options *options);
/* A run that continues keeps its lines up to its first step. Any other starts the record anew, and
 * needs the options' leave to replace that of an earlier run. */
cs_status history_open(history *record, const cs_train_options *options,
                       const cs_train_setup *setup);
cs_status history_add_step(history *record, const cs_step_metrics *metrics);
/* Does nothing for a step that has its line already. */
cs_status history_add_evaluation(history *record, int64_t step, const cs_evaluation *evaluation);
cs_status history_draw(const history *record);

#endif
