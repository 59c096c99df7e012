/* The command line. */
#ifndef COLOSHARD_ARGUMENTS_H
#define COLOSHARD_ARGUMENTS_H

#include "common/training.h"

typedef enum {
    INSPECT = 1 << 0,
    PLAN = 1 << 1,
    DISTRIBUTE = 1 << 2,
    CONVERT = 1 << 3,
    MERGE = 1 << 4,
    VERIFY = 1 << 5,
    DIFF = 1 << 6,
    DOCTOR = 1 << 7,
} command_id;

/* What `plan` takes of a training run. */
typedef struct {
    bool is_wanted; /* some option of these was given */
    cs_train_options train;
    void *recalled_strings; /* see cs_train_recall */
    device_choice device;
    bool mesh_is_auto;
    int gpus, ranks_per_node;
    cs_strings trained, frozen; /* besides the source */
} training_arguments;

typedef struct {
    char *const *words;
    const char *sources[2];
    int source_count;
    common_arguments common;

    cs_plan_options plan;
    cs_write_options write;
    const char *output, *base, *entry, *layout_output;
    cs_device_kind device;
    bool root_reads;
    cs_init init;
    bool has_seed;
    cs_diff_options diff;
    training_arguments training;
} arguments;

/* `words` follow the command's name, and end with NULL. Free `parsed` even after a failure. */
cs_status parse_arguments(arguments *parsed, command_id command, char *const *words);
void free_arguments(arguments *parsed);
grammar grammar_of(command_id command);

#endif
