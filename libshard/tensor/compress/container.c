#include "tensor/compress/container.h"

#include "base/crc32c.h"

#include <inttypes.h>
#include <string.h>

static cs_status new_container(cs_container **container, uint64_t index_offset) {
    CS_TRY(CS_NEW(*container, 1));
    **container = (cs_container){.index_offset = index_offset,
                                 .lock = PTHREAD_MUTEX_INITIALIZER,
                                 .advanced = PTHREAD_COND_INITIALIZER};
    return CS_OK;
}

/* Where the first block begins. */
static cs_position first_block(const cs_container *container) {
    uint64_t index_size = container->preamble.blocks * sizeof(cs_block_entry);
    return (cs_position){0, container->index_offset + index_size};
}

/* Once the preamble is complete. */
static void set_head_checksum(cs_container *container, uint32_t header_remainder) {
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

/* ---- Reading ---- */

#define PAGE_BLOCKS 256

/* A stretch of the index. Block i lies between `edge(page, i)` and `edge(page, i + 1)`. */
typedef struct {
    cs_position begin;
    cs_block_entry entries[PAGE_BLOCKS];
    size_t count;
} index_page;

static cs_position edge(const index_page *page, size_t i) {
    return i == 0 ? page->begin : page->entries[i - 1].end;
}

static uint64_t page_count(const cs_container *self) {
    return CS_CEIL_DIV(self->preamble.blocks, PAGE_BLOCKS);
}

static cs_status damaged_index(const cs_file *file) {
    return cs_fail(CS_DAMAGED, "%s: its header or block index is damaged; restore it from a copy",
                   file->path);
}

static cs_status truncated(const cs_file *file) {
    return cs_fail(CS_DAMAGED, "%s: truncated to %" PRIu64 " bytes; copy or download it again",
                   file->path, file->size);
}

/* Sizes are checked at every load, so that nothing rests on the file staying as it was. */
static cs_status load_page(index_page *page, const cs_container *self, cs_file *file,
                           uint64_t number) {
    uint64_t first = number * PAGE_BLOCKS;
    page->begin = self->pages[number];
    page->count = CS_MIN(PAGE_BLOCKS, self->preamble.blocks - first);
    CS_TRY(cs_file_read(file, self->index_offset + first * sizeof(cs_block_entry), page->entries,
                        page->count * sizeof(cs_block_entry)));
    for (size_t i = 0; i < page->count; i++) {
        cs_position begin = edge(page, i), end = edge(page, i + 1);
        uint64_t size = end.data - begin.data, stored_size = end.stored - begin.stored;
        if (size > CS_MAX_BLOCK_SIZE || stored_size > size || stored_size == 0 ||
            page->entries[i].rotates > 1 || page->entries[i].reserved != 0)
            return damaged_index(file);
    }
    return CS_OK;
}

static cs_status read_preamble(cs_container *self, cs_file *file) {
    cs_preamble *preamble = &self->preamble;
    if (file->size < CS_MAX(self->index_offset, sizeof *preamble))
        return truncated(file);
    CS_TRY(cs_file_read(file, 0, preamble, sizeof *preamble));
    if (memcmp(preamble->magic, CS_CONTAINER_MAGIC, sizeof preamble->magic) != 0 ||
        self->index_offset < sizeof *preamble)
        return damaged_index(file);
    if (preamble->version != CS_CONTAINER_VERSION)
        return cs_fail(CS_DAMAGED,
                       "%s: has version %" PRIu32 "; it is damaged, or needs a newer coloshard",
                       file->path, preamble->version);
    uint64_t room = (file->size - self->index_offset) / sizeof(cs_block_entry);
    return preamble->blocks > room ? truncated(file) : CS_OK;
}

static cs_status check_index(cs_container *self, cs_file *file) {
    uint64_t header_size = self->index_offset - sizeof(cs_preamble);
    uint32_t remainder;
    CS_TRY(cs_file_remainder(&remainder, file, sizeof(cs_preamble), header_size));
    set_head_checksum(self, remainder);
    CS_TRY(CS_NEW(self->pages, page_count(self) + 1));
    self->pages[0] = first_block(self);
    for (uint64_t number = 0; number < page_count(self); number++) {
        index_page page;
        CS_TRY(load_page(&page, self, file, number));
        remainder = cs_crc_extend(remainder, page.entries, page.count * sizeof(cs_block_entry));
        self->pages[number + 1] = edge(&page, page.count);
    }
    uint32_t checksum = cs_crc_finish(remainder, self->pages[0].stored - sizeof(cs_preamble));
    return checksum == self->preamble.checksum ? CS_OK : damaged_index(file);
}

cs_status cs_container_open(cs_container **container, cs_file *file, uint64_t index_offset,
                            uint64_t data_size) {
    CS_TRY(new_container(container, index_offset));
    CS_TRY(read_preamble(*container, file));
    CS_TRY(check_index(*container, file));
    cs_position end = (*container)->pages[page_count(*container)];
    if (end.data != data_size)
        return damaged_index(file);
    if (file->size > end.stored)
        return cs_fail(CS_DAMAGED, "%s: %" PRIu64 " stray bytes follow the last block", file->path,
                       file->size - end.stored);
    return file->size < end.stored ? truncated(file) : CS_OK;
}

/* A read in progress: the values `offset` .. `end` are still to go to `to`. */
typedef struct {
    cs_file *file;
    cs_codec *codec;
    cs_bad_blocks *bad;
    index_page page;
    char *to;
    uint64_t offset, end;
} cursor;

static void decode(cursor *self, char *values, const char *stored, size_t block) {
    const cs_block_entry *entry = &self->page.entries[block];
    cs_position begin = edge(&self->page, block);
    size_t size = entry->end.data - begin.data, stored_size = entry->end.stored - begin.stored;
    if (cs_crc32c(stored, stored_size) == entry->checksum &&
        cs_codec_decode(values, size, self->codec, stored, stored_size,
                        (cs_grouping){entry->width, entry->rotates}))
        return;
    memset(values, 0, size);
    *self->bad = (cs_bad_blocks){self->bad->count + 1, begin.stored};
}

static void advance(cursor *self, uint64_t size) {
    self->to += size;
    self->offset += size;
}

/* One read brings the blocks to the far end of their destination. No block is larger than its
 * values, so decoding them in order never overwrites one that is still to come. */
static cs_status read_whole(cursor *self, size_t first, size_t last) {
    cs_position begin = edge(&self->page, first), end = edge(&self->page, last);
    char *stored = self->to + (end.data - begin.data) - (end.stored - begin.stored);
    CS_TRY(cs_file_read(self->file, begin.stored, stored, end.stored - begin.stored));
    CS_TRY(cs_codec_borrow(&self->codec));
    for (size_t block = first; block < last; block++) {
        cs_position at = edge(&self->page, block);
        decode(self, self->to + (at.data - begin.data), stored + (at.stored - begin.stored), block);
    }
    cs_codec_return(self->codec);
    advance(self, end.data - begin.data);
    return CS_OK;
}

static cs_status read_part(cursor *self, size_t block) {
    cs_position begin = edge(&self->page, block), end = edge(&self->page, block + 1);
    CS_TRY(cs_codec_borrow(&self->codec));
    char *buffer = cs_codec_buffer(self->codec);
    cs_status status = cs_file_read(self->file, begin.stored, buffer, end.stored - begin.stored);
    if (status == CS_OK) {
        size_t size = CS_MIN(end.data, self->end) - self->offset;
        decode(self, buffer, buffer, block);
        memcpy(self->to, buffer + (self->offset - begin.data), size);
        advance(self, size);
    }
    cs_codec_return(self->codec);
    return status;
}

static cs_status read_from_page(cursor *self) {
    const index_page *page = &self->page;
    for (size_t block = 0; block < page->count && self->offset < self->end; block++) {
        if (edge(page, block + 1).data <= self->offset)
            continue;
        size_t last = block;
        if (edge(page, block).data == self->offset)
            while (last < page->count && edge(page, last + 1).data <= self->end)
                last++;
        CS_TRY(last > block ? read_whole(self, block, last) : read_part(self, block));
    }
    return CS_OK;
}

static uint64_t page_of(const cs_container *self, uint64_t offset) {
    uint64_t low = 0, high = page_count(self);
    while (high - low > 1) {
        uint64_t middle = (low + high) / 2;
        if (self->pages[middle].data <= offset)
            low = middle;
        else
            high = middle;
    }
    return low;
}

cs_status cs_container_read(void *data, cs_bad_blocks *bad, const cs_container *container,
                            cs_file *file, uint64_t offset, size_t size) {
    cursor self = {.file = file, .bad = bad, .to = data, .offset = offset, .end = offset + size};
    for (uint64_t number = page_of(container, offset); self.offset < self.end; number++) {
        if (number == page_count(container) || self.offset < container->pages[number].data)
            return damaged_index(file);
        CS_TRY(load_page(&self.page, container, file, number));
        CS_TRY(read_from_page(&self));
    }
    return CS_OK;
}

/* ---- Writing. Threads compress side by side, and take turns only to place their blocks ---- */

#define BATCH_BLOCKS 64

/* A run of blocks for one write. Until it is placed, positions count from its start. */
typedef struct {
    cs_block_entry entries[BATCH_BLOCKS];
    size_t count;
    cs_position size;
} batch;

cs_status cs_container_create(cs_container **container, cs_file *file, const char *path,
                              const cs_text *header, uint64_t blocks) {
    CS_TRY(new_container(container, sizeof(cs_preamble) + header->length));
    cs_container *self = *container;
    self->preamble = (cs_preamble){CS_CONTAINER_MAGIC, CS_CONTAINER_VERSION, .blocks = blocks};
    self->end = first_block(self);
    self->remainder = self->header_remainder = cs_crc_extend(0, header->data, header->length);
    CS_TRY(cs_file_take_over(file, path, self->end.stored));
    file->grows = true;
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
        batch blocks = {0};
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
    uint64_t checked = first_block(container).stored - sizeof *preamble;
    preamble->checksum = cs_crc_finish(container->remainder, checked);
    set_head_checksum(container, container->header_remainder);
    file->size = container->end.stored;
    return cs_file_write(file, 0, preamble, sizeof *preamble);
}
