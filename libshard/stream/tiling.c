#include "stream/tiling.h"

#include "base/dtype.h"
#include "base/memory.h"
#include "tensor/compress/blocks.h"

/* Below the first, threads are given up instead; above the second, storage gets no faster. */
#define GOOD_TILE_SIZE CS_MIB
#define MAX_TILE_SIZE (8 * CS_MIB)
/* Four values of any dtype fill whole bytes. */
#define TILE_GRAIN 4

cs_budget cs_budget_divide(uint64_t memory, int threads, int buffers_a_thread, int spare_buffers) {
    uint64_t each = (uint64_t)buffers_a_thread, spare = (uint64_t)spare_buffers;
    uint64_t good_buffers = memory / GOOD_TILE_SIZE;
    uint64_t affordable = good_buffers > spare ? (good_buffers - spare) / each : 0;
    uint64_t kept = CS_MIN((uint64_t)threads, CS_MAX(affordable, 2));
    uint64_t size = memory / (kept * each + spare);
    return (cs_budget){(int)kept, CS_MAX(CS_MIN(size, MAX_TILE_SIZE) / 64 * 64, 64)};
}

cs_budget cs_budget_make(const cs_context *context, int spare_buffers) {
    return cs_budget_divide(context->max_memory, context->threads, CS_TILE_BUFFERS, spare_buffers);
}

size_t cs_room_for(cs_dtype a, cs_dtype b) {
    return (size_t)CS_CEIL_DIV(CS_MAX(cs_dtype_bits(a), cs_dtype_bits(b)), 8);
}

static void count_item(cs_tiling *tiling, cs_tiled_item *item) {
    int64_t length = cs_range_length(item->range);
    item->first_tile = tiling->tiles;
    item->bytes_before = tiling->bytes;
    tiling->tiles += CS_CEIL_DIV(length, item->tile_length);
    tiling->bytes += cs_dtype_bytes(item->dtype, length);
}

cs_status cs_tiling_add(cs_tiling *tiling, size_t item, cs_range range, cs_dtype dtype,
                        size_t room) {
    int64_t length = cs_range_length(range);
    int64_t tile_length = (int64_t)(tiling->budget.tile_size / room / TILE_GRAIN * TILE_GRAIN);
    if (tile_length > CS_STRIPE_LENGTH) /* so that tiles do not cut compressed blocks */
        tile_length -= tile_length % CS_STRIPE_LENGTH;
    if (length == 0)
        return CS_OK;
    if (tile_length == 0)
        return cs_fail(CS_INVALID, "the memory budget is too small for this layout");
    CS_TRY(CS_GROW(tiling->items, tiling->count));
    tiling->items[tiling->count] = (cs_tiled_item){item, range, dtype, .tile_length = tile_length};
    count_item(tiling, &tiling->items[tiling->count++]);
    return CS_OK;
}

cs_status cs_tiling_add_catalog(cs_tiling *tiling, const cs_catalog *catalog, int rank) {
    CS_FOR_EACH_ROLE (role) {
        for (size_t i = 0; i < catalog->count; i++) {
            cs_dtype dtype = catalog->tensors[i].dtype[role];
            if (dtype == CS_NO_DTYPE)
                continue;
            cs_holding holding = {.local = catalog->tensors[i].shape};
            if (rank != CS_WHOLE_TENSORS)
                cs_catalog_holding(&holding, catalog, i, rank);
            CS_TRY(cs_tiling_add(tiling, cs_item_of(i, role),
                                 (cs_range){0, cs_shape_count(&holding.local)}, dtype,
                                 cs_room_for(dtype, dtype)));
        }
    }
    return CS_OK;
}

typedef struct {
    cs_item_key *key;
    const void *state;
} ordering;

static int compare_items(const void *left, const void *right, void *argument) {
    const ordering *by = argument;
    size_t a = ((const cs_tiled_item *)left)->item, b = ((const cs_tiled_item *)right)->item;
    size_t a_key = by->key(by->state, a), b_key = by->key(by->state, b);
    return a_key != b_key ? (a_key > b_key) - (a_key < b_key) : (a > b) - (a < b);
}

void cs_tiling_sort(cs_tiling *tiling, cs_item_key *key, const void *state) {
    if (tiling->count == 0)
        return;
    qsort_r(tiling->items, tiling->count, sizeof *tiling->items, compare_items,
            &(ordering){key, state});
    tiling->tiles = 0;
    tiling->bytes = 0;
    for (size_t i = 0; i < tiling->count; i++)
        count_item(tiling, &tiling->items[i]);
}

void cs_tiling_free(cs_tiling *tiling) {
    free(tiling->items);
    tiling->items = NULL;
}

static const cs_tiled_item *item_of(const cs_tiling *tiling, int64_t tile) {
    size_t low = 0, high = tiling->count;
    while (high - low > 1) {
        size_t middle = (low + high) / 2;
        if (tiling->items[middle].first_tile <= tile)
            low = middle;
        else
            high = middle;
    }
    return &tiling->items[low];
}

cs_range cs_tiling_find(size_t *item, const cs_tiling *tiling, int64_t tile) {
    const cs_tiled_item *found = item_of(tiling, tile);
    int64_t begin = found->range.begin + (tile - found->first_tile) * found->tile_length;
    *item = found->item;
    return (cs_range){begin, CS_MIN(found->range.end, begin + found->tile_length)};
}

uint64_t cs_tiling_bytes_before(const cs_tiling *tiling, int64_t tile) {
    if (tile == tiling->tiles)
        return tiling->bytes;
    const cs_tiled_item *found = item_of(tiling, tile);
    return found->bytes_before +
           cs_dtype_bytes(found->dtype, (tile - found->first_tile) * found->tile_length);
}
