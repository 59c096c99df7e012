/* Only the pickles are kept in memory. The records of the zip archives are worked out twice: to
 * learn where the tensors go, and again, with their CRC-32s, when the output is sealed. */
#include "torch/save.h"

#include "torch/dtypes.h"
#include "torch/zip_write.h"

#include <assert.h>
#include <string.h>

#define NO_TENSOR SIZE_MAX

/* A member of an archive that holds one tensor's values. */
typedef struct {
    size_t index; /* of the catalog's tensor, or NO_TENSOR for values that were at hand */
    cs_role role;
    cs_box box;
    cs_range span; /* of the box in its tensor */
    size_t file, archive;
    uint64_t offset, size; /* in the file; or for values at hand, in the saver's `values` */
    size_t next;           /* 1 + the number of the previous storage of the same tensor, or 0 */
} storage;

typedef struct {
    size_t file;
    uint64_t begin;
    size_t pickle_begin, pickle_end;     /* in the pickler's bytes */
    size_t first_storage, storage_count; /* their keys count from 0 */
    _Atomic size_t unwritten;            /* of those that take a tensor's values */
    bool has_records;
} archive;

typedef struct {
    char *name;
    uint64_t size;
    cs_text content; /* unless it has archives */
} saved_file;

struct cs_saver {
    cs_store store;
    cs_pickler pickler; /* has the pickles of all archives, one after another */
    cs_text values;
    saved_file *files;
    archive *archives, current;
    storage *storages;
    size_t file_count, archive_count, storage_count;
    size_t *last_storages; /* by tensor: the start of its list through `next` */
};

static cs_status list(cs_ref tensor, const cs_piece_query *query) {
    const cs_saver *self = (const cs_saver *)tensor.store;
    for (size_t n = self->last_storages[tensor.index]; n > 0; n = self->storages[n - 1].next) {
        const storage *its = &self->storages[n - 1];
        if (its->role != tensor.role || its->span.end <= query->range.begin ||
            its->span.begin >= query->range.end)
            continue;
        cs_piece piece = {&cs_ref_tensor(tensor)->shape, its->box, &self->store.files[its->file],
                          .offset = its->offset};
        CS_TRY(query->visit(query->user, &piece));
    }
    return CS_OK;
}

/* Writes the records of an archive to `file`; or if that is NULL, only gives its storages their
 * places. */
static cs_status lay_out(uint64_t *size, cs_saver *self, const archive *saved, cs_data_file *file) {
    CS_SCOPED(cs_zip_writer) zip = {file ? &file->file : NULL, .begin = saved->begin};
    cs_zip_add(&zip, "archive/data.pkl", self->pickler.bytes.data + saved->pickle_begin,
               saved->pickle_end - saved->pickle_begin);
    cs_zip_add(&zip, "archive/byteorder", CS_SIGNATURE("little"));
    for (size_t key = 0; key < saved->storage_count; key++) {
        storage *its = &self->storages[saved->first_storage + key];
        cs_label name = cs_label_printf("archive/data/%zu", key);
        if (its->index == NO_TENSOR) {
            cs_zip_add(&zip, name.text, self->values.data + its->offset, its->size);
            continue;
        }
        uint32_t crc = file && its->size > 0 ? cs_members_written(&file->members, its->offset) : 0;
        CS_TRY(cs_zip_add_hole(&its->offset, &zip, name.text, its->size, crc));
    }
    cs_zip_add(&zip, "archive/version", CS_SIGNATURE("3\n"));
    CS_TRY(cs_zip_finish(&zip));
    *size = zip.size;
    return CS_OK;
}

static cs_status write_records(cs_saver *self, archive *saved) {
    if (saved->has_records)
        return CS_OK;
    saved->has_records = true;
    return lay_out(&(uint64_t){0}, self, saved, &self->store.files[saved->file]);
}

static cs_status finish_tensor(cs_store *store, size_t index, cs_role role) {
    cs_saver *self = (cs_saver *)store;
    for (size_t n = self->last_storages[index]; n > 0; n = self->storages[n - 1].next) {
        const storage *its = &self->storages[n - 1];
        if (its->role == role && --self->archives[its->archive].unwritten == 0)
            CS_TRY(write_records(self, &self->archives[its->archive]));
    }
    return CS_OK;
}

