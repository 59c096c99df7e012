/* Deciding which of a folder's files are the weights. */
#include "huggingface/huggingface.h"

#include "base/context.h"
#include "storage/file.h"

#include <string.h>

bool cs_has_safetensors(const cs_names *entries) {
    for (size_t i = 0; i < entries->count; i++)
        if (entries->items[i][0] != '.' && (cs_is_tensor_file_name(entries->items[i]) ||
                                            strstr(entries->items[i], ".safetensors.index.")))
            return true;
    return false;
}

static cs_status list_indexed(cs_weight_files *weights) {
    const char *path = weights->index_path.text;
    const cJSON *map = cs_json_get(weights->index, "weight_map");
    if (!cJSON_IsObject(map) || !map->child)
        return cs_fail(CS_DAMAGED, "%s: the index has no weight_map, or an empty one", path);
    for (const cJSON *entry = map->child; entry; entry = entry->next) {
        const char *file = cs_json_string(entry);
        if (!file || !cs_is_entry_name(file))
            return cs_fail(CS_DAMAGED, "%s: %s is not mapped to a file in the same folder", path,
                           entry->string);
        CS_TRY(cs_sorted_names_insert(&weights->files, file));
        if (weights->files.count > CS_MAX_FILES) {
            cs_set_error(CS_PAST_LIMIT("files", CS_MAX_FILES));
            return cs_blame(CS_UNSUPPORTED, "%s", path);
        }
    }
    return CS_OK;
}

static cs_status use(cs_weight_files *weights, const char *folder, const char *name) {
    if (!cs_is_json_name(name))
        return cs_sorted_names_insert(&weights->files, name);
    CS_TRY(cs_path_join(&weights->index_path, folder, name));
    CS_TRY(cs_json_load_object(&weights->index, weights->index_path.text));
    return list_indexed(weights);
}

cs_status cs_refuse_ambiguity(const char *folder, const char *one, const char *other) {
    return cs_fail(
        CS_DAMAGED,
        "%s: both %s and %s stand for a whole model; give the path of the one that you mean",
        folder, one, other);
}

/* Takes the index or single file that has a standard name, if there is one. */
static cs_status use_standard(cs_weight_files *weights, const char *folder, const cs_names *entries,
                              const char *suffix) {
    for (const char *const *stem = cs_stems; *stem && weights->files.count == 0; stem++) {
        cs_label index = cs_label_printf("%s%s" CS_INDEX_SUFFIX, *stem, suffix);
        cs_label single = cs_label_printf("%s%s", *stem, suffix);
        if (cs_names_contain(entries, index.text))
            CS_TRY(use(weights, folder, index.text));
        if (!cs_names_contain(entries, single.text) ||
            cs_names_contain(&weights->files, single.text))
            continue;
        /* transformers would load the single file, though it is usually the stale one. */
        if (weights->index)
            return cs_refuse_ambiguity(folder, index.text, single.text);
        CS_TRY(use(weights, folder, single.text));
    }
    return CS_OK;
}

static cs_status use_only_index(cs_weight_files *weights, const char *folder,
                                const cs_names *entries) {
    const char *found = NULL;
    for (size_t i = 0; i < entries->count; i++) {
        const char *name = entries->items[i];
        if (name[0] == '.' || !strstr(name, ".safetensors.index.") || !cs_is_json_name(name))
            continue;
        if (found)
            return cs_refuse_ambiguity(folder, found, name);
        found = name;
    }
    return found ? use(weights, folder, found) : CS_OK;
}

/* A name such as model-00002-of-00003.safetensors calls for its siblings, present or not. */
static cs_status use_series(cs_weight_files *weights, const char *name) {
    const size_t digits = 5;
    const char *of = strstr(name, "-of-");
    if (!of || (size_t)(of - name) < digits || strspn(of - digits, "0123456789") != digits)
        return CS_OK;
    long total = strtol(of + strlen("-of-"), NULL, 10);
    /* Some publishers count from 0. */
    long first = weights->files.count > 0 && strstr(weights->files.items[0], "00000-of-") ? 0 : 1;
    for (long number = first; number - first < total && number < 10000; number++) {
        cs_path sibling;
        CS_TRY(
            cs_path_printf(&sibling, "%.*s%05ld%s", (int)(of - digits - name), name, number, of));
        CS_TRY(cs_sorted_names_insert(&weights->files, sibling.text));
    }
    return CS_OK;
}

