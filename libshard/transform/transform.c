#include "transform/transform.h"

#include "base/memory.h"
#include "stream/reader.h"

static void free_transform(cs_store *store) {
    cs_transform *self = (cs_transform *)store;
    cs_catalog_free(&self->catalog);
    free(self->recipes);
    free(self);
}

cs_status cs_transform_begin(cs_transform **transform, cs_store **store, cs_list_fn *list,
                             cs_stash *stash) {
    CS_TRY(CS_NEW(*transform, 1));
    cs_transform *self = *transform;
    *self = (cs_transform){cs_store_around(*store, &self->ops, &self->catalog),
                           {list, .free = free_transform},
                           .stash = stash};
    *store = &self->store;
    return CS_OK;
}

cs_status cs_transform_add(cs_transform *transform, const char *name, size_t origin) {
    cs_tensor tensor = transform->store.inner->catalog->tensors[origin];
    tensor.origin = origin;
    return cs_catalog_add(&transform->catalog, name, &tensor);
}

cs_ref cs_transform_source(cs_ref tensor) {
    const cs_store *store = tensor.store;
    size_t origin = cs_ref_tensor(tensor)->origin, own = store->inner->catalog->count;
    return origin < own ? (cs_ref){store->inner, origin, tensor.role}
                        : (cs_ref){store->others[0], origin - own, tensor.role};
}

cs_status cs_transform_keep_ties(cs_transform *transform) {
    const cs_pairs *ties = &transform->store.inner->catalog->ties;
    for (size_t t = 0; t < ties->keys.count; t++)
        CS_TRY(cs_pairs_add(&transform->catalog.ties, ties->keys.items[t], ties->values.items[t]));
    return CS_OK;
}

cs_status cs_dequantization_add(cs_dequantization *wanted, const cs_tensor *weight) {
    return cs_names_add(cs_is_fp8(weight) ? &wanted->fp8 : &wanted->mxfp4, weight->name);
}

void cs_dequantization_free(cs_dequantization *wanted) {
    cs_names_free(&wanted->fp8);
    cs_names_free(&wanted->mxfp4);
}

cs_status cs_dequantize(cs_store **store, const cs_dequantization *wanted, cs_stash *stash) {
    if (wanted->fp8.count > 0)
        CS_TRY(cs_fp8_wrap(store, wanted, stash));
    return wanted->mxfp4.count > 0 ? cs_mxfp4_wrap(store, &wanted->mxfp4) : CS_OK;
}

cs_status cs_stash_add(size_t *item, cs_stash *stash, cs_ref tensor, cs_dtype dtype) {
    CS_TRY(CS_GROW(stash->items, stash->count));
    *item = stash->count++;
    stash->items[*item] = (cs_stashed){tensor, dtype, stash->size};
    stash->size += cs_dtype_bytes(dtype, cs_shape_count(&cs_ref_tensor(tensor)->shape));
    return CS_OK;
}

typedef struct {
    cs_stash *stash;
    cs_reader reader;
} filling;

static cs_status stash_tile(void *state, cs_tile *tile) {
    filling *self = state;
    const cs_stashed *item = &self->stash->items[tile->item];
    int64_t count = cs_range_length(tile->range);
    cs_slab slab;
    CS_TRY(cs_reader_fill(&slab, &self->reader, item->tensor.index, item->tensor.role, tile->range,
                          tile->buffers[0], cs_tile_scratch(tile, 1)));
    if (slab.dtype != item->dtype) {
        cs_widen(tile->buffers[1], slab.data, slab.dtype, count);
        slab.data = tile->buffers[1];
    }
    return cs_file_write(&self->stash->file,
                         item->offset + cs_dtype_bytes(item->dtype, tile->range.begin), slab.data,
                         cs_dtype_bytes(item->dtype, count));
}

/* Neighbouring items that are in one store are read in one pass. */
cs_status cs_stash_fill(cs_stash *stash, const char *folder, const cs_context *context) {
    if (stash->size > 0)
        CS_TRY(cs_file_create_temporary(&stash->file, folder, stash->size));
    for (size_t i = 0; i < stash->count;) {
        const cs_store *store = stash->items[i].tensor.store;
        CS_SCOPED(cs_tiling) tiling = {.budget = cs_budget_make(context, 0)};
        for (; i < stash->count && stash->items[i].tensor.store == store; i++) {
            const cs_stashed *item = &stash->items[i];
            cs_dtype stored = cs_ref_dtype(item->tensor);
            CS_TRY(cs_tiling_add(&tiling, i, cs_ref_range(item->tensor), stored,
                                 cs_room_for(stored, item->dtype)));
        }
        filling self = {.stash = stash};
        cs_job job = {"preparing", &tiling, .state = &self, .work = stash_tile};
        CS_TRY(cs_read_pass(&self.reader, store, NULL, &job, context));
    }
    return CS_OK;
}

cs_status cs_stash_read(void *to, cs_stash *stash, size_t item, cs_range range) {
    cs_dtype dtype = stash->items[item].dtype;
    return cs_file_read(&stash->file,
                        stash->items[item].offset + cs_dtype_bytes(dtype, range.begin), to,
                        cs_dtype_bytes(dtype, cs_range_length(range)));
}

void cs_stash_free(cs_stash *stash) {
    free(stash->items);
    cs_file_close(&stash->file);
}
