/* Telling colotrain's logs and picture from other files of the same names, by what they hold. */
#ifndef COLOTRAIN_OWNERSHIP_H
#define COLOTRAIN_OWNERSHIP_H

#include "base/status.h"

typedef enum {
    NOBODY, /* there is no such file, or nothing in it */
    COLOTRAIN,
    SOMEONE_ELSE
} owner;

/* A log is colotrain's if every line has all of `keys`, which end with NULL, or was torn by a
 * crash. */
cs_status find_log_owner(owner *found, const char *path, const char *const *keys);
cs_status find_picture_owner(owner *found, const char *path);

#endif
