/* coloshard.json: a catalog as text. */
#include "sharded/sharded.h"

#include "base/crc32c.h"
#include "storage/file.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

static bool lists_axis(int64_t version, cs_axis axis) {
    return version > 1 || axis == CS_DP || axis == CS_TP;
}

static void write_mesh(cs_json_writer *json, cs_mesh mesh, int version) {
    cs_json_begin_array(json, "mesh");
    CS_FOR_EACH_AXIS (axis) {
        if (!lists_axis(version, axis))
            continue;
        cs_json_begin_object(json, NULL);
        cs_json_put_string(json, "name", cs_axis_name(axis));
        cs_json_put_count(json, "size", (uint64_t)cs_axis_size(mesh, axis));
        cs_json_end_object(json);
    }
    cs_json_end_array(json);
}

static void write_pairs(cs_json_writer *json, const char *key, const cs_pairs *pairs) {
    cs_json_begin_object(json, key);
    for (size_t i = 0; i < pairs->keys.count; i++)
        cs_json_put_string(json, pairs->keys.items[i], pairs->values.items[i]);
    cs_json_end_object(json);
}

static void write_tensor(cs_json_writer *json, const cs_tensor *tensor, bool is_sharded) {
    cs_json_begin_object(json, tensor->name);
    cs_json_put_counts(json, "shape", tensor->shape.dims, tensor->shape.ndim);
    cs_split_to_json(json, "layout", &tensor->split, tensor->shape.ndim);
    if (tensor->is_buffer)
        cs_json_put_bool(json, "buffer", true);
    if (!is_sharded && tensor->file > 0)
        cs_json_put_count(json, "file", (uint64_t)tensor->file);
    CS_FOR_EACH_ROLE (role) {
        if (tensor->dtype[role] == CS_NO_DTYPE)
            continue;
        cs_json_begin_object(json, cs_role_name(role));
        cs_json_put_string(json, "dtype", cs_dtype_name(tensor->dtype[role]));
        cs_json_put_hex(json, "fingerprint", tensor->fingerprint[role]);
        cs_json_end_object(json);
    }
    cs_json_end_object(json);
}

static void write_side_files(cs_json_writer *json, const cs_catalog *catalog) {
    const cs_names *names = &catalog->side_files;
    cs_json_begin_array(json, "side_files");
    for (size_t i = 0; i < names->count; i++)
        cs_json_put_string(json, NULL, names->items[i]);
    cs_json_end_array(json);
    if (!catalog->side_checksums)
        return;
    cs_json_begin_object(json, "side_checksums");
    for (size_t i = 0; i < names->count; i++)
        cs_json_put_hex(json, names->items[i], catalog->side_checksums[i]);
    cs_json_end_object(json);
}

static const char *const adam_keys[CS_ADAM_SETTINGS] = {
    "peak_lr", "current_lr", "min_lr", "beta1", "beta2", "eps", "weight_decay", "spares_some"};

static void write_adam(cs_json_writer *json, const char *key, const cs_adam_settings *adam,
                       cs_adam_basis basis) {
    if (!memchr(adam->basis, (int)basis, sizeof adam->basis))
        return;
    cs_json_begin_object(json, key);
    for (int i = 0; i < CS_ADAM_SETTINGS; i++)
        if (adam->basis[i] == basis)
            cs_json_put_real(json, adam_keys[i], adam->values[i]);
    cs_json_end_object(json);
}

static void write_train_state(cs_json_writer *json, const cs_train_state *state) {
    if (!state->present)
        return;
    cs_json_begin_object(json, "train");
    cs_json_put_count(json, "step", (uint64_t)state->step);
    cs_json_put_count(json, "updates", (uint64_t)state->updates);
    if (state->adam_lead != 0)
        cs_json_put_count(json, "adam_step", (uint64_t)(state->updates + state->adam_lead));
    cs_json_put_real(json, "loss_scale", state->loss_scale);
    cs_json_put_count(json, "clean_steps", (uint64_t)state->clean_steps);
    cs_json_put_count(json, "samples", (uint64_t)state->samples);
    cs_json_put_hex(json, "data", state->data);
    cs_json_put_hex(json, "order", state->order);
    cs_json_put_count(json, "global_batch", (uint64_t)state->global_batch);
    cs_json_put_real(json, "lr", state->lr);
    write_adam(json, "adam", &state->adam, CS_RECORDED);
    write_adam(json, "adam_uncertain", &state->adam, CS_UNCERTAIN);
    if (state->run.length > 0) {
        cs_json_begin_object(json, "run");
        for (const char *key = NULL; (key = cs_run_record_next(&state->run, key));)
            cs_json_put_string(json, key, cs_run_record_get(&state->run, key));
        cs_json_end_object(json);
    }
    cs_json_end_object(json);
}

