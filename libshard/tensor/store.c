#include "tensor/store.h"

#include "base/context.h"
#include "base/memory.h"
#include "layout/zones.h"
#include "storage/path.h"

int cs_store_next_holder(const cs_store *store, size_t index, int holder, bool must_be_here) {
    const cs_tensor *tensor = &store->catalog->tensors[index];
    while (store->holders > 1 && holder < store->holders) {
        holder = cs_split_next_holder(&tensor->split, &tensor->shape, store->catalog->mesh, holder);
        if (!must_be_here || !store->next_here || store->next_here[holder] == holder)
            break;
        holder = store->next_here[holder];
    }
    return holder;
}

cs_range cs_store_span(const cs_store *store, size_t index, cs_role role) {
    const cs_shape *shape = &store->catalog->tensors[index].shape;
    if (!store->next_here)
        return (cs_range){0, cs_shape_count(shape)};
    cs_range span = {cs_shape_count(shape), 0};
    for (int holder = 0;
         (holder = cs_store_next_holder(store, index, holder, true)) < store->holders; holder++) {
        cs_piece pieces[CS_MAX_SECTIONS];
        int count = store->ops->pieces(pieces, store, index, role, holder);
        for (const cs_piece *piece = pieces; piece < pieces + count; piece++) {
            cs_range own = cs_box_span(&piece->box, shape);
            if (piece->file)
                span = (cs_range){CS_MIN(span.begin, own.begin), CS_MAX(span.end, own.end)};
        }
    }
    return (cs_range){CS_MIN(span.begin, span.end), span.end};
}

cs_status cs_store_restrict(const cs_store *store, mode_t allowed) {
    for (size_t i = 0; i < store->file_count; i++)
        if (store->files[i].file.path)
            CS_TRY(cs_path_restrict(store->files[i].file.path, allowed));
    return CS_OK;
}

cs_status cs_store_sync(cs_store *store, const cs_context *context) {
    uint64_t done = 0, total = 0;
    for (size_t i = 0; i < store->file_count; i++)
        total += store->files[i].file.size;
    for (size_t i = 0; i < store->file_count; i++) {
        cs_file *file = &store->files[i].file;
        if (!file->path)
            continue;
        done += file->size; /* as in `total`: syncing settles a compressed file's size */
        CS_TRY(cs_data_file_sync(&store->files[i]));
        CS_TRY(cs_progress(context, "syncing", done, total));
    }
    return CS_OK;
}

void cs_store_remember(cs_store *store, cs_memo *memo) {
    for (size_t i = 0; i < store->file_count; i++)
        if (store->files[i].file.path)
            cs_data_file_remember(&store->files[i], memo);
}

void cs_store_abandon(cs_store *store) {
    for (size_t i = 0; i < store->file_count; i++)
        if (store->files[i].container)
            cs_container_abandon(store->files[i].container);
}

void cs_store_free(cs_store *store) {
    if (!store)
        return;
    for (size_t i = 0; i < store->file_count; i++)
        if (store->files[i].file.path) /* on a large mesh, most are pages never touched */
            cs_data_file_close(&store->files[i]);
    free(store->files);
    free(store->next_here);
    store->ops->free(store);
}
