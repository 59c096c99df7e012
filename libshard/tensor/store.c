#include "tensor/store.h"

#include "base/context.h"
#include "base/memory.h"
#include "base/pool.h"
#include "storage/path.h"

#include <assert.h>
#include <string.h>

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

/* Where a tensor's values are, down to the files, as numbers that are equal only if that is. */
typedef struct {
    int64_t *numbers;
    size_t count;
    bool is_unknown; /* as some are computed, or in files that are not here */
} address;

static cs_status append(address *self, const int64_t *numbers, size_t count) {
    for (size_t i = 0; i < count; i++) {
        CS_TRY(CS_GROW(self->numbers, self->count));
        self->numbers[self->count++] = numbers[i];
    }
    return CS_OK;
}

static cs_status append_tensor(address *self, cs_ref tensor);

static cs_status append_piece(void *user, const cs_piece *piece) {
    address *self = user;
    self->is_unknown |= piece->compute || piece->derive || !(piece->file || piece->source.store);
    if (self->is_unknown)
        return CS_OK;
    size_t ndim = (size_t)piece->shape->ndim;
    int64_t start = piece->file ? (int64_t)piece->offset : piece->first;
    int64_t head[] = {piece->shape->ndim, piece->strides != NULL, (intptr_t)piece->file, start};
    CS_TRY(append(self, head, CS_LENGTH(head)));
    CS_TRY(append(self, piece->shape->dims, ndim));
    CS_TRY(append(self, piece->box.offset, ndim));
    CS_TRY(append(self, piece->box.size, ndim));
    CS_TRY(append(self, piece->strides, piece->strides ? ndim : 0));
    return piece->file ? CS_OK : append_tensor(self, piece->source);
}

static cs_status append_tensor(address *self, cs_ref tensor) {
    CS_TRY(cs_list_pieces(tensor,
                          &(cs_piece_query){cs_ref_range(tensor), append_piece, .user = self}));
    int64_t end[] = {-1, cs_ref_dtype(tensor)};
    return append(self, end, CS_LENGTH(end));
}

cs_status cs_refs_share_bytes(bool *are_shared, cs_ref a, cs_ref b) {
    address first = {0}, second = {0};
    cs_status status = append_tensor(&first, a);
    if (status == CS_OK)
        status = append_tensor(&second, b);
    *are_shared = status == CS_OK && !first.is_unknown && !second.is_unknown &&
                  first.count == second.count &&
                  memcmp(first.numbers, second.numbers, first.count * sizeof *first.numbers) == 0;
    free(first.numbers);
    free(second.numbers);
    return status;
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