cs_status cs_manifest_text(cs_text *text, uint32_t *id, const cs_catalog *catalog) {
    cs_json_writer json = {.line_depth = 2};
    cs_json_begin_object(&json, NULL);
    cs_json_put_string(&json, "format", "coloshard");
    int version = cs_mesh_has_pp_or_ep(catalog->mesh) ? 2 : 1;
    cs_json_put_count(&json, "version", (uint64_t)version);
    write_mesh(&json, catalog->mesh, version);
    cs_json_put_string(&json, "layout", cs_layout_kind_name(catalog->layout));
    if (catalog->is_compressed)
        cs_json_put_string(&json, "compression", "csz");
    cs_json_put_string(&json, "stem", catalog->stem);
    cs_json_put_bool(&json, "excerpt", catalog->is_excerpt);
    write_side_files(&json, catalog);
    write_pairs(&json, "metadata", &catalog->metadata);
    write_pairs(&json, "ties", &catalog->ties);
    write_train_state(&json, &catalog->train);
    cs_json_begin_object(&json, "tensors");
    for (size_t i = 0; i < catalog->count; i++)
        write_tensor(&json, &catalog->tensors[i], catalog->layout != CS_UNSHARDED);
    cs_json_end_object(&json);
    cs_json_end_object(&json);
    *text = json.text;
    *id = cs_crc32c(text->data, text->length);
    return cs_text_status(text);
}

static cs_status malformed(const char *field) {
    return cs_fail(CS_DAMAGED, "\"%s\" is missing or malformed", field);
}

static bool has_string(const cJSON *object, const char *key, const char *expected) {
    const char *value = cs_json_string(cs_json_get(object, key));
    return value && strcmp(value, expected) == 0;
}

static cs_status read_mesh(cs_mesh *mesh, const cJSON *list, int64_t version) {
    int64_t sizes[CS_AXIS_COUNT] = {1, 1, 1, 1};
    const cJSON *item = cJSON_IsArray(list) ? list->child : NULL;
    CS_FOR_EACH_AXIS (axis) {
        if (!lists_axis(version, axis))
            continue;
        if (!item || !has_string(item, "name", cs_axis_name(axis)) ||
            !cs_json_count(cs_json_get(item, "size"), &sizes[axis]))
            return malformed("mesh");
        item = item->next;
    }
    if (item)
        return malformed("mesh");
    return cs_mesh_from_sizes(mesh, sizes) == CS_OK ? CS_OK
                                                    : cs_blame(CS_DAMAGED, "\"mesh\" is malformed");
}

static cs_status read_pairs(cs_pairs *pairs, const cJSON *root, const char *key) {
    const cJSON *object = cs_json_get(root, key);
    if (!cJSON_IsObject(object))
        return malformed(key);
    for (const cJSON *pair = object->child; pair; pair = pair->next)
        CS_TRY(cJSON_IsString(pair) ? cs_pairs_add(pairs, pair->string, pair->valuestring)
                                    : malformed(key));
    return CS_OK;
}

/* The first release wrote no checksums, and a tool of that time may have changed only the
 * names. */
static cs_status read_side_files(cs_catalog *catalog, const cJSON *root) {
    cs_names *names = &catalog->side_files;
    const cJSON *list = cs_json_get(root, "side_files");
    if (!cJSON_IsArray(list))
        return malformed("side_files");
    for (const cJSON *name = list->child; name; name = name->next)
        CS_TRY(cJSON_IsString(name) ? cs_names_add(names, name->valuestring)
                                    : malformed("side_files"));
    const cJSON *checksums = cs_json_get(root, "side_checksums");
    if (!checksums || (size_t)cJSON_GetArraySize(checksums) != names->count)
        return CS_OK;
    CS_TRY(CS_NEW(catalog->side_checksums, names->count));
    const cJSON *item = checksums->child;
    for (size_t i = 0; i < names->count; i++, item = item->next)
        if (!item->string || strcmp(item->string, names->items[i]) != 0 ||
            !cs_json_hex(item, &catalog->side_checksums[i]))
            return malformed("side_checksums");
    return CS_OK;
}

