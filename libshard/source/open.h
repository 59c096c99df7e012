/* Opening a checkpoint: reading its headers, then making sense of its names by its config. */
#ifndef CS_SOURCE_OPEN_H
#define CS_SOURCE_OPEN_H

#include "source/checkpoint.h"

/* As cs_open, but with `problems` it reports faults there and goes on with what it can read. */
cs_status cs_open_tolerantly(cs_checkpoint **checkpoint, const char *path,
                             const cs_open_options *options, const cs_context *context,
                             cs_problems *problems);

cs_status cs_read_model(cs_checkpoint *checkpoint, const char *config_path);
/* Fills in a checkpoint as its `init` says. */
cs_status cs_open_new(cs_checkpoint *checkpoint, const char *path);

/* Makes one tensor of the embedding and the head, if the config ties them and they are equal. */
cs_status cs_settle_ties(cs_checkpoint *checkpoint, cs_tie_check check);

#endif
