/* The values of an HDF5 file. Plain datasets are pieces; the rest come through the library. */
#include "hdf5/format.h"

#include "base/memory.h"

/* The library keeps some kilobytes for each chunk that one read touches. */
#define MAX_CHUNKS_A_READ 512

static int64_t chunks_touched(const cs_hdf5_dataset *dataset, const cs_box *box) {
    int64_t count = 1;
    for (int d = 0; d < dataset->shape.ndim && dataset->chunk[d] > 0; d++)
        count *= CS_CEIL_DIV(box->offset[d] % dataset->chunk[d] + box->size[d], dataset->chunk[d]);
    return count;
}

/* Halves the box, keeping its row-major order, until the library can take it. */
static cs_status read_stored(char *to, const cs_hdf5_store *self, const cs_hdf5_entry *entry,
                             const cs_box *box) {
    const cs_hdf5_dataset *dataset = &entry->stored;
    if (chunks_touched(dataset, box) <= MAX_CHUNKS_A_READ)
        return self->library->read(to, self->file, entry->path, dataset->dtype, box);
    int d = 0;
    while (box->size[d] == 1)
        d++;
    cs_box first = *box, second = *box;
    first.size[d] /= 2;
    second.offset[d] += first.size[d];
    second.size[d] -= first.size[d];
    CS_TRY(read_stored(to, self, entry, &first));
    to += cs_dtype_bytes(dataset->dtype, cs_box_count(&first, dataset->shape.ndim));
    return read_stored(to, self, entry, &second);
}

static cs_status check_chunk(const cs_hdf5_store *self, const cs_hdf5_entry *entry) {
    const cs_hdf5_dataset *dataset = &entry->stored;
    uint64_t size = cs_dtype_bytes(dataset->dtype, 1);
    for (int d = 0; d < dataset->shape.ndim; d++)
        size *= (uint64_t)dataset->chunk[d];
    if (!dataset->is_filtered || size <= CS_MAX(self->chunk_limit, CS_HDF5_BYTES_CHUNK))
        return CS_OK;
    return cs_fail(CS_UNSUPPORTED,
                   "/%s has chunks of %s, each decoded whole; raise {max_memory} to eight times "
                   "that, or make them smaller with h5repack",
                   entry->path, cs_size_label(size).text);
}

cs_status cs_hdf5_read(void *to, const cs_hdf5_store *store, const cs_hdf5_entry *entry,
                       cs_range range) {
    CS_TRY(check_chunk(store, entry));
    for (char *next = to; range.begin < range.end;) {
        cs_box box = cs_leading_box(&entry->stored.shape, range);
        CS_TRY(read_stored(next, store, entry, &box));
        int64_t count = cs_box_count(&box, entry->stored.shape.ndim);
        next += cs_dtype_bytes(entry->stored.dtype, count);
        range.begin += count;
    }
    return CS_OK;
}

static const cs_hdf5_entry *entry_of(cs_ref tensor) {
    const cs_hdf5_store *self = (const cs_hdf5_store *)tensor.store;
    return &self->entries[self->sources[cs_ref_tensor(tensor)->origin][tensor.role]];
}

static cs_status decode(void *to, cs_ref tensor, cs_range range, const void *input,
                        cs_scratch scratch) {
    (void)input, (void)scratch;
    cs_dtype dtype = cs_ref_dtype(tensor);
    if (cs_dtype_bits(dtype) < 8) /* stored as bytes */
        range = (cs_range){(int64_t)cs_dtype_bytes(dtype, range.begin),
                           (int64_t)cs_dtype_bytes(dtype, range.end)};
    cs_data_file *file = tensor.store->files;
    file->was_read = true;
    cs_status status =
        cs_hdf5_read(to, (const cs_hdf5_store *)tensor.store, entry_of(tensor), range);
    return cs_blame(status, "%s", file->file.path);
}

static cs_status list(cs_ref tensor, const cs_piece_query *query) {
    const cs_hdf5_dataset *dataset = &entry_of(tensor)->stored;
    cs_piece piece = cs_piece_whole(tensor);
    piece.file = dataset->is_plain ? tensor.store->files : NULL;
    piece.offset = dataset->offset;
    piece.compute = dataset->is_plain ? NULL : decode;
    return query->visit(query->user, &piece);
}

static void free_store(cs_store *store) {
    cs_hdf5_store *self = (cs_hdf5_store *)store;
    if (self->file)
        self->library->close(self->file);
    for (size_t i = 0; i < self->count; i++)
        free(self->entries[i].path);
    free(self->entries);
    free(self->sources);
    free(self);
}

const cs_store_ops cs_hdf5_reader = {.list = list, .free = free_store};
