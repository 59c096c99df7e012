/* Deciding which of a folder's torch.save files are the weights. */
#include "torch/torch.h"

#include "base/memory.h"

#include <string.h>

#define INDEX ".index.json"

/* Most preferred first. Each may have an index in its place. */
static const char *const standard_names[] = {"pytorch_model.bin", "diffusion_pytorch_model.bin",
                                             "adapter_model.bin"};

bool cs_torch_is_standard(const char *name) {
    for (size_t i = 0; i < CS_LENGTH(standard_names); i++)
        if (strcmp(name, standard_names[i]) == 0)
            return true;
    return cs_is_json_name(name);
}

static bool has_suffix(const char *name, const char *after) {
    static const char *const suffixes[] = {".bin", ".pt", ".pth", ".ckpt"};
    for (size_t i = 0; i < CS_LENGTH(suffixes); i++)
        if (cs_ends_with(name, cs_label_printf("%s%s", suffixes[i], after).text))
            return true;
    return false;
}

static bool is_index(const char *name) {
    return has_suffix(name, INDEX) || (strstr(name, ".bin.index.") && cs_is_json_name(name));
}

/* Trainers keep their own state beside the weights, in files of the same kind. */
static bool is_trainers(const char *name) {
    static const char *const words[] = {"training_args", "optim",         "scheduler", "scaler",
                                        "rng_state",     "random_states", "sampler"};
    for (size_t i = 0; i < CS_LENGTH(words); i++)
        if (strstr(name, words[i]))
            return true;
    return false;
}

static bool is_candidate(const char *folder, const char *name, bool as_index) {
    cs_path path;
    if (name[0] == '.' || is_trainers(name))
        return false;
    if (as_index)
        return is_index(name);
    return has_suffix(name, "") &&
           (cs_torch_is_standard(name) ||
            (cs_path_join(&path, folder, name) == CS_OK && cs_torch_recognises(path.text)));
}

bool cs_is_torch(const char *path) {
    if (!cs_path_is_folder(path))
        return is_index(cs_path_name(path)) || cs_torch_recognises(path);
    cs_names entries;
    bool found = false;
    if (cs_folder_list(&entries, path) == CS_OK && !cs_has_safetensors(&entries))
        for (size_t i = 0; !found && i < entries.count; i++)
            found = is_candidate(path, entries.items[i], true) ||
                    is_candidate(path, entries.items[i], false);
    cs_names_free(&entries);
    return found;
}

static cs_status choose_standard(cs_path *chosen, const char *folder, const cs_names *entries) {
    for (size_t i = 0; !*chosen->text && i < CS_LENGTH(standard_names); i++) {
        const char *single = standard_names[i];
        cs_label index = cs_label_printf("%s" INDEX, single);
        if (cs_names_contain(entries, index.text))
            CS_TRY(cs_path_printf(chosen, "%s", index.text));
        else if (cs_names_contain(entries, single))
            CS_TRY(cs_path_printf(chosen, "%s", single));
        if (cs_names_contain(entries, index.text) && cs_names_contain(entries, single))
            return cs_refuse_ambiguity(folder, index.text, single);
    }
    return CS_OK;
}

static cs_status choose_only(cs_path *chosen, const char *folder, const cs_names *entries,
                             bool as_index) {
    for (size_t i = 0; i < entries->count; i++) {
        const char *name = entries->items[i];
        if (!is_candidate(folder, name, as_index))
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

static cs_status choose(cs_weight_files *weights, const char *folder, const cs_names *entries,
                        const cs_context *context) {
    cs_path chosen = {""};
    CS_TRY(choose_standard(&chosen, folder, entries));
    if (!*chosen.text)
        CS_TRY(choose_only(&chosen, folder, entries, true));
    if (!*chosen.text)
        CS_TRY(choose_only(&chosen, folder, entries, false));
    CS_TRY(cs_weight_files_find(weights, folder, chosen.text, context));
    return cs_weight_files_note_others(weights, folder, entries, context);
}

cs_status cs_torch_files_find(cs_weight_files *weights, const char *folder, const char *chosen,
                              const cs_context *context) {
    if (chosen)
        return cs_weight_files_find(weights, folder, chosen, context);
    *weights = (cs_weight_files){0};
    cs_names entries;
    CS_TRY(cs_folder_list(&entries, folder));
    cs_status status = choose(weights, folder, &entries, context);
    cs_names_free(&entries);
    return status;
}
