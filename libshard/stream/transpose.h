/* Transposing a matrix that is much larger than a tile.
 *
 * A tile of the result has only a few values from each row of the source, so gathering it directly
 * takes a short read for every row, and every tile does that again. Two passes are quicker. The
 * first cuts the source into blocks of whole rows, which it reads in order, transposes, and writes
 * to a temporary file. Those blocks are plain pieces of the result, as the shards of a split by
 * columns are, and the job's own pass reads a long stretch from each. */
#ifndef CS_STREAM_TRANSPOSE_H
#define CS_STREAM_TRANSPOSE_H

#include "stream/tiling.h"
#include "tensor/store.h"

/* Says that a job will read a tensor in tiles of `tile_size` bytes. At the first tensor that has a
 * transposed piece, this wraps `*store`, and puts the wrapper in its place. */
cs_status cs_transpose_plan(cs_store **store, size_t index, cs_role role, size_t tile_size);
/* The size of such a wrapper's file. */
uint64_t cs_transpose_size(const cs_store *store);
/* Makes the first pass for such a wrapper, over the tensors that are worth it. */
cs_status cs_transpose_ahead(cs_store *store, cs_budget budget, const char *folder,
                             const cs_context *context);

#endif
