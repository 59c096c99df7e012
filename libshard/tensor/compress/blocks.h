/* A compressed file's blocks: where they begin and end, and how each is encoded.
 *
 * A whole tensor is cut into stripes: flat ranges of a fixed length. A block is what one box has
 * in one stripe. Tiles are whole stripes, so on any mesh and with any budget a tile is whole
 * blocks: no thread holds part of one for another, and a pass decodes each once. */
#ifndef CS_COMPRESS_BLOCKS_H
#define CS_COMPRESS_BLOCKS_H

#include "base/memory.h"
#include "cpu/planes.h"
#include "layout/box.h"

/* In elements. Those of 64-bit dtypes are half as long. */
#define CS_STRIPE_LENGTH ((int64_t)1 << 17)

/* A box's place in its whole tensor. */
typedef struct {
    const cs_box *box;
    const cs_shape *shape;
    cs_dtype dtype;
} cs_striping;

/* The end of the block that holds `element`. Both count among the box's own elements. */
int64_t cs_block_end(const cs_striping *striping, int64_t element);
uint64_t cs_block_count(const cs_striping *striping);

/* ---- One block, to and from the stored form that docs/format.md specifies ---- */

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
