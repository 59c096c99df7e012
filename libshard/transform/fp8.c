/* Dequantizing scaled FP8. A weight is cut into blocks, and each value is its code's, looked up in
 * a table of all 256, times its block's scale. */
#include "transform/transform.h"

#include "base/memory.h"
#include "cpu/cast.h"
#include "stream/compare.h"

#define CODES 256
#define SCALES_AHEAD 4096

static void list_values(float table[CODES], cs_dtype dtype) {
    for (int code = 0; code < CODES; code++)
        table[code] = cs_fp8_value(code, dtype);
}

static void scale_codes(float *restrict to, const uint8_t *restrict codes,
                        const float *restrict table, float scale, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        to[i] = table[codes[i]] * scale;
}

void cs_widen(float *to, const void *from, cs_dtype dtype, int64_t count) {
    if (cs_dtype_is_castable(dtype)) {
        cs_cast(to, CS_F32, from, dtype, count, false, &(cs_cast_counts){0});
        return;
    }
    float table[CODES];
    list_values(table, dtype);
    scale_codes(to, from, table, 1, count);
}

/* How one weight is dequantized. */
typedef struct {
    cs_fp8_grid grid;
    size_t scale; /* in the stash */
    bool is_wanted;
} recipe;

static recipe *recipe_of(const cs_store *store, size_t origin) {
    return (recipe *)((const cs_transform *)store)->recipes + origin;
}

static cs_status decode(void *to, cs_ref tensor, cs_range range, const void *codes,
                        cs_scratch scratch) {
    (void)scratch;
    cs_stash *stash = ((const cs_transform *)tensor.store)->stash;
    size_t origin = cs_ref_tensor(tensor)->origin, scale = recipe_of(tensor.store, origin)->scale;
    const cs_fp8_grid *grid = &recipe_of(tensor.store, origin)->grid;
    float table[CODES], scales[SCALES_AHEAD];
    list_values(table, cs_ref_dtype((cs_ref){tensor.store->inner, origin, CS_WORKING}));
    int64_t down = CS_CEIL_DIV(grid->rows, grid->block_rows);
    int64_t across = CS_CEIL_DIV(grid->columns, grid->block_columns);
    int64_t total = cs_ref_range(stash->items[scale].tensor).end;
    cs_range loaded = {0, 0};

    /* Each round is the rest of one row, which has one scale for each of its blocks. */
    for (int64_t at = range.begin; at < range.end;) {
        int64_t row = at / grid->columns, column = at % grid->columns;
        int64_t end = CS_MIN(grid->columns, column + range.end - at);
        int64_t first = (row / grid->rows * down + row % grid->rows / grid->block_rows) * across;
        for (int64_t block = first + column / grid->block_columns; column < end; block++) {
            if (block < loaded.begin || block >= loaded.end) {
                loaded = (cs_range){block, CS_MIN(total, block + SCALES_AHEAD)};
                CS_TRY(cs_stash_read(scales, stash, scale, loaded));
            }
            int64_t count = CS_MIN(end, (block - first + 1) * grid->block_columns) - column;
            scale_codes((float *)to + (at - range.begin),
                        (const uint8_t *)codes + (at - range.begin), table,
                        scales[block - loaded.begin], count);
            column += count;
            at += count;
        }
    }
    return CS_OK;
}

static cs_status list(cs_ref tensor, const cs_piece_query *query) {
    cs_piece piece = cs_piece_passed_on(tensor, cs_ref_tensor(tensor)->origin);
    if (recipe_of(tensor.store, piece.source.index)->is_wanted && tensor.role == CS_WORKING) {
        piece.compute = decode;
        piece.verb = "dequantized";
    }
    return query->visit(query->user, &piece);
}

static cs_status add_recipe(cs_transform *self, const char *name, const cs_quantization *declared) {
    const cs_store *inner = self->store.inner;
    size_t weight, scale;
    if (!cs_catalog_find(inner->catalog, name, &weight) ||
        !cs_fp8_find_scale(&scale, inner->catalog, weight))
        return cs_fail(CS_DAMAGED, "lacks %s in FP8, or its scale", name);
    recipe *made = recipe_of(&self->store, weight);
    made->is_wanted = true;
    CS_TRY(cs_fp8_grid_of(&made->grid, inner->catalog, declared, weight, scale));
    return cs_stash_add(&made->scale, self->stash, (cs_ref){inner, scale, CS_WORKING}, CS_F32);
}

cs_status cs_fp8_wrap(cs_store **store, const cs_dequantization *wanted, cs_stash *stash) {
    const cs_catalog *source = (*store)->catalog;
    cs_transform *self;
    recipe *recipes; /* by origin */
    CS_TRY(cs_transform_begin(&self, store, list, stash));
    CS_TRY(CS_NEW(recipes, source->count));
    self->recipes = recipes;
    for (size_t i = 0; i < wanted->fp8.count; i++)
        CS_TRY(cs_blame(add_recipe(self, wanted->fp8.items[i], &wanted->declared), "%s",
                        self->store.path));
    for (size_t i = 0, weight; i < source->count; i++) {
        const cs_tensor *stored = &source->tensors[i];
        if (cs_fp8_find_weight(&weight, source, stored->name)
                ? recipes[weight].is_wanted
                : wanted->is_whole && cs_fp8_is_accessory(stored))
            continue;
        CS_TRY(cs_transform_add(self, stored->name, i));
        cs_tensor *added = &self->catalog.tensors[self->catalog.count - 1];
        if (recipes[i].is_wanted)
            added->dtype[CS_WORKING] = added->rounds_to = CS_F32;
    }
    return cs_transform_keep_ties(self);
}
