/* What the user is told at the start of a run, in its course, and at its end. */
#ifndef COLOTRAIN_REPORT_H
#define COLOTRAIN_REPORT_H

#include "arguments.h"
#include "common/console.h"

/* How far the run has got. */
typedef struct {
    const cs_train_setup *setup;
    cs_step_metrics last;   /* before the first step, only its `step` is set */
    cs_evaluation held_out; /* the latest; no tokens if there has been none */
    int64_t held_out_step;

    /* Of this process's steps. */
    int64_t tokens, skipped, saves;
    double step_seconds, disk_wait, save_pauses;

    double started, last_logged; /* when */
    double first_step_ended;
} progress;

progress progress_begin(const cs_train_setup *setup);
void progress_count_step(progress *so_far, const cs_step_metrics *metrics);
void show_progress(progress *so_far);
int64_t steps_taken(const progress *so_far);

void report_setup(const cs_train_setup *setup);
void report_evaluation(const progress *so_far);
/* For a run that is complete or was stopped, and whose last step has been saved if it was to be. */
exit_code report_end(const arguments *parsed, const progress *so_far, bool stopped);
/* Says on stderr where the run stopped, and how to go on. */
void report_stop(const arguments *parsed, const progress *so_far);

/* Members of a JSON object. */
void put_peak_bytes(cs_json_writer *json, const cs_step_metrics *metrics);
void put_evaluation(cs_json_writer *json, const cs_evaluation *evaluation);

#endif
