/* Telling an HDF5 file, listing its datasets, and naming them. */
#include "hdf5/format.h"

#include "base/context.h"
#include "base/encoding.h"
#include "base/memory.h"
#include "huggingface/huggingface.h"
#include "sharded/sharded.h"

#include <string.h>

#define SIGNATURE "\211HDF\r\n\032\n"
#define KERAS_NAME "tf_model.h5"

cs_status cs_hdf5_load(const cs_hdf5_library **library) {
    const void *table = NULL;
    cs_status status = cs_module_find(&table, "hdf5", CS_HDF5_SYMBOL, CS_MODULE_PRIVATE);
    *library = table;
    return status;
}

/* It is at the start, or after a user's block of 512 bytes times a power of two. */
static bool has_signature(cs_file *file) {
    char found[sizeof SIGNATURE];
    for (uint64_t at = 0; at + sizeof found <= file->size; at = CS_MAX(2 * at, 512)) {
        if (cs_file_read(file, at, found, sizeof found) != CS_OK)
            return false;
        if (memcmp(found, SIGNATURE, sizeof found - 1) == 0)
            return true;
        if (at == 0 && found[8] == '{') /* safetensors, whose values could be anything */
            return false;
    }
    return false;
}

static bool has_only_keras_weights(const char *folder) {
    cs_names entries;
    bool only = cs_folder_list(&entries, folder) == CS_OK &&
                cs_names_contain(&entries, KERAS_NAME) && !cs_has_safetensors(&entries);
    cs_names_free(&entries);
    return only;
}

bool cs_hdf5_recognises(const char *path) {
    if (cs_path_is_folder(path))
        return has_only_keras_weights(path);
    cs_file file;
    bool is_hdf5 = cs_file_open(&file, path) == CS_OK && has_signature(&file);
    cs_file_close(&file);
    return is_hdf5;
}

typedef struct {
    cs_hdf5_store *store;
    const cs_context *context;
} listing;

static cs_status add_entry(void *user, const char *path, const cs_hdf5_dataset *dataset) {
    cs_hdf5_store *self = ((listing *)user)->store;
    for (const char *at = path; *at; at += cs_utf8_length(at))
        if (cs_utf8_length(at) == 0)
            return cs_fail(CS_UNSUPPORTED, "/%.*s...: the name is not UTF-8", (int)(at - path),
                           path);
    uint64_t end = self->store.files->file.size;
    uint64_t size = cs_dtype_bytes(dataset->dtype, cs_shape_count(&dataset->shape));
    if (dataset->is_plain && (size > end || dataset->offset > end - size))
        return cs_fail(CS_DAMAGED, "/%s lies beyond the end of the file", path);
    CS_TRY(CS_GROW(self->entries, self->count));
    cs_hdf5_entry *entry = &self->entries[self->count++];
    *entry = (cs_hdf5_entry){.stored = *dataset};
    return cs_copy_string(&entry->path, path);
}

static void note_left_out(void *user, const char *path, const char *reason) {
    const listing *self = user;
    cs_note(self->context, "leaving out /%s of %s: %s", path, self->store->store.files->file.path,
            reason);
}

static int compare_entries(const void *a, const void *b) {
    return strcmp(((const cs_hdf5_entry *)a)->path, ((const cs_hdf5_entry *)b)->path);
}

const cs_hdf5_entry *cs_hdf5_find(const cs_hdf5_store *store, const char *path) {
    const cs_hdf5_entry key = {.path = (char *)path};
    return bsearch(&key, store->entries, store->count, sizeof key, compare_entries);
}

static cs_status list_entries(cs_hdf5_store *self, const cs_context *context) {
    CS_TRY(cs_hdf5_load(&self->library));
    CS_TRY(self->library->open(&self->file, self->store.files->file.path, CS_HDF5_READ,
                               self->chunk_limit, cs_set_error));
    CS_TRY(self->library->walk(
        self->file, &(cs_hdf5_visitor){add_entry, note_left_out, &(listing){self, context}}));
    if (self->count == 0)
        return cs_fail(CS_UNSUPPORTED, "holds no numeric datasets");
    qsort(self->entries, self->count, sizeof *self->entries, compare_entries);
    return CS_OK;
}

