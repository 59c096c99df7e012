/* The parts of `doctor`. Each prints its lines as it goes, and adds its members to the JSON. */
#ifndef COLOSHARD_DOCTOR_H
#define COLOSHARD_DOCTOR_H

#include "colodoctor.h"
#include "commands.h"

/* What a rank of a launcher's job tells rank 0 of its own checks. */
typedef struct {
    char host[72];
    int gpu; /* its number on that host */
    cs_gpu_description description;
    cs_copy_rates copies; /* zeros unless they were measured */
    char problem[512];    /* the first, or empty */
} rank_summary;

typedef struct {
    const cs_context *context;
    cs_launch launch;
    bool is_quiet; /* by --quiet, or because rank 0 does the talking */
    int gpus;      /* that can be used */
    cs_json_writer json;
    cs_names problems;
    bool has_problems;
    rank_summary own;
    bool told_rank_0;
} doctor;

/* doctor.c. One line of the report; and one that makes the answer no. */
void show(const char *topic, const char *format, ...) CS_PRINTF(2, 3);
void show_problem(doctor *self, const char *topic, const char *format, ...) CS_PRINTF(3, 4);

/* doctor_gpus.c */
void check_gpus(doctor *self);
cs_label copies_label(const cs_copy_rates *rates);
void put_copies(cs_json_writer *json, const cs_copy_rates *rates);

/* doctor_ranks.c */
void check_ranks(doctor *self);

#endif
