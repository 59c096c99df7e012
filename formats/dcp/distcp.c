/* .metadata is a pickle that lists the leaves, and where each piece is in the .distcp files. Every
 * piece is a torch.save archive of its own. */
#include "dcp/dcp.h"

#include "base/input_limits.h"
#include "dcp/torchtitan.h"
#include "huggingface/huggingface.h"
#include "storage/file.h"
#include "torch/torch.h"

#include <string.h>

#define METADATA ".metadata"
#define ACCELERATE_MODEL "pytorch_model_fsdp_0"
#define ACCELERATE_OPTIMIZER "optimizer_0"
#define CLASS(name) "torch.distributed.checkpoint.metadata." name

typedef struct {
    cs_state_dict *state;
    const char *folder;
    cs_problems *problems;
    size_t first_leaf, first_file; /* of this folder */
    cs_names files;
    bool *is_bad; /* by file: it has been reported */
} listing;

static cs_status malformed(const listing *self, const char *part) {
    return cs_fail(CS_DAMAGED, "%s/" METADATA ": %s is malformed", self->folder, part);
}

static cs_leaf *find_leaf(const listing *self, const cs_py *name) {
    const char *key = cs_py_string(name);
    size_t count = self->state->count - self->first_leaf;
    if (!key || count == 0)
        return NULL;
    return bsearch(&key, self->state->leaves + self->first_leaf, count, sizeof(cs_leaf),
                   cs_by_name);
}

/* The metadata counts pairs of 4-bit values. */
static void count_halves(cs_shape *sizes, cs_dtype dtype) {
    if (dtype == CS_F4 && sizes->ndim > 0)
        sizes->dims[sizes->ndim - 1] *= 2;
}

static cs_status describe(cs_leaf *leaf, const cs_py *entry) {
    const cs_py *properties = cs_py_get(entry, "properties");
    const cs_py *dtype = cs_py_get(properties, "dtype");
    if (!dtype && cs_py_callee(properties))
        dtype = cs_py_item(properties->state, 0);
    if (!cs_py_shape(cs_py_get(entry, "size"), &leaf->shape))
        return cs_py_refuse_shape();
    leaf->dtype = cs_torch_dtype(dtype);
    count_halves(&leaf->shape, leaf->dtype);
    if (leaf->dtype == CS_NO_DTYPE)
        return cs_fail(CS_UNSUPPORTED, "its dtype is %s, which safetensors lacks",
                       cs_py_label(dtype).text);
    return CS_OK;
}

static cs_status list_leaves(const listing *self, const cs_py *entries, const cs_py *paths) {
    cs_state_dict *state = self->state;
    if (cs_py_entries(entries) == 0)
        return malformed(self, "state_dict_metadata");
    for (size_t i = 0; i < cs_py_entries(entries); i++) {
        const char *name = cs_py_string(cs_py_key(entries, i));
        const cs_py *entry = cs_py_value(entries, i);
        bool is_tensor = cs_py_calls(entry, CLASS("TensorStorageMetadata"));
        if (!name || (!is_tensor && !cs_py_calls(entry, CLASS("BytesStorageMetadata"))))
            return malformed(self, "state_dict_metadata");
        cs_leaf *leaf;
        CS_TRY(cs_blame(cs_state_add_leaf(&leaf, state, name, 0), "%s/" METADATA, self->folder));
        leaf->is_tensor = is_tensor;
        if (is_tensor)
            CS_TRY(cs_leaf_defer(leaf, describe(leaf, entry)));
    }
    qsort(state->leaves + self->first_leaf, cs_py_entries(entries), sizeof(cs_leaf), cs_by_name);

    for (size_t i = 0; i < cs_py_entries(paths); i++) {
        cs_leaf *leaf = find_leaf(self, cs_py_key(paths, i));
        const cs_py *keys = cs_py_value(paths, i);
        const char *last = cs_py_string(cs_py_item(keys, cs_py_length(keys) - 1));
        if (!leaf || (last && !cs_ends_with(leaf->name, last)))
            return malformed(self, "planner_data");
        const char *dot = strrchr(leaf->name, '.');
        size_t after_dot = dot ? (size_t)(dot + 1 - leaf->name) : 0;
        leaf->nesting = last ? strlen(leaf->name) - strlen(last) : after_dot;
    }
    return CS_OK;
}

