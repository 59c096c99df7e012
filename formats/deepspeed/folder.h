/* Which files make up a ZeRO checkpoint, going by their names. */
#ifndef CS_FORMATS_DEEPSPEED_FOLDER_H
#define CS_FORMATS_DEEPSPEED_FOLDER_H

#include "storage/path.h"

typedef struct {
    cs_path path;       /* of the tag's folder */
    const char *prefix; /* static: what the optimizer states' names start with */
    int ranks;          /* one more than the highest rank that has optimizer states, or 0 */
} cs_zero_folder;

/* Follows `latest`, and refuses the kinds of checkpoint that the names give away. */
cs_status cs_zero_folder_find(cs_zero_folder *folder, const char *path, const cs_context *context);
cs_status cs_zero_optimizer_path(cs_path *path, const cs_zero_folder *folder, int rank);
/* Before stage 3, only rank 0 has model states. */
cs_status cs_zero_model_path(cs_path *path, const cs_zero_folder *folder, int stage, int rank);

#endif