static cs_status seal(cs_store *store, const char *folder, bool is_owner) {
    (void)folder;
    (void)is_owner;
    cs_saver *self = (cs_saver *)store;
    for (size_t i = 0; i < self->archive_count; i++)
        CS_TRY(write_records(self, &self->archives[i]));
    for (size_t i = 0; i < self->file_count; i++) {
        const cs_text *content = &self->files[i].content;
        if (content->length > 0)
            CS_TRY(cs_file_write(&store->files[i].file, 0, content->data, content->length));
        CS_TRY(cs_file_sync(&store->files[i].file));
    }
    return CS_OK;
}

static void free_saver(cs_store *store) {
    cs_saver *self = (cs_saver *)store;
    for (size_t i = 0; i < self->file_count; i++) {
        free(self->files[i].name);
        cs_text_free(&self->files[i].content);
    }
    cs_text_free(&self->pickler.bytes);
    cs_text_free(&self->values);
    free(self->files);
    free(self->archives);
    free(self->storages);
    free(self->last_storages);
    free(self);
}

cs_status cs_saver_create(cs_saver **saver, cs_store **store, const cs_catalog *catalog) {
    static const cs_store_ops ops = {
        .list = list, .seal = seal, .finish_tensor = finish_tensor, .free = free_saver};
    CS_TRY(cs_store_create(store, sizeof(cs_saver), &ops, catalog, 0));
    *saver = (cs_saver *)*store;
    return CS_NEW((*saver)->last_storages, catalog->count);
}

cs_status cs_saver_add_file(cs_saver *saver, const char *name) {
    if (!cs_is_inner_path(name))
        return cs_fail(CS_UNSUPPORTED, "%s cannot be the name of a file in the output", name);
    CS_TRY(CS_GROW(saver->files, saver->file_count));
    saved_file *file = &saver->files[saver->file_count++];
    *file = (saved_file){0};
    return cs_copy_string(&file->name, name);
}

cs_status cs_saver_add_text(cs_saver *saver, const char *name, cs_text *content) {
    CS_TRY(cs_text_status(content));
    CS_TRY(cs_saver_add_file(saver, name));
    saved_file *file = &saver->files[saver->file_count - 1];
    file->size = content->length;
    file->content = *content;
    *content = (cs_text){0};
    return CS_OK;
}

uint64_t cs_saver_file_size(const cs_saver *saver) {
    return saver->files[saver->file_count - 1].size;
}

cs_pickler *cs_saver_begin_archive(cs_saver *saver) {
    assert(saver->file_count > 0 && !saver->files[saver->file_count - 1].content.data);
    saver->current = (archive){saver->file_count - 1, cs_saver_file_size(saver),
                               saver->pickler.bytes.length, .first_storage = saver->storage_count};
    cs_pickle_begin(&saver->pickler);
    return &saver->pickler;
}

cs_status cs_saver_end_archive(cs_saver *saver) {
    cs_pickle_end(&saver->pickler);
    CS_TRY(cs_text_status(&saver->pickler.bytes));
    saver->current.pickle_end = saver->pickler.bytes.length;
    uint64_t size;
    CS_TRY(lay_out(&size, saver, &saver->current, NULL));
    saver->files[saver->current.file].size += size;
    CS_TRY(CS_GROW(saver->archives, saver->archive_count));
    saver->archives[saver->archive_count++] = saver->current;
    return CS_OK;
}

