#include "tensor/compress/container.h"

#include "base/crc32c.h"
#include "tensor/compress/codec.h"

cs_status cs_container_new(cs_container **container, uint64_t index_offset) {
    CS_TRY(CS_NEW(*container, 1));
    **container = (cs_container){.index_offset = index_offset,
                                 .lock = PTHREAD_MUTEX_INITIALIZER,
                                 .advanced = PTHREAD_COND_INITIALIZER};
    return CS_OK;
}

cs_position cs_container_start(const cs_container *container) {
    uint64_t index_size = container->preamble.blocks * sizeof(cs_block_entry);
    return (cs_position){0, container->index_offset + index_size};
}

void cs_container_set_head_checksum(cs_container *container, uint32_t header_remainder) {
    uint64_t size = container->index_offset;
    uint32_t part =
        cs_crc_part(&container->preamble, sizeof(cs_preamble), size - sizeof(cs_preamble));
    container->head_checksum = cs_crc_finish(part ^ header_remainder, size);
}

void cs_container_free(cs_container *container) {
    if (!container)
        return;
    free(container->pages);
    free(container);
    cs_codecs_trim();
}
