/* The run's record: metrics.jsonl, eval.jsonl and loss.svg. */
#ifndef COLOTRAIN_HISTORY_H
#define COLOTRAIN_HISTORY_H

#include "run.h"

#include <limits.h>

#define CURVE_FILE "loss.svg"

/* A path that does not fit is still too long when it is cut, so the system refuses it. */
typedef struct {
    char text[PATH_MAX + 1];
} run_path;

/* The path of `name` in the run's folder. */
run_path in_run(const cs_train_options *options, const char *name);

/* ---- Losses, in fixed memory however long the run is, and their picture (curve.c) ---- */

#define CURVE_POINTS 512
/* It follows the opening tag of every picture. */
#define CURVE_TITLE "<title>Loss by step</title>\n<rect width='100%' height='100%' fill='white'/>\n"

/* Stands for `count` neighbouring losses. */
typedef struct {
    int64_t count;
    double step, loss; /* means */
    double least, most;
} curve_point;

/* Starts zeroed. */
typedef struct {
    curve_point points[CURVE_POINTS];
    int count;
    int halvings; /* a full point stands for 2^halvings losses */
    int64_t first_step, last_step;
} curve;

/* Steps must rise. A loss that is not finite is left out. */
void curve_add(curve *losses, int64_t step, double loss);
void draw_curves(cs_text *svg, const curve *training, const curve *held_out);

/* ---- The record (history.c) ---- */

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