/* The dtypes that came after typed storages have a storage of bytes, and name themselves. */
static void put_rebuild(cs_pickler *pickler, const char *key, size_t storage_key, cs_dtype dtype,
                        const cs_shape *shape) {
    const char *typed = cs_torch_storage_name(dtype);
    int64_t count = cs_shape_count(shape), strides[CS_MAX_DIMS];
    cs_shape_strides(strides, shape);
    cs_pickle_begin_call(pickler, key,
                         typed ? "torch._utils._rebuild_tensor_v2"
                               : "torch._utils._rebuild_tensor_v3");
    cs_pickle_begin_tuple(pickler, NULL);
    cs_pickle_put_string(pickler, NULL, "storage");
    cs_pickle_put_global(pickler, NULL, typed ? typed : "torch.storage.UntypedStorage");
    cs_pickle_put_string(pickler, NULL, cs_label_printf("%zu", storage_key).text);
    cs_pickle_put_string(pickler, NULL, "cpu");
    cs_pickle_put_int(pickler, NULL, typed ? count : (int64_t)cs_dtype_bytes(dtype, count));
    cs_pickle_end_tuple(pickler);
    cs_pickle_refer(pickler);
    cs_pickle_put_int(pickler, NULL, 0); /* the offset in that storage */
    cs_pickle_put_ints(pickler, NULL, shape->dims, shape->ndim);
    cs_pickle_put_ints(pickler, NULL, strides, shape->ndim);
    cs_pickle_put_bool(pickler, NULL, false);                       /* requires_grad */
    cs_pickle_begin_call(pickler, NULL, "collections.OrderedDict"); /* backward_hooks */
    cs_pickle_end_call(pickler);
    if (!typed)
        cs_pickle_put_dtype(pickler, NULL, dtype);
    cs_pickle_end_call(pickler);
}

static cs_status put_storage(cs_saver *self, const char *key, storage added, cs_dtype dtype,
                             const cs_shape *shape) {
    assert(cs_dtype_bits(dtype) >= 8);
    added.file = self->current.file;
    added.size = cs_dtype_bytes(dtype, cs_shape_count(shape));
    CS_TRY(CS_GROW(self->storages, self->storage_count));
    self->storages[self->storage_count++] = added;
    put_rebuild(&self->pickler, key, self->current.storage_count++, dtype, shape);
    return CS_OK;
}

cs_status cs_saver_put_tensor(cs_saver *saver, const char *key, const cs_saved_tensor *tensor) {
    const cs_tensor *whole = &saver->store.catalog->tensors[tensor->index];
    cs_box box = tensor->box ? *tensor->box : cs_box_whole(&whole->shape);
    cs_shape shape = tensor->shape ? *tensor->shape : cs_box_shape(&box, whole->shape.ndim);
    assert(cs_shape_count(&shape) == cs_box_count(&box, whole->shape.ndim));
    storage added = {tensor->index, tensor->role, box, .next = saver->last_storages[tensor->index]};
    added.archive = saver->archive_count;
    saver->current.unwritten++;
    if (cs_shape_count(&shape) > 0)
        added.span = cs_box_span(&box, &whole->shape);
    CS_TRY(put_storage(saver, key, added, whole->dtype[tensor->role], &shape));
    saver->last_storages[tensor->index] = saver->storage_count;
    return CS_OK;
}

cs_status cs_saver_put_values(cs_saver *saver, const char *key, cs_dtype dtype,
                              const cs_shape *shape, const void *values) {
    storage added = {NO_TENSOR, .offset = saver->values.length};
    cs_text_append(&saver->values, values, cs_dtype_bytes(dtype, cs_shape_count(shape)));
    CS_TRY(cs_text_status(&saver->values));
    return put_storage(saver, key, added, dtype, shape);
}

cs_status cs_saver_open(cs_saver *saver, const char *folder) {
    cs_store *store = &saver->store;
    CS_TRY(CS_NEW(store->files, saver->file_count));
    store->file_count = saver->file_count;
    for (size_t i = 0; i < saver->file_count; i++) {
        cs_path path;
        CS_TRY(cs_path_join(&path, folder, saver->files[i].name));
        CS_TRY(cs_file_take_over(&store->files[i].file, path.text, saver->files[i].size));
    }
    for (size_t i = 0; i < saver->storage_count; i++) {
        const storage *its = &saver->storages[i];
        if (its->index != NO_TENSOR)
            CS_TRY(cs_members_add(&store->files[its->file].members, its->offset, its->size, 0));
    }
    return CS_OK;
}

void cs_pickle_put_size(cs_pickler *pickler, const char *key, const int64_t *dims, int ndim) {
    cs_pickle_begin_call(pickler, key, "torch.Size");
    cs_pickle_put_ints(pickler, NULL, dims, ndim);
    cs_pickle_end_call(pickler);
}

void cs_pickle_put_dtype(cs_pickler *pickler, const char *key, cs_dtype dtype) {
    cs_pickle_put_global(pickler, key, cs_torch_dtype_name(dtype));
}
