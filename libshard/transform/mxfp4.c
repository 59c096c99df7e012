/* Dequantizing MXFP4, whose files have each expert's matrix transposed. The bytes are transposed
 * while they are still packed, which is a quarter of the work. A row of the weight is then the low
 * or the high nibbles of one row of bytes, and its scales lie side by side in the same way. */
#include "transform/transform.h"

#include "base/memory.h"
#include "cpu/mxfp4.h"
#include "stream/reader.h"

#include <string.h>

/* How one weight is dequantized. */
typedef struct {
    size_t scales; /* in the inner store */
    bool is_wanted;
} recipe;

static const recipe *recipe_of(cs_ref tensor) {
    const recipe *recipes = ((const cs_transform *)tensor.store)->recipes;
    return &recipes[cs_ref_tensor(tensor)->origin];
}

/* Some of the blocks or the scales, transposed. Each of its rows serves `rows` of the weight's. */
typedef struct {
    cs_ref source;
    int64_t rows;
    uint8_t *data;
    int64_t first;
} operand;

/* Where the byte for the weight's element `at` is in the whole operand. */
static int64_t place_of(const operand *self, int64_t at, int64_t width) {
    return at / width / self->rows * width + at % width;
}

static const uint8_t *bytes_for(const operand *self, int64_t at, int64_t width) {
    return self->data + (place_of(self, at, width) - self->first);
}

/* Reads what `part` of the weight needs: part of one row, or else whole rows. Its neighbours need
 * some of the same bytes, so the piece is not exclusive. */
static cs_status load(operand *self, cs_ref weight, cs_range part, cs_reader *reader,
                      cs_scratch scratch) {
    const int64_t *dims = cs_ref_tensor(weight)->shape.dims;
    int64_t height = dims[1] / self->rows, width = dims[2];
    cs_range range = {place_of(self, part.begin, width), place_of(self, part.end - 1, width) + 1};
    if (part.begin / width != (part.end - 1) / width)
        range = (cs_range){range.begin / width * width, CS_CEIL_DIV(range.end, width) * width};
    self->first = range.begin;
    cs_shape shape = {3, {dims[0], height, width}};
    cs_piece piece = {&shape, cs_box_whole(&shape), .source = self->source,
                      .strides = (const int64_t[]){height * width, 1, height}};
    return cs_reader_fill_piece(&(cs_slab){&shape, range, CS_U8, self->data}, reader, weight,
                                &piece, scratch);
}

/* Each operand gets a third of the scratch, and reading the rest. A tile's operands fit at once. */
static cs_status decode(void *to, cs_ref weight, cs_range range, cs_reader *reader,
                        cs_scratch scratch) {
    cs_ref blocks = {weight.store->inner, cs_ref_tensor(weight)->origin, CS_WORKING};
    size_t third = scratch.size / 3 / 64 * 64;
    uint8_t *memory = (uint8_t *)scratch.memory;
    operand pairs = {blocks, 2, .data = memory};
    operand scales = {{blocks.store, recipe_of(weight)->scales, CS_WORKING},
                      2 * cs_ref_tensor(blocks)->shape.dims[3],
                      .data = memory + third};
    cs_scratch rest = {scratch.memory + 2 * third, scratch.size - 2 * third};
    int64_t width = cs_ref_tensor(weight)->shape.dims[2], room = (int64_t)third;
    for (int64_t at = range.begin; at < range.end;) {
        int64_t end = room >= width ? (at / width / 2 + room / width) * 2 * width
                                    : CS_MIN(at + room, (at / width + 1) * width);
        cs_range part = {at, CS_MIN(end, range.end)};
        CS_TRY(load(&pairs, weight, part, reader, rest));
        CS_TRY(load(&scales, weight, part, reader, rest));
        for (int64_t count; at < part.end; at += count) {
            count = CS_MIN(width - at % width, part.end - at);
            cs_mxfp4_decode((uint16_t *)to + (at - range.begin), bytes_for(&pairs, at, width),
                            at / width % 2, bytes_for(&scales, at, width), count);
        }
    }
    return CS_OK;
}

static cs_status list(cs_ref tensor, const cs_piece_query *query) {
    cs_piece piece = cs_piece_passed_on(tensor, cs_ref_tensor(tensor)->origin);
    if (recipe_of(tensor)->is_wanted) {
        piece = cs_piece_whole(tensor);
        piece.derive = decode;
        piece.verb = "dequantized";
    }
    return query->visit(query->user, &piece);
}

static cs_status add_weight(cs_transform *self, const char *name) {
    const cs_catalog *source = self->store.inner->catalog;
    size_t blocks, scales, other;
    if (!cs_catalog_find(source, name, &blocks) || !cs_mxfp4_find_scales(&scales, source, blocks))
        return cs_fail(CS_DAMAGED, "lacks %s in MXFP4, or its scales", name);
    cs_path plain;
    CS_TRY(cs_path_printf(&plain, "%.*s", (int)(strlen(name) - strlen(CS_MXFP4_BLOCKS)), name));
    if (cs_catalog_find(source, plain.text, &other))
        return cs_fail(CS_DAMAGED, "has both %s and %s; choose between them with {select}", name,
                       plain.text);
    ((recipe *)self->recipes)[blocks] = (recipe){scales, true};
    cs_tensor weight = {.dtype = {CS_BF16},
                        .file = source->tensors[blocks].file,
                        .origin = blocks,
                        .rounds_to = CS_BF16};
    CS_TRY(cs_mxfp4_shape(&weight.shape, &source->tensors[blocks], &source->tensors[scales]));
    return cs_catalog_add(&self->catalog, plain.text, &weight);
}

cs_status cs_mxfp4_wrap(cs_store **store, const cs_names *blocks) {
    const cs_catalog *source = (*store)->catalog;
    cs_transform *self;
    recipe *recipes; /* by origin */
    CS_TRY(cs_transform_begin(&self, store, list, NULL));
    CS_TRY(CS_NEW(recipes, source->count));
    self->recipes = recipes;
    for (size_t i = 0; i < blocks->count; i++)
        CS_TRY(cs_blame(add_weight(self, blocks->items[i]), "%s", self->store.path));
    for (size_t i = 0, owner; i < source->count; i++) {
        const char *name = source->tensors[i].name;
        if (!recipes[cs_mxfp4_find_blocks(&owner, source, name) ? owner : i].is_wanted)
            CS_TRY(cs_transform_add(self, name, i));
    }
    cs_catalog_sort(&self->catalog, NULL);
    return cs_transform_keep_ties(self);
}
