/* Matrix products. One thread takes a tile of the output through the whole depth. */
#include "cpu/blas.h"
#include "cpu/footprint.h"
#include "cpu/math/arrays.h"
#include "cpu/math/table.h"
#include "cpu/parallel.h"

/* The rows bound what OpenBLAS packs at once, and the columns what a cache must hold. */
enum { WIDE_ROWS = 1024, WIDE_COLUMNS = 3072 };
/* With 16-bit operands, a tile's sums and a panel of each operand must fit in the scratch. */
enum { NARROW_ROWS = 512, NARROW_COLUMNS = 768, PANEL_DEPTH = 256 };

typedef struct {
    float sums[NARROW_ROWS * NARROW_COLUMNS];
    float a[NARROW_ROWS * PANEL_DEPTH], b[PANEL_DEPTH * NARROW_COLUMNS];
} tile_space;
_Static_assert(sizeof(tile_space) <= CS_CPU_SCRATCH, "a tile must fit in a thread's scratch");

typedef struct {
    const cs_matmul *product;
    cs_extent tiles;
} matmul_job;

/* The part of an operand that starts at (row, column). */
static cs_operand corner(cs_operand operand, cs_dtype dtype, int64_t row, int64_t column) {
    int64_t index =
        operand.transposed ? column * operand.stride + row : row * operand.stride + column;
    operand.data = element(operand.data, dtype, index);
    return operand;
}

/* The product that gives one tile. */
static cs_matmul tile_of(const matmul_job *job, int64_t number) {
    cs_matmul tile = *job->product;
    cs_extent tiles = job->tiles;
    int64_t down = number % tiles.rows, across = number / tiles.rows;
    int64_t top = cs_tile_start(tile.rows, tiles.rows, down);
    int64_t left = cs_tile_start(tile.columns, tiles.columns, across);
    tile.rows = cs_tile_start(tile.rows, tiles.rows, down + 1) - top;
    tile.columns = cs_tile_start(tile.columns, tiles.columns, across + 1) - left;
    tile.out = element(tile.out, tile.out_dtype, top * tile.out_stride + left);
    if (tile.bias)
        tile.bias = element(tile.bias, tile.dtype, left);
    if (tile.depth > 0) {
        tile.a = corner(tile.a, tile.dtype, top, 0);
        tile.b = corner(tile.b, tile.dtype, 0, left);
    }
    return tile;
}

/* Sets the sums to what the product is added to. */
static void start_sums(float *sums, int64_t stride, const cs_matmul *tile) {
    if (tile->bias)
        convert_rows(sums, CS_F32, stride, tile->bias, tile->dtype, 0, tile->rows, tile->columns);
    else if (!tile->accumulate)
        for (int64_t row = 0; row < tile->rows; row++)
            memset(sums + row * stride, 0, bytes_of(CS_F32, tile->columns));
    else if (sums != tile->out)
        convert_rows(sums, CS_F32, stride, tile->out, tile->out_dtype, tile->out_stride, tile->rows,
                     tile->columns);
}

static void multiply_tile(const void *job, int64_t number, int64_t end, void *scratch) {
    (void)end;
    tile_space *space = scratch;
    const cs_matmul tile = tile_of(job, number);
    cs_dtype dtype = tile.dtype;
    bool in_place = tile.out_dtype == CS_F32;
    cs_gemm panel = {
        .rows = tile.rows,
        .columns = tile.columns,
        .out = in_place ? tile.out : space->sums,
        .out_stride = in_place ? tile.out_stride : tile.columns,
        .scale = tile.scale != 0 ? tile.scale : 1,
        .accumulate = true,
    };
    start_sums(panel.out, panel.out_stride, &tile);
    for (int64_t done = 0; done < tile.depth; done += panel.depth) {
        panel.depth = dtype == CS_F32 ? tile.depth : CS_MIN(tile.depth - done, PANEL_DEPTH);
        panel.a = widened(space->a, corner(tile.a, dtype, 0, done), dtype, tile.rows, panel.depth);
        panel.b =
            widened(space->b, corner(tile.b, dtype, done, 0), dtype, panel.depth, tile.columns);
        cs_blas_multiply(&panel);
    }
    if (!in_place)
        convert_rows(tile.out, tile.out_dtype, tile.out_stride, panel.out, CS_F32, panel.out_stride,
                     tile.rows, tile.columns);
}

cs_status ON_PATH(matmul)(cs_device *device, const cs_matmul *product) {
    if (product->rows == 0 || product->columns == 0)
        return CS_OK;
    CS_TRY(cs_blas_check_size(CS_MAX(product->a.stride, product->b.stride)));
    CS_TRY(cs_blas_check_size(CS_MAX(product->out_stride, product->depth)));
    cs_extent largest = product->dtype == CS_F32 ? (cs_extent){WIDE_ROWS, WIDE_COLUMNS}
                                                 : (cs_extent){NARROW_ROWS, NARROW_COLUMNS};
    matmul_job job = {product,
                      cs_count_tiles((cs_extent){product->rows, product->columns}, largest)};
    cs_parallel(device, job.tiles.rows * job.tiles.columns, 1, multiply_tile, &job);
    return CS_OK;
}
