/* Where the bytes of a part wait until it is whole: in small chunks, so that a part takes little
 * more room than it has bytes. They are in memory up to cs_part_memory, and beyond that in a
 * temporary file. A chunk's place is used again as soon as its part is sent. */
#ifndef CS_S3_CHUNKS_H
#define CS_S3_CHUNKS_H

#include "base/memory.h"

#define CS_CHUNK_SIZE (64 * CS_KIB)

/* A zeroed one has no place yet. */
typedef struct {
    char *memory;
    uint32_t slot; /* in the file, counting from 1 */
} cs_s3_chunk;

/* First gives it a place if it has none. Rather than use the file, that waits for a part that is
 * being sent. One thread writes a chunk at a time. */
cs_status cs_s3_chunk_write(cs_s3_chunk *chunk, size_t offset, const char *data, size_t size);
cs_status cs_s3_chunk_read(const cs_s3_chunk *chunk, size_t offset, char *data, size_t size);

/* Waits until few enough parts are being sent, and promises a call of cs_s3_chunks_free with
 * `were_sent`. */
void cs_s3_chunks_begin_sending(void);
void cs_s3_chunks_free(cs_s3_chunk *chunks, size_t count, bool were_sent);

#endif
