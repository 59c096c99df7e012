#include "stream/transpose.h"

#include "base/memory.h"
#include "stream/engine.h"
#include "stream/reader.h"

#include <string.h>

/* Reads of fewer bytes cost more than another pass. */
#define SHORT_READ 1024

typedef struct {
    size_t item;
    cs_shape shape;
    int64_t strides[CS_MAX_DIMS];
    cs_piece piece;  /* in the inner store; it has the two above in place of its pointers */
    uint64_t offset; /* in the file */
} block;

typedef struct {
    cs_store store;
    block *blocks; /* those of one item are side by side */
    size_t count;
    cs_range *ranges; /* of the blocks, by item */
    cs_data_file file;
    uint64_t size;
    cs_reader reader;
} transposing_store;

/* One tensor, as its pieces are listed. */
typedef struct {
    transposing_store *store;
    size_t item;
    int64_t width, tile_length;
    bool is_transposed, has_short_reads;
} survey;

static cs_ref ref_of(const cs_store *store, size_t item) {
    return (cs_ref){store, cs_item_index(item), cs_item_role(item)};
}

/* A read covers as many indices of a dimension that is contiguous in the source as a tile has. */
static cs_status examine(void *user, const cs_piece *piece) {
    survey *self = user;
    int64_t in_tensor[CS_MAX_DIMS];
    cs_shape_strides(in_tensor, piece->shape);
    for (int d = 0; piece->strides && d < piece->shape->ndim; d++) {
        if (piece->strides[d] != 1 || piece->box.size[d] == 1 || in_tensor[d] == 1)
            continue;
        int64_t indices = CS_MAX(self->tile_length / in_tensor[d], 1);
        self->is_transposed = true;
        self->has_short_reads |=
            2 * indices < piece->box.size[d] && indices * self->width < SHORT_READ;
    }
    return CS_OK;
}

/* Goes through the piece in the source's order, in boxes of at most half a tile. */
static cs_status cut_into_blocks(void *user, const cs_piece *piece) {
    const survey *self = user;
    transposing_store *store = self->store;
    block whole = {self->item, *piece->shape, .piece = *piece};
    cs_shape own = cs_box_shape(&piece->box, piece->shape->ndim), sorted = own;
    cs_shape_strides(whole.strides, &own);
    if (piece->strides)
        memcpy(whole.strides, piece->strides, (size_t)own.ndim * sizeof(int64_t));
    int place[CS_MAX_DIMS] = {0}; /* of each dimension, from the longest stride */
    for (int d = 0; d < own.ndim; d++) {
        for (int other = 0; other < own.ndim; other++)
            place[d] += whole.strides[other] + (other < d) > whole.strides[d];
        sorted.dims[place[d]] = own.dims[d];
    }
    for (int64_t at = 0, end = cs_shape_count(&own); at < end;) {
        cs_box box =
            cs_leading_box(&sorted, (cs_range){at, CS_MIN(end, at + self->tile_length / 2)});
        CS_TRY(CS_GROW(store->blocks, store->count));
        block *next = &store->blocks[store->count++];
        *next = whole;
        next->offset = store->size;
        for (int d = 0; d < own.ndim; d++) {
            next->piece.box.offset[d] += box.offset[place[d]];
            next->piece.box.size[d] = box.size[place[d]];
            next->piece.first += box.offset[place[d]] * whole.strides[d];
        }
        at += cs_box_count(&box, own.ndim);
        store->size += (uint64_t)(cs_box_count(&box, own.ndim) * self->width);
    }
    return CS_OK;
}