static cs_status read_tensor(cs_catalog *catalog, const cJSON *item) {
    cs_tensor tensor = {.is_buffer = cJSON_IsTrue(cs_json_get(item, "buffer"))};
    CS_TRY(cs_json_shape(cs_json_get(item, "shape"), &tensor.shape));
    int64_t file = 0;
    if (cs_json_count(cs_json_get(item, "file"), &file) && file >= CS_MAX_FILES)
        return malformed("file");
    tensor.file = (int)file;
    CS_FOR_EACH_ROLE (role) {
        const cJSON *copy = cs_json_get(item, cs_role_name(role));
        if (!copy && role != CS_WORKING)
            continue;
        const char *dtype = cs_json_string(cs_json_get(copy, "dtype"));
        tensor.dtype[role] = cs_dtype_parse(dtype ? dtype : "");
        if (!cs_role_allows(role, tensor.dtype[CS_WORKING], tensor.dtype[role]) ||
            !cs_json_hex(cs_json_get(copy, "fingerprint"), &tensor.fingerprint[role]))
            return malformed(cs_role_name(role));
    }
    if (cs_split_from_json(&tensor.split, cs_json_get(item, "layout"), &tensor.shape) != CS_OK ||
        cs_split_fit_mesh(&tensor.split, catalog->mesh) != CS_OK ||
        cs_split_check_heads(&tensor.split, catalog->mesh) != CS_OK)
        return CS_DAMAGED;
    if (!cs_split_on_bytes(&tensor.split, &tensor.shape, tensor.dtype[CS_WORKING], catalog->mesh))
        return malformed("layout");
    return cs_catalog_add(catalog, item->string, &tensor);
}

static bool read_record(cs_run_record *record, const cJSON *run) {
    if (!cJSON_IsObject(run))
        return run == NULL;
    for (const cJSON *entry = run->child; entry; entry = entry->next)
        if (!cJSON_IsString(entry) ||
            cs_run_record_add(record, entry->string, entry->valuestring) != CS_OK)
            return false;
    return true;
}

static bool read_adam_lead(cs_train_state *state, const cJSON *train) {
    const cJSON *given = cs_json_get(train, "adam_step");
    int64_t adam_step = state->updates;
    if (given && !cs_json_count(given, &adam_step))
        return false;
    state->adam_lead = adam_step - state->updates;
    return true;
}

static bool read_adam(cs_adam_settings *adam, const cJSON *object, cs_adam_basis basis) {
    for (cs_adam_setting i = 0; i < CS_ADAM_SETTINGS; i++) {
        const cJSON *given = cs_json_get(object, adam_keys[i]);
        if (!given)
            continue;
        double value = cJSON_GetNumberValue(given);
        if (!isfinite(value) || value < 0)
            return false;
        cs_adam_offer(adam, i, value, basis);
    }
    return !object || cJSON_IsObject(object);
}

/* The manifest's "train", which only a trainer's checkpoint has. False if it is malformed. */
static bool read_train_state(cs_train_state *state, const cJSON *json) {
    const cJSON *train = cs_json_get(json, "train");
    *state = (cs_train_state){.present = train != NULL};
    if (!train)
        return true;
    state->loss_scale = cJSON_GetNumberValue(cs_json_get(train, "loss_scale"));
    state->lr = cJSON_GetNumberValue(cs_json_get(train, "lr"));
    return isfinite(state->loss_scale) && state->loss_scale >= 0 && isfinite(state->lr) &&
           cs_json_count(cs_json_get(train, "global_batch"), &state->global_batch) &&
           cs_json_count(cs_json_get(train, "step"), &state->step) &&
           cs_json_count(cs_json_get(train, "updates"), &state->updates) &&
           read_adam_lead(state, train) &&
           read_adam(&state->adam, cs_json_get(train, "adam"), CS_RECORDED) &&
           read_adam(&state->adam, cs_json_get(train, "adam_uncertain"), CS_UNCERTAIN) &&
           cs_json_count(cs_json_get(train, "clean_steps"), &state->clean_steps) &&
           cs_json_count(cs_json_get(train, "samples"), &state->samples) &&
           cs_json_hex(cs_json_get(train, "data"), &state->data) &&
           cs_json_hex(cs_json_get(train, "order"), &state->order) &&
           read_record(&state->run, cs_json_get(train, "run"));
}

#define SPACE " \t\n"

static cs_status read_member(cs_catalog *catalog, cs_text *scratch, const char *member,
                             const char *end) {
    scratch->length = 0;
    cs_text_printf(scratch, "{%.*s}", (int)(end - member), member);
    CS_TRY(cs_text_status(scratch));
    CS_SCOPED_JSON object = NULL;
    CS_TRY(
        cs_blame(cs_json_parse_object(&object, scratch), "tensor number %zu", catalog->count + 1));
    const cJSON *item = object->child;
    return item ? cs_blame(read_tensor(catalog, item), "%.*s", CS_MAX_NAME, item->string) : CS_OK;
}

