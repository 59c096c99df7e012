/* An open checkpoint: what a format's reader found, and the model that its config describes. */
#ifndef CS_SOURCE_CHECKPOINT_H
#define CS_SOURCE_CHECKPOINT_H

#include "formats.h"
#include "models/model.h"
#include "source/hub/hub.h"

struct cs_checkpoint {
    cs_context context;
    cs_contents contents;
    cs_model model;
    cs_side_files side_files;
    cs_init init;
    char *base;          /* the folder whose side files take precedence, or NULL */
    cs_hub_view *view;   /* of a Hub model that was not downloaded, or NULL */
    bool has_broken_tie; /* the config ties the embedding and the head, but their values differ */
};

/* Whether it is a folder that transformers would load as it is, with its own config. */
bool cs_is_hub_folder(const cs_checkpoint *checkpoint);
/* False if the last ranks' files could be lost without any sign of it. */
bool cs_shapes_are_confirmed(const cs_checkpoint *checkpoint);

/* ---- output.c: what a new checkpoint may replace ---- */

/* Fails if writing to `output` would change `input`, which may be NULL. */
cs_status cs_check_apart(const char *output, const char *input);
/* Fails if `path` is taken and may not be replaced. */
cs_status cs_check_destination(const char *path, bool overwrite);
/* Also fails if writing there would change the checkpoint. */
cs_status cs_checkpoint_check_output(const cs_checkpoint *checkpoint, const char *path,
                                     bool overwrite);

#endif
