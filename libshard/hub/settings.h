/* What the environment says, by the conventions of huggingface_hub. */
#ifndef CS_HUB_SETTINGS_H
#define CS_HUB_SETTINGS_H

#include "storage/path.h"

typedef struct {
    cs_path cache;
    cs_path endpoint;     /* without a final slash */
    cs_path token;        /* empty without one */
    bool is_token_stored; /* it comes from a login, not from a variable */
    bool is_offline;
    double stall_seconds;
    const char *ca_file, *ca_folder; /* NULL: the system's */
} cs_hub_settings;

cs_status cs_hub_settings_read(cs_hub_settings *settings);

#endif
