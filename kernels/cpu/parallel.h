/* Spreading an operation over the threads of a CPU device, whose `stream` is their pool. */
#ifndef CS_CPU_PARALLEL_H
#define CS_CPU_PARALLEL_H

#include "base/memory.h"
#include "base/pool.h"
#include "kernels.h"

#define CS_GRAIN ((int64_t)1 << 15) /* values that are worth handing to a thread */

/* As cs_pool_run, with CS_CPU_SCRATCH bytes of scratch. On x86-64, arithmetic in `work` takes
 * subnormal floats as zero, since they can make it a hundred times slower. */
void cs_parallel(cs_device *device, int64_t count, int64_t grain, cs_range_fn *work,
                 const void *job);

/* The same over rows of `width` values; rows without any are not visited. */
static inline void cs_parallel_rows(cs_device *device, int64_t rows, int64_t width,
                                    cs_range_fn *work, const void *job) {
    if (width > 0)
        cs_parallel(device, rows, CS_CEIL_DIV(CS_GRAIN, width), work, job);
}

#define CS_STRIP 256

/* The same over strips of at most CS_STRIP columns, for sums that must take the rows in order. */
static inline void cs_parallel_columns(cs_device *device, int64_t rows, int64_t width,
                                       cs_range_fn *work, const void *job) {
    if (rows > 0)
        cs_parallel(device, width, width > 4 * CS_STRIP ? CS_STRIP : CS_STRIP / 2, work, job);
}

/* How the output of a matrix product is cut into tiles for the threads.
 *
 * OpenBLAS rounds differently for each cut, so the threads in use must have no say in it. Yet it
 * packs both operands again for each tile, so needless tiles cost time. The cut therefore suits
 * the machine: a tile for each of its processors, if that leaves them large enough. */
typedef struct {
    int64_t rows, columns;
} cs_extent;

/* How many rows and columns of tiles cover `output`, which is not empty. No tile exceeds
 * `largest`, whose sides are multiples of 16. */
cs_extent cs_count_tiles(cs_extent output, cs_extent largest);

/* Where tile `number` of `count` starts along a side of `size`; for `count` itself, its end. */
int64_t cs_tile_start(int64_t size, int64_t count, int64_t number);

#endif
