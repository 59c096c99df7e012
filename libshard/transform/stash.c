#include "transform/stash.h"

#include "base/memory.h"
#include "stream/reader.h"
#include "transform/fp8.h"

cs_status cs_stash_add(size_t *item, cs_stash *stash, cs_ref tensor, cs_dtype dtype) {
    CS_TRY(CS_GROW(stash->items, stash->count));
    *item = stash->count++;
    stash->items[*item] = (cs_stashed){tensor, dtype, stash->size};
    stash->size += cs_dtype_bytes(dtype, cs_shape_count(&cs_ref_tensor(tensor)->shape));
    return CS_OK;
}

typedef struct {
    cs_stash *stash;
    cs_tiling tiling;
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

/* Reads, in one pass, the items from `*next` on that are in the same store. */
static cs_status fill(filling *self, size_t *next, const cs_context *context) {
    const cs_stash *stash = self->stash;
    const cs_store *store = stash->items[*next].tensor.store;
    for (; *next < stash->count && stash->items[*next].tensor.store == store; ++*next) {
        const cs_stashed *item = &stash->items[*next];
        cs_range all = {0, cs_shape_count(&cs_ref_tensor(item->tensor)->shape)};
        cs_dtype stored = cs_ref_dtype(item->tensor);
        CS_TRY(cs_tiling_add(&self->tiling, *next, all, stored, cs_room_for(stored, item->dtype)));
    }
    return cs_read_pass(&self->reader, store, NULL,
                        &(cs_job){"preparing", &self->tiling, .state = self, .work = stash_tile},
                        context);
}

cs_status cs_stash_fill(cs_stash *stash, const char *folder, const cs_context *context) {
    cs_status status =
        stash->size > 0 ? cs_file_create_temporary(&stash->file, folder, stash->size) : CS_OK;
    for (size_t next = 0; status == CS_OK && next < stash->count;) {
        filling self = {stash, .tiling.budget = cs_budget_make(context, 0)};
        status = fill(&self, &next, context);
        cs_tiling_free(&self.tiling);
    }
    return status;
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
    *stash = (cs_stash){0};
}
