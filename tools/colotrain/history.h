/* The run's record: metrics.jsonl, eval.jsonl, loss.svg and the events for TensorBoard. */
#ifndef COLOTRAIN_HISTORY_H
#define COLOTRAIN_HISTORY_H

#include "run.h"

#include <limits.h>

#define STEPS_FILE "metrics.jsonl"
#define EVALUATIONS_FILE "eval.jsonl"
#define CURVE_FILE "loss.svg"
#define EVENTS_FOLDER "tensorboard"
#define EVENTS_FILE (EVENTS_FOLDER "/events.out.tfevents.colotrain")

/* A path that does not fit is still too long when it is cut, so the system refuses it. */
typedef struct {
    char text[PATH_MAX + 1];
} run_path;

run_path in_folder(const char *folder, const char *name);
/* The path of `name` in the run's folder. */
run_path in_run(const cs_train_options *options, const char *name);

cs_status append_to_file(const char *path, const cs_text *content);

/* ---- Events for TensorBoard, in the local folder `run` (events.c) ---- */

typedef struct {
    const char *tag; /* NULL ends a list */
    double value;
} scalar;

/* Begins the file, or withdraws what it has of the steps after `steps_done`. */
cs_status events_open(const char *run, int64_t steps_done);
cs_status events_add(const char *run, int64_t step, const scalar *scalars);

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

/* ---- A local folder for the record (mirror.c) ---- */

typedef struct {
    const char *out;
    run_path folder; /* `out` itself, unless that is in an object store */
    bool is_temporary;
    double last_upload;
} mirror;

/* Fetches the record's files if it must. Free it after a failure too. */
cs_status mirror_open(mirror *self, const char *out);
cs_status mirror_upload(mirror *self, const char *name);
void mirror_free(mirror *self);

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
    mirror local;
    bool owns_evaluations;
    double next_drawing; /* when */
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
/* Redraws the curve, and uploads the record of a run in an object store. Adding steps does both
 * too, now and then. */
cs_status history_flush(history *record);
void history_free(history *record);

#endif
