/* The command line. */
#ifndef COLOTRAIN_ARGUMENTS_H
#define COLOTRAIN_ARGUMENTS_H

#include "common/training.h"

typedef struct {
    char *const *words;
    common_arguments common;
    bool version;
    cs_train_options train;
    device_choice device;
} arguments;

/* `words` follow the program's name, and end with NULL. Free `parsed` even after a failure. */
cs_status parse_arguments(arguments *parsed, char *const *words);
void free_arguments(arguments *parsed);
/* Collective. Gives the options that were left out the values that the step to resume has recorded.
 * `*strings` is as for cs_train_recall. */
cs_status recall_options(arguments *parsed, void **strings, cs_group *group);
void print_help(FILE *stream);

#endif
