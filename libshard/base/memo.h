/* State as bytes, for another process of the same build. One function lists an object's fields, and
 * serves to serialise, to deserialise ("recall") and to hash them, so those cannot disagree. */
#ifndef CS_BASE_MEMO_H
#define CS_BASE_MEMO_H

#include "base/text.h"

/* A zeroed one records. */
typedef struct {
    cs_text bytes;
    bool recalls;
    size_t recalled;
    bool is_stale; /* what was recalled does not fit, or found no memory, and must not be used */
    bool digests;  /* it keeps no bytes, but only their checksum */
    uint64_t digest;
} cs_memo;

void cs_memo_bytes(cs_memo *memo, void *data, size_t size);
/* Recalling allocates the string, and adds to a list that starts empty. */
void cs_memo_string(cs_memo *memo, char **string);
void cs_memo_names(cs_memo *memo, cs_names *names);
/* For a loop over an array that CS_GROW grows: whether it has element `index`. Recalling adds it.
 */
#define CS_MEMO_HAS(memo, array, count, index)                                                     \
    cs_memo_has(memo, (void *)&(array), &(count), index, sizeof *(array))
bool cs_memo_has(cs_memo *memo, void *array_address, size_t *count, size_t index,
                 size_t element_size);

/* What is hashed must have no padding. */
#define CS_MEMO_ARRAY(memo, array, count)                                                          \
    cs_memo_bytes(memo, (void *)(array), (count) * sizeof *(array))
#define CS_MEMO(memo, field) CS_MEMO_ARRAY(memo, &(field), 1)

#endif
