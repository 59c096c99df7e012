/* An empty file that stands for one whose bytes are elsewhere. cs_file opens and reads it as if it
 * were that file, so every format's reader can. */
#ifndef CS_STORAGE_STAND_IN_H
#define CS_STORAGE_STAND_IN_H

#include "base/status.h"

#include <sys/stat.h>

typedef struct cs_stand_in cs_stand_in;
struct cs_stand_in {
    uint64_t size;
    /* Any thread may call it. */
    cs_status (*read)(cs_stand_in *self, uint64_t offset, void *data, size_t size);
    struct stat identity;
    cs_stand_in *next;
};

/* Creates the empty file, for a `stand_in` that has its size and reader. */
cs_status cs_stand_in_create(cs_stand_in *stand_in, const char *path);
/* Once no cs_file has it open, and before the file is removed. */
void cs_stand_in_withdraw(cs_stand_in *stand_in);
/* NULL for an ordinary file. */
cs_stand_in *cs_stand_in_find(const struct stat *identity);

#endif