/* Pieces are listed rank by rank, so the search starts from the last file. */
static cs_status find_file(size_t *number, listing *self, const char *name) {
    for (*number = self->files.count; (*number)-- > 0;)
        if (strcmp(self->files.items[*number], name) == 0)
            return CS_OK;
    *number = self->files.count;
    if (*number == CS_MAX_FILES) {
        cs_set_error(CS_PAST_LIMIT("files", CS_MAX_FILES));
        return cs_blame(CS_UNSUPPORTED, "%s/" METADATA, self->folder);
    }
    CS_TRY(CS_GROW(self->is_bad, *number));
    CS_TRY(cs_names_add(&self->files, name));
    cs_data_file *file;
    cs_status status = cs_store_add_file(&file, &self->state->store, self->folder, name);
    self->is_bad[*number] = status != CS_OK;
    return cs_tolerate(self->problems, status);
}

static cs_status take_piece(const listing *self, cs_leaf *leaf, const cs_py *index,
                            const cs_torch_archive *archive) {
    if (!leaf->is_tensor)
        return cs_torch_number(&leaf->number, archive, archive->root);
    cs_torch_view view;
    cs_shape offsets;
    CS_TRY(cs_torch_view_of(&view, archive, archive->root));
    if (!cs_py_sizes(cs_py_get(index, "offset"), &offsets))
        return cs_fail(CS_DAMAGED, "a piece has no offsets");
    count_halves(&offsets, leaf->dtype);
    return cs_state_add_part(self->state, leaf, &view, &offsets);
}

/* An entry of bytes is opened only on demand, so its place is kept as a part. Megatron has an
 * _extra_state for each module of each expert, and nothing needs those. */
static cs_status locate_entry(cs_state_dict *state, cs_leaf *leaf, cs_data_file *file,
                              int64_t offset, int64_t length) {
    cs_torch_view bytes = {file, (uint64_t)offset, CS_U8, {1, {length}}, {1}};
    return strstr(leaf->name, "._extra_state") ? CS_OK
                                               : cs_state_add_part(state, leaf, &bytes, NULL);
}

cs_status cs_dcp_open_entry(cs_torch_archive *archive, cs_state_dict *state, const cs_leaf *leaf) {
    if (leaf->part_count != 1)
        return cs_fail(CS_DAMAGED, "its metadata does not say where %s is", leaf->name);
    const cs_torch_view *bytes = &leaf->parts->view;
    return cs_torch_archive_open(archive, &state->store.files[leaf->parts->file], bytes->offset,
                                 (uint64_t)bytes->shape.dims[0]);
}

static cs_status read_piece(listing *self, const cs_py *index, const cs_py *place) {
    cs_leaf *leaf = find_leaf(self, cs_py_get(index, "fqn"));
    const char *name = cs_py_string(cs_py_get(place, "relative_path"));
    int64_t offset, length;
    if (!leaf || !name || !cs_is_entry_name(name) ||
        !cs_py_integer(cs_py_get(place, "offset"), &offset) ||
        !cs_py_integer(cs_py_get(place, "length"), &length))
        return malformed(self, "storage_data");
    size_t number;
    CS_TRY(find_file(&number, self, name));
    leaf->is_incomplete |= self->is_bad[number];
    if (self->is_bad[number])
        return CS_OK;
    cs_data_file *file = &self->state->store.files[self->first_file + number];
    if (!leaf->is_tensor && !cs_leaf_is_step(leaf->name))
        return locate_entry(self->state, leaf, file, offset, length);
    const char *transform = cs_py_string(cs_py_item(cs_py_get(place, "transform_descriptors"), 0));
    if (transform)
        return cs_fail(CS_UNSUPPORTED,
                       "%s/%s: its pieces went through %s, which cannot be undone "
                       "here; save the checkpoint without extensions",
                       self->folder, name, transform);

    CS_SCOPED(cs_torch_archive) archive = {0};
    cs_status status = cs_torch_archive_open(&archive, file, (uint64_t)offset, (uint64_t)length);
    if (status == CS_OK)
        status = cs_leaf_defer(leaf, take_piece(self, leaf, index, &archive));
    if (status != CS_OK)
        leaf->is_incomplete = self->is_bad[number] = true;
    return cs_tolerate(self->problems, status);
}

static bool has_rank_metadata(const char *folder) {
    cs_path first;
    return cs_path_join(&first, folder, "__0" METADATA) == CS_OK && cs_path_exists(first.text);
}

