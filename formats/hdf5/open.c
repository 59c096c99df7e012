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
static cs_status find_signature(bool *has_it, cs_file *file) {
    char found[sizeof SIGNATURE];
    for (uint64_t at = 0; !*has_it && at + sizeof found <= file->size; at = CS_MAX(2 * at, 512)) {
        CS_TRY(cs_file_read(file, at, found, sizeof found));
        *has_it = memcmp(found, SIGNATURE, sizeof found - 1) == 0;
        if (at == 0 && found[8] == '{') /* safetensors, whose values could be anything */
            break;
    }
    return CS_OK;
}

cs_status cs_hdf5_probe(bool *matches, const cs_probed *probed) {
    if (probed->is_folder) {
        *matches =
            cs_names_contain(&probed->entries, KERAS_NAME) && !cs_has_safetensors(&probed->entries);
        return CS_OK;
    }
    cs_file file;
    cs_status status = cs_file_open(&file, probed->path);
    if (status == CS_OK)
        status = find_signature(matches, &file);
    cs_file_close(&file);
    return cs_unless_damaged(status);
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

/* A model of transformers has a scope such as tf_bert_model below each top layer. */
static bool is_keras(const cs_hdf5_store *self) {
    bool has_scope = false;
    for (size_t i = 0; i < self->count; i++) {
        const char *scope = strchr(self->entries[i].path, '/');
        has_scope |= scope && cs_starts_with(scope, "/tf") && strchr(scope + 1, '/');
    }
    return has_scope && self->library->has_attribute(self->file, "keras_version");
}

/* A dataset is named by its path, with dots. Keras's keep their slashes, for its dialect to read.
 */
static cs_status take_datasets(cs_contents *contents, cs_hdf5_store *self) {
    cs_catalog *catalog = &contents->catalog;
    bool keeps_slashes = is_keras(self);
    if (keeps_slashes)
        contents->format = "keras";
    CS_TRY(CS_NEW(self->sources, self->count));
    for (size_t i = 0; i < self->count; i++) {
        const cs_hdf5_entry *entry = &self->entries[i];
        if (strcmp(entry->path, "__metadata__") == 0)
            return cs_fail(CS_UNSUPPORTED, "/%s: safetensors reserves this name", entry->path);
        self->sources[i][CS_WORKING] = i;
        CS_TRY(cs_catalog_add(catalog, entry->path,
                              &(cs_tensor){.shape = entry->stored.shape,
                                           .dtype = {entry->stored.dtype},
                                           .origin = i}));
        for (char *slash = catalog->tensors[i].name;
             !keeps_slashes && (slash = strchr(slash, '/'));)
            *slash = '.';
    }
    size_t twice;
    if (cs_catalog_sort(catalog, &twice))
        return CS_OK;
    const cs_tensor *pair = &catalog->tensors[twice];
    return cs_fail(CS_UNSUPPORTED, "both /%s and /%s would be named %s; rename one",
                   self->entries[pair[0].origin].path, self->entries[pair[1].origin].path,
                   pair->name);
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
                !self->entries[self->sources[contents->catalog.tensors[i].origin][role]]
                     .stored.is_plain)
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
    CS_TRY(cs_copy_string(&contents->path, path));
    if (strcmp(cs_path_name(file.text), KERAS_NAME) == 0)
        CS_TRY(cs_copy_string(&contents->side_folder, folder.text));

    cs_hdf5_store *self;
    CS_TRY(CS_NEW(self, 1));
    self->store = (cs_store){&cs_hdf5_reader, .catalog = &contents->catalog};
    self->chunk_limit = reading->context->max_memory / 8;
    contents->store = &self->store;
    CS_TRY(CS_NEW(self->store.files, 1));
    self->store.file_count = 1;
    CS_TRY(cs_file_open(&self->store.files->file, file.text));
    cs_status status = read_contents(contents, reading);
    return cs_blame(status, "%s", file.text);
}
