/* Checkpoints that are known by the names of their files, but are not read. Each of those files is
 * a part, so a reader that took one for the weights would give a wrong model. */
#ifndef CS_FORMATS_FOREIGN_H
#define CS_FORMATS_FOREIGN_H

#include "interface/format.h"

/* Never matches. It fails, naming the format, for such a checkpoint, one of its folders or one of
 * its files. A folder that also holds an export under transformers' names passes. */
cs_probe cs_refuse_foreign;

#endif