static cs_status read_metadata(listing *self) {
    cs_path path;
    CS_TRY(cs_path_join(&path, self->folder, METADATA));
    if (!cs_path_exists(path.text) && has_rank_metadata(self->folder))
        return cs_fail(CS_UNSUPPORTED,
                       "%s: a PyTorch distributed checkpoint saved with use_collectives=False, "
                       "so each rank has its own metadata. That is not read; load it on as many "
                       "ranks, and save it with the default",
                       self->folder);
    if (!cs_path_exists(path.text))
        return cs_fail(CS_DAMAGED,
                       "%s: the file is missing; the save did not finish, or a copy left out "
                       "hidden files",
                       path.text);
    CS_SCOPED_FILE file = {0};
    CS_SCOPED(cs_pickle) pickle = {0};
    CS_TRY(cs_file_open(&file, path.text));
    const cs_py *root;
    CS_TRY(cs_explain_download(
        cs_blame(cs_pickle_read(&root, &pickle, &file, &(uint64_t){0}, file.size), "%s", path.text),
        path.text));
    if (!cs_py_calls(root, CLASS("Metadata")))
        return cs_fail(CS_DAMAGED, "%s: not a checkpoint's metadata but %s", path.text,
                       cs_py_label(root).text);
    CS_TRY(
        list_leaves(self, cs_py_get(root, "state_dict_metadata"), cs_py_get(root, "planner_data")));
    const cs_py *places = cs_py_get(root, "storage_data");
    for (size_t i = 0; i < cs_py_entries(places); i++)
        CS_TRY(read_piece(self, cs_py_key(places, i), cs_py_value(places, i)));
    return CS_OK;
}

cs_status cs_dcp_read_folder(cs_state_dict *state, const char *folder, cs_problems *problems) {
    listing self = {state, folder, problems, state->count, .first_file = state->store.file_count};
    cs_status status = read_metadata(&self);
    cs_names_free(&self.files);
    free(self.is_bad);
    return status;
}

cs_status cs_dcp_probe(bool *matches, const cs_probed *probed) {
    const cs_names *entries = &probed->entries;
    if (!probed->is_folder)
        *matches = cs_name_matches("?(__[0-9]*)" METADATA, cs_path_name(probed->path));
    else if (!cs_has_safetensors(entries))
        for (size_t i = 0; i < entries->count; i++)
            *matches |=
                cs_name_matches("@(*.distcp|" METADATA "|" ACCELERATE_MODEL ")", entries->items[i]);
    return CS_OK;
}

/* The config that we write for torchtitan lies above the step, where its manager leaves it alone.
 */
static cs_status locate(cs_contents *contents, const char *folder) {
    cs_path step, run, own, above;
    CS_TRY(cs_path_printf(&step, "%.*s", (int)strlen(folder) - cs_ends_with(folder, "/"), folder));
    CS_TRY(cs_path_parent(&run, step.text));
    CS_TRY(cs_path_join(&own, folder, CS_CONFIG_NAME));
    CS_TRY(cs_path_join(&above, run.text, CS_CONFIG_NAME));
    bool is_above = cs_name_matches(CS_STEP_PREFIX "+([0-9])", cs_path_name(step.text)) &&
                    !cs_path_exists(own.text) && cs_path_exists(above.text);
    return cs_contents_locate(contents, folder, is_above ? run.text : folder);
}

cs_status cs_dcp_open(cs_contents *contents, const cs_probed *probed, const cs_reading *reading) {
    const char *folder = probed->folder.text;
    cs_path model, optimizer;
    CS_TRY(cs_path_join(&model, folder, ACCELERATE_MODEL));
    CS_TRY(cs_path_join(&optimizer, folder, ACCELERATE_OPTIMIZER));
    CS_TRY(locate(contents, folder));
    CS_TRY(cs_state_create(contents));
    cs_state_dict *state = (cs_state_dict *)contents->store;
    bool is_accelerate = cs_path_is_folder(model.text);
    CS_TRY(cs_dcp_read_folder(state, is_accelerate ? model.text : folder, reading->problems));
    if (is_accelerate && cs_path_is_folder(optimizer.text))
        CS_TRY(cs_dcp_read_folder(state, optimizer.text, reading->problems));
    if (!is_accelerate)
        CS_TRY(cs_fused_moments_reserve(state, reading));
    return cs_state_catalog(contents, reading);
}
