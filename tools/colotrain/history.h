/* The run's record: metrics.jsonl, eval.jsonl and loss.svg. */
#ifndef COLOTRAIN_HISTORY_H
#define COLOTRAIN_HISTORY_H

#include "colotrain.h"
#include "curve.h"
#include "storage/path.h"

#define CURVE_FILE "loss.svg"

/* A file with a line for each of some steps, in rising order. */
typedef struct {
    cs_path path;
    int64_t last_step; /* -1 while it has no line */
    curve losses;
} step_log;

typedef struct {
    step_log steps, evaluations;
    cs_path picture;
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
