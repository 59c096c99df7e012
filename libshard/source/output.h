/* What a new checkpoint may replace in a folder that is already there. */
#ifndef CS_SOURCE_OUTPUT_H
#define CS_SOURCE_OUTPUT_H

#include "storage/path.h"

/* Fails if `path`, where a folder is to go, is a file. */
cs_status cs_output_check_folder(const char *path);
/* Adds to the sorted list `names` the files that make up the checkpoint in `folder`. All else there
 * is the user's. Where a manifest tells what was written, a side file that has been edited since is
 * the user's too. Without one, the checkpoint is what a loader would read, apart from code. */
cs_status cs_output_list_checkpoint(cs_names *names, const char *folder);
/* Fails if replacing the checkpoint in `folder` would keep a file that loaders take for part of the
 * new one, which has the side files `names`. */
cs_status cs_output_check_kept(const char *folder, const cs_names *names, bool is_sharded);

#endif
