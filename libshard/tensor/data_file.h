/* A file of tensor data: a header, then values, with a checksum for each block of the values.
 *
 * Threads read and write any stretches in any order. Each adds its share to the blocks that it
 * touches, and a block is checked when its last byte has passed: no byte is read twice for it.
 * A compressed file has blocks and checksums of its own, and is read in the same way. */
#ifndef CS_TENSOR_DATA_FILE_H
#define CS_TENSOR_DATA_FILE_H

#include "tensor/compress/container.h"
#include "tensor/deferred.h"
#include "tensor/members.h"

#define CS_BLOCK_SIZE ((uint64_t)1 << 20)

typedef struct {
    _Atomic uint32_t remainder, bytes;
} cs_block_tally;

struct cs_data_file {
    cs_file file;
    uint64_t header_size;
    uint32_t header_checksum;
    bool header_is_checked;
    char opening[8]; /* of a file being written: held back, so that nobody opens it unfinished */
    uint32_t *checksums; /* NULL in a format without them */
    cs_block_tally *tallies;
    cs_members members;      /* in a zip archive, its checksums instead */
    cs_container *container; /* NULL unless the file is compressed */
    cs_deferred deferred;    /* while it is on, reads go there rather than to the checks above */
    atomic_bool was_read;
    _Atomic uint64_t bad_blocks, a_bad_block; /* how many, and the offset of one */
};

uint64_t cs_data_file_blocks(const cs_data_file *file);
/* Makes room for `checksums`, which a reader then fills and writing computes. */
cs_status cs_data_file_keep_checksums(cs_data_file *file);
/* Creates the file, or takes over one of an interrupted job, and writes its header, which has at
 * least 8 bytes. */
cs_status cs_data_file_create(cs_data_file *file, const char *path, const cs_text *header,
                              uint64_t data_size);
/* Its values go in through cs_container_append. */
cs_status cs_data_file_create_compressed(cs_data_file *file, const char *path,
                                         const cs_text *header, uint64_t blocks);
/* Follows cs_file_open, once `header_size` is set. It sets `header_checksum`. */
cs_status cs_data_file_open_compressed(cs_data_file *file, uint64_t data_size);
/* Completes a file that was written, and makes it durable. */
cs_status cs_data_file_sync(cs_data_file *file);
void cs_data_file_close(cs_data_file *file);

/* When the values that a read brings are checked. */
typedef enum {
    CS_CHECK_NOW,   /* as they pass. A pass reads each byte at most once in this way */
    CS_CHECK_LATER, /* at the end of the pass, except block checksums, which need another pass */
    CS_CHECK_NEVER, /* outside any pass */
} cs_check;

/* Offsets count from the end of the header. A bad block does not fail the read: ask
 * cs_data_file_verdict. A pass writes each byte once. */
cs_status cs_data_file_read(cs_data_file *file, uint64_t offset, void *data, size_t size,
                            cs_check check);
cs_status cs_data_file_write(cs_data_file *file, uint64_t offset, const void *data, size_t size);

/* What the pass has read or written so far. No thread may be using the file. */
void cs_data_file_remember(cs_data_file *file, cs_memo *memo);

/* CS_DAMAGED once a block has failed its check. */
cs_status cs_data_file_verdict(const cs_data_file *file);
/* Fails, saying that a block or a member, at these offsets from the file's start, is damaged. */
cs_status cs_data_file_refuse(const cs_data_file *file, uint64_t begin, uint64_t end);
void cs_data_file_begin_pass(cs_data_file *file);
/* If the pass read the file, checks the blocks that it read only in part, and the header. */
cs_status cs_data_file_end_pass(cs_data_file *file);
cs_status cs_data_file_check_header(cs_data_file *file);

#endif