static cs_status use_all(cs_weight_files *weights, const cs_names *entries) {
    for (size_t i = 0; i < entries->count; i++)
        if (entries->items[i][0] != '.' && cs_is_tensor_file_name(entries->items[i]))
            CS_TRY(cs_names_add(&weights->files, entries->items[i]));
    for (size_t i = 0; i < weights->files.count; i++) {
        const char *name = weights->files.items[i];
        if (strstr(name, "-of-"))
            return use_series(weights, name);
    }
    return CS_OK;
}

cs_status cs_weight_files_note_others(const cs_weight_files *weights, const char *folder,
                                      const cs_names *entries, const cs_reading *reading) {
    for (size_t i = 0; i < entries->count; i++) {
        const char *name = entries->items[i];
        if (name[0] == '.' || !reading->claims(name) || cs_is_json_name(name) ||
            cs_sorted_names_contain(&weights->files, name))
            continue;
        if (weights->files.count > 0 && strcmp(name, CS_TRAINER_OPTIMIZER) == 0 &&
            cs_names_contain(entries, CS_TRAINER_STATE))
            continue; /* it is read once the config is known */
        if (weights->files.count == 0)
            return cs_fail(CS_UNSUPPORTED,
                           "%s: has no weights under a known name, only files such as %s", folder,
                           name);
        cs_note(
            reading->context,
            "ignoring %s in %s as a source of tensors: it is not one of the weight files in use",
            name, folder);
    }
    return CS_OK;
}

cs_status cs_weight_files_find(cs_weight_files *weights, const char *folder, const char *chosen,
                               const cs_reading *reading) {
    *weights = (cs_weight_files){0};
    if (chosen)
        return use(weights, folder, chosen);
    CS_SCOPED(cs_names) entries = {0};
    CS_TRY(cs_folder_list(&entries, folder));
    CS_TRY(use_standard(weights, folder, &entries, CS_SAFETENSORS));
    CS_TRY(use_standard(weights, folder, &entries, CS_COMPRESSED_SUFFIX));
    if (weights->files.count == 0)
        CS_TRY(use_only_index(weights, folder, &entries));
    if (weights->files.count == 0)
        CS_TRY(use_all(weights, &entries));
    return cs_weight_files_note_others(weights, folder, &entries, reading);
}

static cs_status check_index(const cs_weight_files *weights, const cs_catalog *tensors,
                             bool is_incomplete, bool *listed, cs_problems *problems) {
    const char *path = weights->index_path.text;
    char *const *files = weights->files.items;
    const cJSON *map = cs_json_get(weights->index, "weight_map");
    for (const cJSON *entry = map->child; entry; entry = entry->next) {
        size_t index;
        bool found = cs_catalog_find(tensors, entry->string, &index);
        if (found)
            listed[index] = true;
        if (found ? strcmp(files[tensors->tensors[index].file], entry->valuestring) != 0
                  : !is_incomplete)
            CS_TRY(cs_tolerate(problems,
                               cs_fail(CS_DAMAGED, "%s: puts %s in %s, which does not hold it",
                                       path, entry->string, entry->valuestring)));
    }
    for (size_t i = 0; i < tensors->count; i++)
        if (!listed[i])
            CS_TRY(cs_tolerate(problems,
                               cs_fail(CS_DAMAGED, "%s: does not list %s, which %s holds", path,
                                       tensors->tensors[i].name, files[tensors->tensors[i].file])));
    return CS_OK;
}

cs_status cs_weight_files_check_index(const cs_weight_files *weights, const cs_catalog *tensors,
                                      bool is_incomplete, cs_problems *problems) {
    if (!weights->index)
        return CS_OK;
    bool *listed;
    CS_TRY(CS_NEW(listed, tensors->count));
    cs_status status = check_index(weights, tensors, is_incomplete, listed, problems);
    free(listed);
    return status;
}

void cs_weight_files_free(cs_weight_files *weights) {
    cs_names_free(&weights->files);
    cJSON_Delete(weights->index);
}