static cs_status add_tensor(cs_catalog *catalog, cs_text *name, cs_hdf5_entry *entry,
                            bool is_keras) {
    cs_tensor tensor = {.shape = entry->stored.shape,
                        .dtype = {entry->stored.dtype},
                        .split = cs_split_replicated(),
                        .origin = catalog->count};
    name->length = 0;
    if (is_keras)
        cs_keras_translate(name, &tensor.shape, entry);
    else
        cs_text_add(name, entry->path);
    CS_TRY(cs_text_status(name));
    for (char *slash = name->data; (slash = strchr(slash, '/'));)
        *slash = '.';
    if (strcmp(name->data, "__metadata__") == 0)
        return cs_fail(CS_UNSUPPORTED, "/%s: safetensors reserves this name", entry->path);
    return cs_catalog_add(catalog, name->data, &tensor);
}

static cs_status settle_names(cs_catalog *catalog, const cs_hdf5_store *self, bool is_keras) {
    cs_catalog_sort(catalog, NULL);
    for (size_t i = catalog->count - 1; i > 0; i--) {
        const cs_tensor *pair = &catalog->tensors[i - 1];
        const cs_hdf5_entry *a = &self->entries[pair[0].origin],
                            *b = &self->entries[pair[1].origin];
        if (strcmp(pair[0].name, pair[1].name) != 0)
            continue;
        if (!is_keras || !cs_keras_same_variable(a, b))
            return cs_fail(CS_UNSUPPORTED, "both /%s and /%s would be named %s; rename one",
                           a->path, b->path, pair->name);
        cs_catalog_remove(catalog, a < b ? i : i - 1);
    }
    return CS_OK;
}

static cs_status take_datasets(cs_contents *contents, cs_hdf5_store *self) {
    bool is_keras = cs_keras_recognises(self);
    if (is_keras)
        contents->format = "keras";
    CS_TRY(CS_NEW(self->sources, self->count));
    cs_text name = {0};
    cs_status status = CS_OK;
    for (size_t i = 0; status == CS_OK && i < self->count; i++) {
        self->sources[i][CS_WORKING] = i;
        status = add_tensor(&contents->catalog, &name, &self->entries[i], is_keras);
    }
    cs_text_free(&name);
    CS_TRY(status);
    return settle_names(&contents->catalog, self, is_keras);
}

static cs_status read_contents(cs_contents *contents, const cs_reading *reading) {
    cs_hdf5_store *self = (cs_hdf5_store *)contents->store;
    if (reading->ranks.count > 0)
        return cs_fail(CS_INVALID, "holds whole tensors, so it has no ranks");
    CS_TRY(list_entries(self, reading->context));
    const cs_hdf5_entry *manifest = cs_hdf5_find(self, CS_MANIFEST_NAME);
    CS_TRY(manifest ? cs_hdf5_read_archive(contents, manifest) : take_datasets(contents, self));
    /* The cache, and one chunk as it is stored, inflated and unshuffled. */
    for (size_t i = 0; i < contents->catalog.count; i++)
        CS_FOR_EACH_ROLE (role)
            if (contents->catalog.tensors[i].dtype[role] != CS_NO_DTYPE &&
                cs_hdf5_reader.fetches(&self->store, i, role))
                contents->memory = 4 * self->chunk_limit;
    return CS_OK;
}

cs_status cs_hdf5_open(cs_contents *contents, const char *path, const cs_reading *reading) {
    if (!cs_path_is_local(path)) /* libhdf5 opens the file itself */
        return cs_fail(CS_UNSUPPORTED, "%s: an HDF5 file must be local; copy it here first", path);
    cs_path file, folder;
    CS_TRY(cs_path_is_folder(path) ? cs_path_join(&file, path, KERAS_NAME)
                                   : cs_path_printf(&file, "%s", path));
    CS_TRY(cs_path_parent(&folder, file.text));
    contents->format = "hdf5";
    CS_TRY(cs_copy_string(&contents->path, path));
    if (strcmp(cs_path_name(file.text), KERAS_NAME) == 0)
        CS_TRY(cs_copy_string(&contents->side_folder, folder.text));

    cs_hdf5_store *self;
    CS_TRY(CS_NEW(self, 1));
    self->store = (cs_store){&cs_hdf5_reader, &contents->catalog, .holders = 1};
    self->chunk_limit = reading->context->max_memory / 8;
    contents->store = &self->store;
    CS_TRY(CS_NEW(self->store.files, 1));
    self->store.file_count = 1;
    CS_TRY(cs_file_open(&self->store.files->file, file.text));
    cs_status status = read_contents(contents, reading);
    return cs_blame(status, "%s", file.text);
}
