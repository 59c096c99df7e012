/* Reading torch.save's weights: which files they are in, and what each file's object holds. */
#include "torch/torch.h"

#include "base/input_limits.h"
#include "huggingface/huggingface.h"
#include "safetensors/header.h"
#include "torch/adam.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

/* ---- Choosing the files ---- */

#define INDEX ".index.json"

/* Most preferred first. Each may have an index in its place. */
static const char *const standard_names[] = {"pytorch_model.bin", "diffusion_pytorch_model.bin",
                                             "adapter_model.bin", NULL};

/* Whether transformers would pair a file of this name with the config beside it. */
static bool is_standard(const char *name) {
    return cs_is_among(name, standard_names) || cs_is_json_name(name);
}

static bool is_index(const char *name) {
    return cs_name_matches(CS_TORCH_FILES INDEX, name) ||
           (strstr(name, ".bin.index.") && cs_is_json_name(name));
}

/* Trainers keep their own state beside the weights, in files of the same kind. */
static bool is_ignored(const char *name) {
    return name[0] == '.' ||
           cs_name_matches(
               "*@(training_args|optim|scheduler|scaler|rng_state|random_states|sampler)*", name);
}

/* Whether the folder's entry is an index or, without `as_index`, a file of weights. */
static cs_status probe_entry(bool *matches, const char *folder, const char *name, bool as_index) {
    *matches =
        !is_ignored(name) && (as_index ? is_index(name) : cs_name_matches(CS_TORCH_FILES, name));
    if (!*matches || as_index || is_standard(name))
        return CS_OK;
    cs_path path;
    CS_TRY(cs_path_join(&path, folder, name));
    return cs_torch_probe_file(matches, path.text);
}

cs_status cs_torch_probe(bool *matches, const cs_probed *probed) {
    const char *path = probed->path;
    const cs_names *entries = &probed->entries;
    if (!probed->is_folder) {
        *matches = is_index(cs_path_name(path));
        return *matches ? CS_OK : cs_torch_probe_file(matches, path);
    }
    if (cs_has_safetensors(entries))
        return CS_OK;
    /* Names come first, so that an unreadable file beside a known one does not matter. */
    for (size_t i = 0; standard_names[i]; i++)
        *matches |= cs_names_contain(entries, standard_names[i]);
    for (int as_index = 1; as_index >= 0; as_index--)
        for (size_t i = 0; !*matches && i < entries->count; i++)
            CS_TRY(probe_entry(matches, path, entries->items[i], as_index));
    return CS_OK;
}

static cs_status choose_standard(cs_path *chosen, const char *folder, const cs_names *entries) {
    for (size_t i = 0; !*chosen->text && standard_names[i]; i++) {
        const char *single = standard_names[i];
        cs_label index = cs_label_printf("%s" INDEX, single);
        bool has_index = cs_names_contain(entries, index.text),
             has_single = cs_names_contain(entries, single);
        if (has_index && has_single)
            return cs_refuse_ambiguity(folder, index.text, single);
        if (has_index || has_single)
            CS_TRY(cs_path_printf(chosen, "%s", has_index ? index.text : single));
    }
    return CS_OK;
}

static cs_status choose_only(cs_path *chosen, const char *folder, const cs_names *entries,
                             bool as_index) {
    for (size_t i = 0; i < entries->count; i++) {
        const char *name = entries->items[i];
        bool matches;
        CS_TRY(probe_entry(&matches, folder, name, as_index));
        if (!matches)
            continue;
        if (strstr(name, "-0000"))
            return cs_fail(CS_DAMAGED, "%s: %s is one of a series whose index is missing", folder,
                           name);
        if (*chosen->text && as_index)
            return cs_refuse_ambiguity(folder, chosen->text, name);
        if (*chosen->text)
            return cs_fail(CS_DAMAGED,
                           "%s: it has both %s and %s, and no index to say whether they are whole "
                           "models or parts of one. Parts have to be joined by the program that "
                           "saved them",
                           folder, chosen->text, name);
        CS_TRY(cs_path_printf(chosen, "%s", name));
    }
    return CS_OK;
}

static cs_status find_files(cs_weight_files *weights, const cs_probed *probed,
                            const cs_reading *reading) {
    const char *folder = probed->folder.text;
    const cs_names *entries = &probed->entries;
    if (!probed->is_folder)
        return cs_weight_files_find(weights, folder, cs_path_name(probed->path), reading);
    cs_path chosen = {""};
    CS_TRY(choose_standard(&chosen, folder, entries));
    if (!*chosen.text)
        CS_TRY(choose_only(&chosen, folder, entries, true));
    if (!*chosen.text)
        CS_TRY(choose_only(&chosen, folder, entries, false));
    CS_TRY(cs_weight_files_find(weights, folder, chosen.text, reading));
    return cs_weight_files_note_others(weights, folder, entries, reading);
}

/* ---- Walking a saved object's dicts and lists, to name its tensors ---- */

typedef struct {
    cs_state_dict *state;
    const cs_torch_archive *archive;
    char name[CS_MAX_NAME + 2]; /* with room for a dot */
    const cs_py *ancestors[CS_MAX_NESTING];
    int depth;
    size_t visits; /* shared values can make a small graph a vast tree */
} walk;

