/* What the opcodes of a pickle work on: its input, a stack, a memo and bounded memory. */
#ifndef CS_FORMATS_PICKLE_MACHINE_H
#define CS_FORMATS_PICKLE_MACHINE_H

#include "pickle/pickle.h"

#define CS_PICKLE_MAX_DEPTH 1024

typedef struct {
    const cs_py **items;
    uint32_t count, capacity;
} cs_py_array;

typedef struct {
    cs_pickle *pickle;
    cs_file *file;
    uint64_t begin, offset, end; /* of the input, and of its next byte */
    uint64_t buffer_begin, buffer_end;
    unsigned char buffer[16384];
    char *text; /* of the last string */

    cs_py_array stack, memo;
    const cs_py **constants; /* a hash table of recent values that cannot change */
    size_t slots;            /* a power of two */
    uint32_t marks[CS_PICKLE_MAX_DEPTH];
    int depth;
} cs_unpickler;

/* For one that has its pickle and its input. The caller frees it even after a failure. */
cs_status cs_unpickler_start(cs_unpickler *self);
void cs_unpickler_free(cs_unpickler *self);

/* With NULL `data`, skips the bytes. */
cs_status cs_unpickler_take(cs_unpickler *self, void *data, uint64_t size);
/* An unsigned little-endian number. */
cs_status cs_unpickler_take_number(cs_unpickler *self, uint64_t *number, size_t size);

/* Zeroed, and freed with the pickle. */
cs_status cs_unpickler_allocate(cs_unpickler *self, void **memory, size_t size);
cs_status cs_unpickler_append(cs_unpickler *self, cs_py *list, const cs_py **items, uint32_t count);
/* To the stack or the memo. */
cs_status cs_unpickler_store(cs_unpickler *self, cs_py_array *array, const cs_py *item);

/* Pushes a new copy of `value`. */
cs_status cs_unpickler_push(cs_unpickler *self, cs_py value);
/* Pushes a value that cannot change: a number, a string, a tuple, or a call that makes such. An
 * equal one is used again if it is remembered; otherwise the text or items are copied too. */
cs_status cs_unpickler_push_constant(cs_unpickler *self, cs_py value);
/* Both hand out values that stay valid until the next push. */
cs_status cs_unpickler_pop(cs_unpickler *self, const cs_py ***values, uint32_t count);
cs_status cs_unpickler_pop_to_mark(cs_unpickler *self, const cs_py ***values, uint32_t *count);
cs_status cs_unpickler_top(cs_unpickler *self, cs_py **top);

#endif
