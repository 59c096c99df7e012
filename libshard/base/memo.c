#include "base/memo.h"

#include "base/memory.h"

#include <isa-l/crc64.h>
#include <string.h>

void cs_memo_bytes(cs_memo *memo, void *data, size_t size) {
    if (size == 0)
        return;
    if (memo->digests) {
        memo->digest = crc64_ecma_refl(memo->digest, data, size);
    } else if (!memo->recalls) {
        cs_text_append(&memo->bytes, data, size);
    } else if (memo->is_stale || size > memo->bytes.length - memo->recalled) {
        memo->is_stale = true;
    } else {
        memcpy(data, memo->bytes.data + memo->recalled, size);
        memo->recalled += size;
    }
}

bool cs_memo_has(cs_memo *memo, void *array_address, size_t *count, size_t index,
                 size_t element_size) {
    bool has = index < *count;
    CS_MEMO(memo, has);
    if (has && index == *count &&
        !(memo->is_stale |= cs_grow(array_address, *count, element_size) != CS_OK))
        ++*count;
    return has && index < *count;
}

void cs_memo_string(cs_memo *memo, char **string) {
    size_t size = memo->recalls ? 1 : strlen(*string) + 1;
    CS_MEMO(memo, size);
    if (memo->recalls)
        memo->is_stale |= CS_NEW(*string, size) != CS_OK;
    cs_memo_bytes(memo, *string, size);
}

void cs_memo_names(cs_memo *memo, cs_names *names) {
    for (size_t i = 0; CS_MEMO_HAS(memo, names->items, names->count, i); i++)
        cs_memo_string(memo, &names->items[i]);
}
