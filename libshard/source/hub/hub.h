/* Names on the Hugging Face Hub as sources. A name becomes a folder, in the cache or in a storage
 * of its own, which the formats then read as any other. */
#ifndef CS_HUB_HUB_H
#define CS_HUB_HUB_H

#include "storage/path.h"

typedef enum {
    CS_HUB_SIDE_FILES, /* config, tokenizer and the like */
    CS_HUB_MODEL,      /* those and one set of weights */
    CS_HUB_ADAPTER,    /* those and an adapter's weights */
} cs_hub_want;

/* A read-only storage that fetches by range requests whatever the cache lacks. */
typedef struct cs_hub_mount cs_hub_mount;

/* Gives `source` itself unless it is absent and spelled as a Hub name. For such a name it gives the
 * snapshot in the cache, after downloading what that lacks. With `mount` it downloads nothing: if
 * files are lacking, `path` lasts until `*mount` is closed. */
cs_status cs_hub_locate(cs_path *path, cs_hub_mount **mount, const char *source, cs_hub_want want,
                        const cs_context *context);
/* Closing NULL does nothing. */
void cs_hub_mount_close(cs_hub_mount *mount);

#endif
