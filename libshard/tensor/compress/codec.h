/* One block of values, to and from its stored form; docs/format.md specifies that. */
#ifndef CS_COMPRESS_CODEC_H
#define CS_COMPRESS_CODEC_H

#include "base/memory.h"
#include "cpu/planes.h"

#define CS_MAX_BLOCK_SIZE (512 * CS_KIB)

cs_grouping cs_grouping_for(cs_dtype dtype);

typedef struct cs_codec cs_codec;

/* The process has a fixed number of codecs, which bounds their memory whatever the number of
 * threads. This waits for one, so do not wait for another thread while you hold it. */
cs_status cs_codec_borrow(cs_codec **codec);
void cs_codec_return(cs_codec *codec);
/* Frees the memory of those that are idle. */
void cs_codecs_trim(void);

/* The stored form is never larger than the values, which `stored` may overlap. */
cs_status cs_codec_encode(void *stored, size_t *stored_size, cs_codec *codec, const void *values,
                          size_t size, cs_grouping grouping);
/* False if the stored form, which `values` may overlap, is malformed. */
bool cs_codec_decode(void *values, size_t size, cs_codec *codec, const void *stored,
                     size_t stored_size, cs_grouping grouping);
/* Room for a block, which decoding leaves alone. */
void *cs_codec_buffer(cs_codec *codec);

#endif
