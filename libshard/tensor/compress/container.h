/* A compressed file: a preamble, a header, an index of blocks, and the blocks. docs/format.md
 * specifies it. The index stays on disk, so memory hardly depends on the size of a file. */
#ifndef CS_COMPRESS_CONTAINER_H
#define CS_COMPRESS_CONTAINER_H

#include "base/memo.h"
#include "storage/file.h"
#include "tensor/compress/blocks.h"

#define CS_COMPRESSED_SUFFIX ".csz"
#define CS_CONTAINER_MAGIC                                                                         \
    "\x89"                                                                                         \
    "CSZ\r\n\x1a\n"
#define CS_CONTAINER_VERSION 1

typedef struct {
    char magic[8];
    uint32_t version;
    uint32_t checksum; /* of the header and the index */
    uint64_t blocks;
} cs_preamble;

/* Offsets in the values as they were before compression, and in the file. */
typedef struct {
    uint64_t data, stored;
} cs_position;

typedef struct {
    cs_position end; /* where the next block begins */
    uint32_t checksum;
    uint8_t width, rotates;
    uint16_t reserved;
} cs_block_entry;

_Static_assert(sizeof(cs_preamble) == 24 && sizeof(cs_block_entry) == 24, "as they are on disk");

typedef struct {
    cs_preamble preamble;
    uint64_t index_offset;
    uint32_t head_checksum; /* of all that precedes the index */

    cs_position *pages; /* reading: where each page of the index begins, then the end */

    pthread_mutex_t lock; /* writing: guards what follows */
    pthread_cond_t advanced;
    cs_position end;
    uint64_t blocks_written;
    uint32_t remainder, header_remainder;
    bool is_abandoned;
} cs_container;

void cs_container_free(cs_container *container);

/* Checks the header, which ends at `index_offset`, and the index. The caller frees `*container`
 * even after a failure. */
cs_status cs_container_open(cs_container **container, cs_file *file, uint64_t index_offset,
                            uint64_t data_size);

typedef struct {
    uint64_t count;
    uint64_t offset; /* of one of them, in the file */
} cs_bad_blocks;

/* Any thread may read any stretch. A bad block is added to `bad` and reads as zeros. */
cs_status cs_container_read(void *data, cs_bad_blocks *bad, const cs_container *container,
                            cs_file *file, uint64_t offset, size_t size);

/* Creates `file`. The caller frees `*container` even after a failure. */
cs_status cs_container_create(cs_container **container, cs_file *file, const char *path,
                              const cs_text *header, uint64_t blocks);
/* Compresses the elements `part` of a box, which are whole blocks and begin at `offset` in the
 * file's values. It then waits until everything before them has been appended, so threads must
 * take up a file's parts in order. `scratch` is as large as `data`, and may be the same memory. */
cs_status cs_container_append(cs_container *container, cs_file *file, uint64_t offset,
                              const cs_striping *striping, cs_range part, const void *data,
                              void *scratch);
/* Fails every append that waits, now or later. */
void cs_container_abandon(cs_container *container);
void cs_container_remember(cs_container *container, cs_memo *memo);
/* Completes the file after its last append. */
cs_status cs_container_finish(cs_container *container, cs_file *file);

#endif
