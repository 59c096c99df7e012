/* What --dry-run shows of each tensor. */
#ifndef COLOSHARD_FATES_H
#define COLOSHARD_FATES_H

#include "commands.h"

#define MAX_FATE_KINDS 200

/* Starts zeroed. */
typedef struct {
    bool as_json;
    cs_json_writer json; /* the result, begun with the list of tensors */
    /* For the eye, tensors that differ only in their numbers are one kind. */
    struct {
        cs_label name, sources, how;
        size_t count;
    } kinds[MAX_FATE_KINDS];
    size_t kind_count, beyond_kinds;
} fates;

/* Makes a dry run gather them, as the `user` of its write options. The next two take NULL. */
void watch_fates(fates *self, arguments *parsed);
/* The start of the JSON result, with any fates in it. */
cs_json_writer begin_json_with(fates *self);
void show_fates(const fates *self);
void fates_free(fates *self);

#endif
