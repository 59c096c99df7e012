/* Threads compress side by side, and take turns only to learn where their blocks go. */
#include "tensor/compress/container.h"

#include "base/crc32c.h"
#include "tensor/compress/codec.h"

#define BATCH_BLOCKS 64

/* Blocks that go to the file in one write. Until they are placed, positions count from the first.
 */
typedef struct {
    cs_block_entry entries[BATCH_BLOCKS];
    size_t count;
    cs_position size;
} batch;

cs_status cs_container_create(cs_container **container, cs_file *file, const char *path,
                              const cs_text *header, uint64_t blocks) {
    CS_TRY(cs_container_new(container, sizeof(cs_preamble) + header->length));
    cs_container *self = *container;
    self->preamble = (cs_preamble){CS_CONTAINER_MAGIC, CS_CONTAINER_VERSION, .blocks = blocks};
    self->end = cs_container_start(self);
    self->remainder = self->header_remainder = cs_crc_extend(0, header->data, header->length);
    CS_TRY(cs_file_take_over(file, path, self->end.stored));
    return cs_file_write(file, sizeof(cs_preamble), header->data, header->length);
}

/* Takes a batch's worth from the front of `part`. */
static cs_status encode(batch *blocks, char *stored, const cs_striping *striping, cs_range *part,
                        const char *data) {
    cs_grouping grouping = cs_grouping_for(striping->dtype);
    cs_codec *codec;
    CS_TRY(cs_codec_borrow(&codec));
    cs_status status = CS_OK;
    while (part->begin < part->end && blocks->count < BATCH_BLOCKS) {
        int64_t end = cs_block_end(striping, part->begin);
        size_t size = cs_dtype_bytes(striping->dtype, end - part->begin), stored_size;
        char *block = stored + blocks->size.stored;
        if (end > part->end)
            status = cs_fail(CS_INVALID, "the memory budget is too small to compress");
        else
            status = cs_codec_encode(block, &stored_size, codec, data + blocks->size.data, size,
                                     grouping);
        if (status != CS_OK)
            break;
        blocks->size.data += size;
        blocks->size.stored += stored_size;
        blocks->entries[blocks->count++] = (cs_block_entry){
            blocks->size, cs_crc32c(block, stored_size), grouping.width, grouping.rotates, 0};
        part->begin = end;
    }
    cs_codec_return(codec);
    return status;
}

/* Waits for the batch's turn. `*first` is then the number of its first block. */
static cs_status place(uint64_t *first, cs_container *self, batch *blocks, uint64_t offset) {
    pthread_mutex_lock(&self->lock);
    while (self->end.data != offset && !self->is_abandoned)
        pthread_cond_wait(&self->advanced, &self->lock);
    bool is_placed = !self->is_abandoned;
    if (is_placed) {
        for (size_t i = 0; i < blocks->count; i++) {
            blocks->entries[i].end.data += self->end.data;
            blocks->entries[i].end.stored += self->end.stored;
        }
        *first = self->blocks_written;
        self->blocks_written += blocks->count;
        self->end = blocks->entries[blocks->count - 1].end;
        self->remainder =
            cs_crc_extend(self->remainder, blocks->entries, blocks->count * sizeof(cs_block_entry));
        pthread_cond_broadcast(&self->advanced);
    }
    pthread_mutex_unlock(&self->lock);
    return is_placed ? CS_OK : cs_fail(CS_CANCELLED, "abandoned");
}

cs_status cs_container_append(cs_container *container, cs_file *file, uint64_t offset,
                              const cs_striping *striping, cs_range part, const void *data,
                              void *scratch) {
    for (uint64_t done = 0; part.begin < part.end;) {
        batch blocks = {.count = 0};
        uint64_t first;
        CS_TRY(encode(&blocks, scratch, striping, &part, (const char *)data + done));
        CS_TRY(place(&first, container, &blocks, offset + done));
        uint64_t begin = blocks.entries[blocks.count - 1].end.stored - blocks.size.stored;
        CS_TRY(cs_file_write(file, begin, scratch, blocks.size.stored));
        CS_TRY(cs_file_write(file, container->index_offset + first * sizeof(cs_block_entry),
                             blocks.entries, blocks.count * sizeof(cs_block_entry)));
        done += blocks.size.data;
    }
    return CS_OK;
}

void cs_container_abandon(cs_container *container) {
    pthread_mutex_lock(&container->lock);
    container->is_abandoned = true;
    pthread_cond_broadcast(&container->advanced);
    pthread_mutex_unlock(&container->lock);
}

void cs_container_remember(cs_container *container, cs_memo *memo) {
    CS_MEMO(memo, container->end);
    CS_MEMO(memo, container->blocks_written);
    CS_MEMO(memo, container->remainder);
}

cs_status cs_container_finish(cs_container *container, cs_file *file) {
    cs_preamble *preamble = &container->preamble;
    uint64_t checked = cs_container_start(container).stored - sizeof *preamble;
    preamble->checksum = cs_crc_finish(container->remainder, checked);
    cs_container_set_head_checksum(container, container->header_remainder);
    file->size = container->end.stored;
    return cs_file_write(file, 0, preamble, sizeof *preamble);
}