/* One at a time: parsed all at once, they would take ten times the room of their text. */
static cs_status read_tensors(cs_catalog *catalog, const cJSON *root, const char *opening) {
    if (!opening)
        return malformed("tensors");
    CS_SCOPED(cs_text) scratch = {0};
    for (const char *mark = opening; mark == opening || *mark == ',';) {
        const char *member = mark + 1;
        mark = cs_json_member_end(member);
        CS_TRY(read_member(catalog, &scratch, member, mark));
    }
    if (!cs_catalog_sort(catalog, NULL))
        return malformed("tensors");
    CS_TRY(cs_catalog_check_limits(catalog));
    CS_TRY(read_pairs(&catalog->ties, root, "ties"));
    if (catalog->ties.keys.count > CS_MAX_TIES)
        return cs_fail(CS_UNSUPPORTED, CS_PAST_LIMIT("ties", CS_MAX_TIES));
    for (size_t i = 0, index; i < catalog->ties.keys.count; i++)
        if (!cs_catalog_find(catalog, catalog->ties.keys.items[i], &index))
            return malformed("ties");
    return CS_OK;
}

static cs_status read_catalog(cs_catalog *catalog, const cJSON *root, const char *tensors) {
    int64_t version;
    if (!has_string(root, "format", "coloshard"))
        return malformed("format");
    if (!cs_json_count(cs_json_get(root, "version"), &version) || version == 0)
        return malformed("version");
    if (version > CS_FORMAT_VERSION)
        return cs_fail(CS_UNSUPPORTED,
                       "format version %" PRId64 " is newer than this coloshard reads; upgrade it",
                       version);

    CS_TRY(read_mesh(&catalog->mesh, cs_json_get(root, "mesh"), version));
    for (cs_layout_kind kind = CS_BY_RULES; kind <= CS_BY_FILE; kind++)
        if (has_string(root, "layout", cs_layout_kind_name(kind)))
            catalog->layout = kind;
    bool is_whole = cJSON_IsNull(cs_json_get(root, "layout")) && cs_mesh_size(catalog->mesh) == 1;
    if (catalog->layout == CS_UNSHARDED && !is_whole)
        return malformed("layout");
    catalog->is_compressed = has_string(root, "compression", "csz");
    if (!catalog->is_compressed && cs_json_get(root, "compression"))
        return cs_fail(CS_UNSUPPORTED, "its compression is unknown to this coloshard; upgrade it");
    const char *stem = cs_json_string(cs_json_get(root, "stem"));
    catalog->stem = cs_stem_of(stem ? stem : "");
    catalog->is_excerpt = cJSON_IsTrue(cs_json_get(root, "excerpt"));
    catalog->has_fingerprints = true;
    CS_TRY(read_side_files(catalog, root));
    CS_TRY(read_pairs(&catalog->metadata, root, "metadata"));
    if (!read_train_state(&catalog->train, root))
        return malformed("train");
    return read_tensors(catalog, root, tensors);
}

/* Copies the manifest with nothing in its "tensors", and returns that object's opening brace. */
static const char *set_tensors_aside(cs_text *rest, const cs_text *text) {
    const char *opening = NULL, *end = NULL;
    for (const char *mark = strchr(text->data, '{'); mark && !opening;
         mark = *end == ',' ? end : NULL) {
        const char *member = mark + 1 + strspn(mark + 1, SPACE);
        end = cs_json_member_end(member);
        if (cs_starts_with(member, "\"tensors\""))
            opening = memchr(member, '{', (size_t)(end - member));
    }
    if (opening)
        cs_text_printf(rest, "%.*s{}", (int)(opening - text->data), text->data);
    const char *tail = opening ? end : text->data;
    cs_text_append(rest, tail, text->length - (size_t)(tail - text->data));
    return opening;
}

cs_status cs_manifest_parse(cs_catalog *catalog, uint32_t *id, cs_text *text) {
    CS_TRY(cs_text_normalize(text));
    *id = cs_crc32c(text->data, text->length);
    CS_SCOPED(cs_text) rest = {0};
    CS_SCOPED_JSON root = NULL;
    const char *tensors = set_tensors_aside(&rest, text);
    CS_TRY(cs_text_status(&rest));
    CS_TRY(cs_json_parse_object(&root, &rest));
    return read_catalog(catalog, root, tensors);
}

cs_status cs_manifest_read(cs_catalog *catalog, uint32_t *id, const char *folder) {
    cs_path path;
    CS_SCOPED(cs_text) text = {0};
    CS_TRY(cs_path_join(&path, folder, CS_MANIFEST_NAME));
    CS_TRY(cs_file_load(&text, path.text, CS_MAX_JSON_FILE));
    cs_status status = cs_manifest_parse(catalog, id, &text);
    if (status == CS_OK && catalog->layout == CS_UNSHARDED)
        status = malformed("layout");
    return cs_explain_download(cs_blame(status, "%s", path.text), path.text);
}
