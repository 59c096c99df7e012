/* What the trainers that call cs_save_model have saved. */
#ifndef CS_SOURCE_SAVED_H
#define CS_SOURCE_SAVED_H

#include "tensor/catalog.h"

/* The side file with the trainer's own state, which each such checkpoint has. */
#define CS_STATE_NAME "training_state.json"

/* Whether its tensors have the names and the form that a model had in a trainer's memory. */
static inline bool cs_was_saved_from_memory(const cs_catalog *catalog) {
    return cs_names_contain(&catalog->side_files, CS_STATE_NAME);
}

/* Fails if saving `next` at `path` would lose progress, as CS_REPLACE_EARLIER defines that.
 * `*replaces` tells whether a checkpoint is there. */
cs_status cs_check_progress(bool *replaces, const char *path, const cs_catalog *next);

#endif
