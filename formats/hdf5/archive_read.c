/* Reading an archive: its manifest says what the datasets are. */
#include "hdf5/format.h"

#include "base/memory.h"
#include "sharded/sharded.h"

static cs_status load(cs_text *content, const cs_hdf5_store *self, const cs_hdf5_entry *entry,
                      uint64_t limit) {
    int64_t size = cs_shape_count(&entry->stored.shape);
    if (entry->stored.dtype != CS_U8 || (uint64_t)size > limit)
        return cs_fail(CS_DAMAGED, "/%s is not a string of at most %s", entry->path,
                       cs_size_label(limit).text);
    *content = (cs_text){.length = (size_t)size, .capacity = (size_t)size + 1};
    CS_TRY(CS_NEW(content->data, content->capacity));
    return cs_hdf5_read(content->data, self, entry, (cs_range){0, size});
}

static cs_status find(const cs_hdf5_entry **entry, const cs_hdf5_store *self, const char *group,
                      const char *name) {
    cs_path path;
    CS_TRY(cs_hdf5_path(&path, group, name));
    *entry = cs_hdf5_find(self, path.text);
    return *entry
               ? CS_OK
               : cs_fail(CS_DAMAGED, "lacks /%s, which its " CS_MANIFEST_NAME " lists", path.text);
}

static cs_status locate(cs_hdf5_store *self, const cs_tensor *tensor, cs_role role) {
    const cs_hdf5_entry *entry;
    CS_TRY(find(&entry, self, cs_role_name(role), tensor->name));
    cs_hdf5_dataset form = cs_hdf5_form(tensor, role);
    if (entry->stored.dtype != form.dtype || !cs_shape_equal(&entry->stored.shape, &form.shape))
        return cs_fail(CS_DAMAGED, "/%s is not the %s %s that its " CS_MANIFEST_NAME " lists",
                       entry->path, cs_dtype_name(form.dtype), cs_shape_label(&form.shape).text);
    self->sources[tensor->origin][role] = (size_t)(entry - self->entries);
    return CS_OK;
}

static cs_status unpack(cs_unpacked *files, const cs_hdf5_store *self, const char *name) {
    const cs_hdf5_entry *entry;
    CS_TRY(find(&entry, self, CS_HDF5_SIDE_GROUP, name));
    if (entry->stored.dtype != CS_U8)
        return cs_fail(CS_DAMAGED, "/%s is not a string of bytes", entry->path);
    int64_t size = cs_shape_count(&entry->stored.shape), step = CS_HDF5_BYTES_CHUNK;
    CS_TRY(cs_unpacked_add(files, name, (uint64_t)size));
    char *buffer;
    CS_TRY(CS_NEW(buffer, step));
    cs_status status = CS_OK;
    for (int64_t done = 0; status == CS_OK && done < size; done += step) {
        cs_range range = {done, CS_MIN(done + step, size)};
        status = cs_hdf5_read(buffer, self, entry, range);
        if (status == CS_OK)
            status = cs_unpacked_append(files, buffer, (size_t)cs_range_length(range));
    }
    free(buffer);
    return status;
}

cs_status cs_hdf5_read_archive(cs_contents *contents, const cs_hdf5_entry *manifest) {
    cs_hdf5_store *self = (cs_hdf5_store *)contents->store;
    cs_catalog *catalog = &contents->catalog;
    contents->has_manifest = contents->holds_side_files = true;
    cs_text text = {0};
    cs_status status = load(&text, self, manifest, CS_MAX_JSON_FILE);
    if (status == CS_OK && (status = cs_manifest_parse(catalog, &text)) != CS_OK)
        cs_prefix_error("/" CS_MANIFEST_NAME);
    cs_text_free(&text);
    CS_TRY(status);

    CS_TRY(CS_NEW(self->sources, catalog->count));
    for (size_t i = 0; i < catalog->count; i++) {
        catalog->tensors[i].origin = i;
        CS_FOR_EACH_ROLE (role)
            if (catalog->tensors[i].dtype[role] != CS_NO_DTYPE)
                CS_TRY(locate(self, &catalog->tensors[i], role));
    }
    contents->unpacked.mode = cs_path_mode(contents->path) | S_IRUSR;
    for (size_t i = 0; i < catalog->side_files.count; i++)
        CS_TRY(unpack(&contents->unpacked, self, catalog->side_files.items[i]));
    return CS_OK;
}
