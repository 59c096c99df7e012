/* Checkpoints that are known by the names of their files, but are not read. Each of those files is
 * a part, so a reader that took one for the weights would give a wrong model. */
#ifndef CS_FORMATS_FOREIGN_H
#define CS_FORMATS_FOREIGN_H

#include "base/status.h"

/* Fails, naming the format, if `path` is such a checkpoint, one of its folders or one of its files.
 * A folder that also holds an export under transformers' names passes. */
cs_status cs_refuse_foreign(const char *path);

#endif
