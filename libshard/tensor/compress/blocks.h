/* Where a compressed file's blocks begin and end.
 *
 * A whole tensor is cut into stripes: flat ranges of a fixed length. A block is what one box has
 * in one stripe. Tiles are whole stripes, so on any mesh and with any budget a tile is whole
 * blocks: no thread holds part of one for another, and a pass decodes each once. */
#ifndef CS_COMPRESS_BLOCKS_H
#define CS_COMPRESS_BLOCKS_H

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

#endif
