/* Side files that were inside a checkpoint's file. Each is copied to a file in memory, which has a
 * path like any other, and which even a killed process does not leave behind. */
#ifndef CS_TENSOR_UNPACKED_H
#define CS_TENSOR_UNPACKED_H

#include "tensor/side_files.h"

typedef struct {
    cs_names names;
    int *descriptors;
    uint64_t bytes;
    mode_t mode; /* of the checkpoint's file, which they take on */
} cs_unpacked;

/* Fails if that many side files, of that size together, are more than can be unpacked. */
cs_status cs_unpacked_check_room(size_t count, uint64_t bytes);
/* Begins a file, refusing a name that no side file in a folder could have. */
cs_status cs_unpacked_add(cs_unpacked *files, const char *name, uint64_t size);
cs_status cs_unpacked_append(cs_unpacked *files, const void *data, size_t size);
/* The paths last until cs_unpacked_free. */
cs_status cs_unpacked_list(cs_side_files *list, const cs_unpacked *files);
void cs_unpacked_free(cs_unpacked *files);

#endif