static cs_status transpose_block(void *state, cs_tile *tile) {
    transposing_store *self = state;
    const block *next = &self->blocks[tile->item];
    cs_ref tensor = ref_of(self->store.inner, next->item);
    cs_shape shape = cs_box_shape(&next->piece.box, next->shape.ndim);
    cs_slab slab = {&shape, tile->range, cs_ref_dtype(tensor), tile->buffers[0]};
    cs_piece piece = next->piece;
    piece.shape = &shape;
    piece.box = cs_box_whole(&shape);
    piece.strides = next->strides;
    CS_TRY(cs_reader_fill_piece(&slab, &self->reader, tensor, &piece, cs_tile_scratch(tile, 1)));
    return cs_file_write(&self->file.file,
                         next->offset + cs_dtype_bytes(slab.dtype, tile->range.begin), slab.data,
                         cs_slab_size(&slab));
}

static cs_status list(cs_ref tensor, const cs_piece_query *query) {
    transposing_store *self = (transposing_store *)tensor.store;
    cs_range range = self->ranges[cs_item_of(tensor.index, tensor.role)];
    for (int64_t i = range.begin; i < range.end; i++) {
        const block *next = &self->blocks[i];
        CS_TRY(query->visit(query->user, &(cs_piece){&next->shape, next->piece.box, &self->file,
                                                     .offset = next->offset}));
    }
    cs_piece piece = cs_piece_passed_on(tensor, tensor.index);
    return range.begin < range.end ? CS_OK : query->visit(query->user, &piece);
}

static void free_store(cs_store *store) {
    transposing_store *self = (transposing_store *)store;
    cs_data_file_close(&self->file);
    free(self->blocks);
    free(self->ranges);
    free(self);
}

cs_status cs_transpose_plan(cs_store **store, size_t index, cs_role role, size_t tile_size) {
    static const cs_store_ops ops = {.list = list, .free = free_store};
    transposing_store *self = (*store)->ops == &ops ? (transposing_store *)*store : NULL;
    cs_ref tensor = {self ? self->store.inner : *store, index, role};
    int64_t width = (int64_t)cs_room_for(cs_ref_dtype(tensor), CS_U8);
    survey seen = {self, cs_item_of(index, role), width, .tile_length = (int64_t)tile_size / width};
    cs_piece_query query = {cs_ref_range(tensor), examine, .user = &seen};
    CS_TRY(cs_list_pieces(tensor, &query));
    if (seen.is_transposed && !self) {
        CS_TRY(CS_NEW(seen.store, 1));
        seen.store->store = cs_store_around(*store, &ops, (*store)->catalog);
        *store = &seen.store->store;
        CS_TRY(CS_NEW(seen.store->ranges, (*store)->catalog->count * CS_ROLE_COUNT));
    }
    if (!seen.has_short_reads)
        return CS_OK;
    cs_range *range = &seen.store->ranges[seen.item];
    range->begin = (int64_t)seen.store->count;
    query.visit = cut_into_blocks;
    CS_TRY(cs_list_pieces(tensor, &query));
    range->end = (int64_t)seen.store->count;
    return CS_OK;
}

uint64_t cs_transpose_size(const cs_store *store) {
    return ((const transposing_store *)store)->size;
}

cs_status cs_transpose_ahead(cs_store *store, cs_budget budget, const char *folder,
                             const cs_context *context) {
    transposing_store *self = (transposing_store *)store;
    if (self->count == 0)
        return CS_OK;
    CS_SCOPED(cs_tiling) tiling = {.budget = budget};
    for (size_t i = 0; i < self->count; i++) {
        const block *next = &self->blocks[i];
        cs_dtype dtype = cs_ref_dtype(ref_of(self->store.inner, next->item));
        cs_range all = {0, cs_box_count(&next->piece.box, next->shape.ndim)};
        CS_TRY(cs_tiling_add(&tiling, i, all, dtype, cs_room_for(dtype, dtype)));
    }
    CS_TRY(cs_file_create_temporary(&self->file.file, folder, self->size));
    return cs_read_pass(&self->reader, self->store.inner, NULL,
                        &(cs_job){"transposing", &tiling, .state = self, .work = transpose_block},
                        context);
}
