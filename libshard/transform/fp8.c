#include "transform/fp8.h"

#include "base/memory.h"
#include "cpu/cast.h"

#include <math.h>

#define CODES 256
#define SCALES_AHEAD 4096

static float value_of(int code, cs_dtype dtype) {
    if (dtype == CS_F8_E8M0 || dtype == CS_U8)
        return code == 0xff ? NAN : ldexpf(1, code - 127);
    bool has_one_zero = dtype == CS_F8_E4M3FNUZ || dtype == CS_F8_E5M2FNUZ;
    int fraction_bits = dtype == CS_F8_E4M3 || dtype == CS_F8_E4M3FNUZ ? 3 : 2;
    int bias = (1 << (6 - fraction_bits)) - 1 + has_one_zero;
    int magnitude = code & 0x7f, one = 1 << fraction_bits;
    int exponent = magnitude / one, fraction = magnitude % one;
    float value = ldexpf((float)(exponent > 0 ? one + fraction : fraction),
                         CS_MAX(exponent, 1) - bias - fraction_bits);
    if (has_one_zero ? code == 0x80 : magnitude == 0x7f)
        value = NAN;
    else if (dtype == CS_F8_E5M2 && exponent == 31)
        value = fraction == 0 ? INFINITY : NAN;
    return code & 0x80 ? -value : value;
}

static void list_values(float table[CODES], cs_dtype dtype) {
    for (int code = 0; code < CODES; code++)
        table[code] = value_of(code, dtype);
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

typedef struct {
    cs_store store;
    cs_catalog catalog; /* a tensor's origin is its index in the inner store */
    recipe *recipes;    /* by origin */
    cs_stash *stash;
} fp8_store;

static cs_status decode(void *to, cs_ref tensor, cs_range range, const void *codes,
                        cs_scratch scratch) {
    (void)scratch;
    const fp8_store *self = (const fp8_store *)tensor.store;
    size_t origin = cs_ref_tensor(tensor)->origin, scale = self->recipes[origin].scale;
    const cs_fp8_grid *grid = &self->recipes[origin].grid;
    float table[CODES], scales[SCALES_AHEAD];
    list_values(table, cs_ref_dtype((cs_ref){self->store.inner, origin, CS_WORKING}));
    int64_t down = CS_CEIL_DIV(grid->rows, grid->block_rows);
    int64_t across = CS_CEIL_DIV(grid->columns, grid->block_columns);
    int64_t total = cs_shape_count(&cs_ref_tensor(self->stash->items[scale].tensor)->shape);
    cs_range loaded = {0, 0};

    /* Each round is the rest of one row, which has one scale for each of its blocks. */
    for (int64_t at = range.begin; at < range.end;) {
        int64_t row = at / grid->columns, column = at % grid->columns;
        int64_t end = CS_MIN(grid->columns, column + range.end - at);
        int64_t first = (row / grid->rows * down + row % grid->rows / grid->block_rows) * across;
        for (int64_t block = first + column / grid->block_columns; column < end; block++) {
            if (block < loaded.begin || block >= loaded.end) {
                loaded = (cs_range){block, CS_MIN(total, block + SCALES_AHEAD)};
                CS_TRY(cs_stash_read(scales, self->stash, scale, loaded));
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
    const fp8_store *self = (const fp8_store *)tensor.store;
    cs_piece piece = cs_piece_passed_on(tensor, cs_ref_tensor(tensor)->origin);
    if (self->recipes[piece.source.index].is_wanted && tensor.role == CS_WORKING)
        piece.compute = decode;
    return query->visit(query->user, &piece);
}

static void free_store(cs_store *store) {
    fp8_store *self = (fp8_store *)store;
    cs_catalog_free(&self->catalog);
    free(self->recipes);
    free(self);
}

static cs_status add_recipe(fp8_store *self, const char *name, const cs_quantization *declared) {
    const cs_store *inner = self->store.inner;
    size_t weight, scale;
    if (!cs_catalog_find(inner->catalog, name, &weight) ||
        !cs_fp8_find_scale(&scale, inner->catalog, weight))
        return cs_fail(CS_DAMAGED, "lacks %s in FP8, or its scale", name);
    recipe *made = &self->recipes[weight];
    made->is_wanted = true;
    CS_TRY(cs_fp8_grid_of(&made->grid, inner->catalog, declared, weight, scale));
    return cs_stash_add(&made->scale, self->stash, (cs_ref){inner, scale, CS_WORKING}, CS_F32);
}

cs_status cs_fp8_wrap(cs_store **store, const cs_dequantization *wanted, cs_stash *stash) {
    static const cs_store_ops ops = {.list = list, .free = free_store};
    const cs_catalog *source = (*store)->catalog;
    fp8_store *self;
    CS_TRY(CS_NEW(self, 1));
    *self = (fp8_store){cs_store_around(*store, &ops, &self->catalog), .stash = stash};
    *store = &self->store;
    CS_TRY(CS_NEW(self->recipes, source->count));
    for (size_t i = 0; i < wanted->weights.count; i++) {
        cs_status status = add_recipe(self, wanted->weights.items[i], &wanted->declared);
        CS_TRY(cs_blame(status, "%s", self->store.path));
    }
    for (size_t i = 0, weight; i < source->count; i++) {
        cs_tensor tensor = source->tensors[i];
        if (cs_fp8_find_weight(&weight, source, tensor.name)
                ? self->recipes[weight].is_wanted
                : wanted->is_whole && cs_fp8_is_accessory(&tensor))
            continue;
        tensor.origin = i;
        if (self->recipes[i].is_wanted)
            tensor.dtype[CS_WORKING] = tensor.rounds_to = CS_F32;
        CS_TRY(cs_catalog_add(&self->catalog, tensor.name, &tensor));
    }
    for (size_t t = 0; t < source->ties.keys.count; t++)
        CS_TRY(cs_pairs_add(&self->catalog.ties, source->ties.keys.items[t],
                            source->ties.values.items[t]));
    return CS_OK;
}