static cs_status add_leaf(walk *self, const cs_py *value, size_t nesting) {
    cs_leaf *leaf;
    CS_TRY(cs_state_add_leaf(&leaf, self->state, self->depth ? self->name : "tensor", nesting));
    leaf->is_tensor = cs_torch_is_tensor(value);
    if (cs_leaf_is_step(leaf->name) && cs_py_number(value, &leaf->number))
        return CS_OK;
    cs_torch_view view;
    cs_status status = cs_torch_view_of(&view, self->archive, value);
    if (status == CS_OK)
        status = cs_state_add_part(self->state, leaf, &view, NULL);
    return cs_leaf_defer(leaf, status);
}

static cs_status visit(walk *self, const cs_py *value, size_t nesting, size_t length);

/* `start` is where the key goes in the name. */
static cs_status visit_child(walk *self, const cs_py *key, const cs_py *value, size_t start) {
    if (++self->visits > CS_MAX_VALUES)
        return cs_fail(CS_UNSUPPORTED, CS_PAST_LIMIT("values", CS_MAX_VALUES));
    int64_t number;
    bool is_numbered = cs_py_integer(key, &number);
    if (value->kind < CS_PY_LIST && (is_numbered || value->kind == CS_PY_STRING))
        return CS_OK;
    if (cs_is_among(cs_py_string(key), CS_WORDS("param_groups")))
        cs_adam_take_groups(&self->state->adam, value);
    char *to = self->name + start;
    size_t room = sizeof self->name - start;
    int length = is_numbered
                     ? snprintf(to, room, "%" PRId64, number)
                     : snprintf(to, room, "%s", cs_py_string(key) ? cs_py_string(key) : "?");
    if ((size_t)length + 2 > room)
        return cs_refuse_long_name(self->name);
    return visit(self, value, start, start + (size_t)length);
}

static cs_status visit(walk *self, const cs_py *value, size_t nesting, size_t length) {
    if (!value->has_pairs && value->kind != CS_PY_LIST) {
        bool matters = value->kind == CS_PY_CALL || cs_leaf_is_step(self->name);
        return matters ? add_leaf(self, value, nesting) : CS_OK;
    }
    for (int i = 0; i < self->depth; i++)
        if (self->ancestors[i] == value)
            return CS_OK;
    if (self->depth == CS_MAX_NESTING)
        return cs_fail(CS_UNSUPPORTED, CS_PAST_LIMIT("levels of nesting", CS_MAX_NESTING));
    if (self->depth > 0)
        self->name[length++] = '.';
    self->ancestors[self->depth++] = value;
    for (size_t i = 0; i < cs_py_entries(value); i++)
        CS_TRY(visit_child(self, cs_py_key(value, i), cs_py_value(value, i), length));
    for (size_t i = 0; i < cs_py_length(value); i++)
        CS_TRY(visit_child(self, &(cs_py){CS_PY_INT, .integer = (int64_t)i}, cs_py_item(value, i),
                           length));
    self->depth--;
    return CS_OK;
}

/* Adds the leaves of the archive's nested dicts and lists. */
static cs_status flatten(cs_state_dict *state, const cs_torch_archive *archive) {
    const cs_py *root = archive->root;
    if (!root->has_pairs && root->kind != CS_PY_LIST && !cs_torch_is_tensor(root))
        return cs_fail(CS_UNSUPPORTED,
                       "%s: holds no state dict but %s; save a model's state_dict()",
                       archive->file->file.path, cs_py_label(root).text);
    return cs_blame(visit(&(walk){state, archive, .name = ""}, root, 0, 0), "%s",
                    archive->file->file.path);
}

/* ---- Opening ---- */

cs_status cs_torch_read_file(cs_contents *contents, const char *folder, const char *name,
                             cs_torch_check *check) {
    cs_data_file *file;
    CS_TRY(cs_store_add_file(&file, contents->store, folder, name));
    bool is_torch;
    CS_TRY(cs_torch_probe_file(&is_torch, file->file.path));
    if (!is_torch) { /* The safetensors reader knows what people find in place of their weights. */
        CS_SCOPED(cs_header) header = {0};
        CS_TRY(cs_header_read(&header, &file->file));
        return cs_fail(CS_DAMAGED, "%s: a safetensors file; give it that suffix", file->file.path);
    }
    CS_SCOPED(cs_torch_archive) archive = {0};
    CS_TRY(cs_torch_archive_open(&archive, file, 0, file->file.size));
    if (check)
        CS_TRY(check(contents, &archive));
    return flatten((cs_state_dict *)contents->store, &archive);
}

cs_status cs_torch_open(cs_contents *contents, const cs_probed *probed, const cs_reading *reading,
                        cs_torch_check *check) {
    const char *folder = probed->folder.text;
    bool has_side_files = probed->is_folder || is_standard(cs_path_name(probed->path));
    CS_TRY(cs_contents_locate(contents, probed->path, has_side_files ? folder : NULL));
    CS_TRY(cs_state_create(contents));
    CS_SCOPED(cs_weight_files) weights = {0};
    CS_TRY(find_files(&weights, probed, reading));

    bool is_incomplete = false;
    for (size_t i = 0; i < weights.files.count; i++) {
        cs_status status = cs_torch_read_file(contents, folder, weights.files.items[i], check);
        is_incomplete |= status != CS_OK;
        CS_TRY(cs_tolerate(reading->problems, status));
    }
    contents->catalog.stem = cs_stem_of(weights.files.items[0]);
    contents->has_trainers_names = !weights.index && !is_standard(weights.files.items[0]);
    CS_TRY(cs_state_catalog(contents, reading));
    if (reading->entry) /* the index has the names with their keys */
        return CS_OK;
    is_incomplete |= reading->problems && reading->problems->count > 0;
    return cs_weight_files_check_index(&weights, &contents->catalog, is_incomplete,
                                       reading->problems);
}
