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
    if (!*matches || as_index || cs_torch_is_standard(name))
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
    for (size_t i = 0; i < CS_LENGTH(standard_names); i++)
        *matches |= cs_names_contain(entries, standard_names[i]);
    for (int as_index = 1; as_index >= 0; as_index--)
        for (size_t i = 0; !*matches && i < entries->count; i++)
            CS_TRY(probe_entry(matches, path, entries->items[i], as_index));
    return CS_OK;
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

static cs_status choose(cs_weight_files *weights, const char *folder, const cs_names *entries,
                        const cs_reading *reading) {
    cs_path chosen = {""};
    CS_TRY(choose_standard(&chosen, folder, entries));
    if (!*chosen.text)
        CS_TRY(choose_only(&chosen, folder, entries, true));
    if (!*chosen.text)
        CS_TRY(choose_only(&chosen, folder, entries, false));
    CS_TRY(cs_weight_files_find(weights, folder, chosen.text, reading));
    return cs_weight_files_note_others(weights, folder, entries, reading);
}

cs_status cs_torch_files_find(cs_weight_files *weights, const char *folder, const char *chosen,
                              const cs_reading *reading) {
    if (chosen)
        return cs_weight_files_find(weights, folder, chosen, reading);
    *weights = (cs_weight_files){0};
    cs_names entries;
    CS_TRY(cs_folder_list(&entries, folder));
    cs_status status = choose(weights, folder, &entries, reading);
    cs_names_free(&entries);
    return status;
}
