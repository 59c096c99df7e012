#include "tensor/store.h"

#include "base/context.h"
#include "base/memory.h"
#include "base/pool.h"
#include "storage/path.h"

#include <assert.h>

cs_piece cs_piece_whole(cs_ref tensor) {
    const cs_shape *shape = &cs_ref_tensor(tensor)->shape;
    return (cs_piece){shape, cs_box_whole(shape), .local = cs_box_whole(shape)};
}

cs_piece cs_piece_passed_on(cs_ref tensor, size_t index) {
    cs_piece piece = cs_piece_whole(tensor);
    piece.source = (cs_ref){tensor.store->inner, index, tensor.role};
    piece.is_exclusive = true;
    return piece;
}

cs_store cs_store_around(cs_store *inner, const cs_store_ops *ops, const cs_catalog *catalog) {
    return (cs_store){ops,   catalog,      inner->path,
                      inner, inner->files, .file_count = inner->file_count};
}

void cs_store_move_catalog(cs_store *inner, cs_catalog *kept, cs_catalog *catalog) {
    assert(inner->catalog == catalog && catalog->ties.keys.count == 0);
    *kept = (cs_catalog){catalog->tensors,
                         catalog->count,
                         .mesh = catalog->mesh,
                         .layout = catalog->layout,
                         .is_compressed = catalog->is_compressed,
                         .has_fingerprints = catalog->has_fingerprints};
    inner->catalog = kept;
    catalog->tensors = NULL;
    catalog->count = 0;
    catalog->mesh = (cs_mesh){.dp = 1, .tp = 1};
    catalog->layout = CS_UNSHARDED;
    catalog->has_fingerprints = false;
}

const cs_store *cs_store_base(const cs_store *store) {
    return store->inner ? cs_store_base(store->inner) : store;
}

cs_status cs_store_restrict(const cs_store *store, mode_t allowed) {
    for (size_t i = 0; i < store->file_count; i++)
        if (store->files[i].file.path)
            CS_TRY(cs_path_restrict(store->files[i].file.path, allowed));
    return CS_OK;
}

static cs_status sync_file(void *files, size_t index) {
    return cs_data_file_sync(((cs_data_file **)files)[index]);
}

cs_status cs_store_sync_files(cs_store *store, cs_range files, const cs_context *context) {
    uint64_t done = 0, total = 0;
    for (int64_t i = files.begin; i < files.end; i++)
        total += store->files[i].file.size;
    for (int64_t i = files.begin; i < files.end;) {
        cs_data_file *batch[CS_REMOTE_REQUESTS];
        size_t count = 0;
        for (size_t most = 1; count < most && i < files.end; i++) {
            const cs_file *file = &store->files[i].file;
            if (!file->path)
                continue;
            most = cs_path_is_local(file->path) ? 1 : CS_LENGTH(batch);
            done += file->size; /* as in `total`: syncing settles a compressed file's size */
            batch[count++] = &store->files[i];
        }
        CS_TRY(cs_for_each(count, (int)count, sync_file, (void *)batch));
        if (count > 0)
            CS_TRY(cs_progress(context, "syncing", done, total));
    }
    return CS_OK;
}

cs_status cs_store_sync(cs_store *store, const cs_context *context) {
    return cs_store_sync_files(store, (cs_range){0, (int64_t)store->file_count}, context);
}

void cs_store_remember(const cs_store *store, cs_memo *memo) {
    for (size_t i = 0; i < store->file_count; i++)
        if (store->files[i].file.path)
            cs_data_file_remember(&store->files[i], memo);
}

void cs_store_abandon(cs_store *store) {
    for (size_t i = 0; i < store->file_count; i++)
        if (store->files[i].container)
            cs_container_abandon(store->files[i].container);
}

void cs_store_free(cs_store *store, const cs_store *kept) {
    if (!store || store == kept)
        return;
    cs_store *inner = store->inner;
    if (!inner) {
        for (size_t i = 0; i < store->file_count; i++)
            if (store->files[i].file.path) /* on a large mesh, most are pages never touched */
                cs_data_file_close(&store->files[i]);
        free(store->files);
    }
    store->ops->free(store);
    cs_store_free(inner, kept);
}
