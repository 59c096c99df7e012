/* The folder that Megatron's --save and --load name. */
#include "megatron/megatron.h"

#include "storage/file.h"

#include <string.h>

#define ITERATION "iter_[0-9][0-9][0-9][0-9][0-9][0-9]+([0-9])"
#define MAX_TRACKER 64

static bool has(const char *folder, const char *name) {
    cs_path path;
    return cs_path_join(&path, folder, name) == CS_OK && cs_path_exists(path.text);
}

static bool is_saved(const char *root, const char *name) {
    static const char *const signs[] = {CS_MEGATRON_BACKEND, "mp_rank_00", "mp_rank_00_000",
                                        "mp_rank_00_000_000"};
    cs_path folder;
    if (!cs_name_matches("@(" ITERATION "|" CS_MEGATRON_RELEASE ")", name) ||
        cs_path_join(&folder, root, name) != CS_OK)
        return false;
    for (size_t i = 0; i < CS_LENGTH(signs); i++)
        if (has(folder.text, signs[i]))
            return true;
    return false;
}

/* A release counts only where there is no iteration, since training starts from one. */
static const char *last_saved(const cs_probed *root) {
    const char *last = NULL;
    for (size_t i = 0; i < root->entries.count; i++) {
        const char *name = root->entries.items[i];
        if (is_saved(root->path, name) && !(last && strcmp(name, CS_MEGATRON_RELEASE) == 0))
            last = name;
    }
    return last;
}

cs_status cs_megatron_probe_root(bool *matches, const cs_probed *probed) {
    *matches = probed->weights.count == 0 &&
               (cs_names_contain(&probed->entries, CS_MEGATRON_TRACKER) || last_saved(probed));
    /* verl's runs have a tracker of the same name. */
    for (size_t i = 0; i < probed->entries.count; i++)
        *matches &= !cs_starts_with(probed->entries.items[i], "global_step_");
    return CS_OK;
}

static cs_status read_tracker(cs_label *name, const char *path) {
    CS_SCOPED_FILE file = {0};
    char text[MAX_TRACKER + 1] = "";
    CS_TRY(cs_file_open(&file, path));
    CS_TRY(cs_file_read(&file, 0, text, CS_MIN(file.size, MAX_TRACKER)));
    text[strcspn(text, " \r\n")] = '\0';
    if (!cs_name_matches("@(+([0-9])|" CS_MEGATRON_RELEASE ")", text))
        return cs_fail(CS_DAMAGED,
                       "%s: it holds neither a number nor \"release\"; name an iteration's folder",
                       path);
    *name = strcmp(text, CS_MEGATRON_RELEASE) == 0
                ? cs_label_printf("%s", text)
                : cs_label_printf("iter_%07llu", strtoull(text, NULL, 10));
    return CS_OK;
}

cs_status cs_megatron_find_iteration(cs_path *folder, const cs_probed *root) {
    if (!cs_names_contain(&root->entries, CS_MEGATRON_TRACKER))
        return cs_path_join(folder, root->path, last_saved(root));
    cs_path tracker;
    cs_label name;
    CS_TRY(cs_path_join(&tracker, root->path, CS_MEGATRON_TRACKER));
    CS_TRY(read_tracker(&name, tracker.text));
    if (!cs_names_contain(&root->entries, name.text))
        return cs_fail(CS_DAMAGED,
                       "%s: it names %s, which is not there; copy that folder, or name another "
                       "iteration's",
                       tracker.text, name.text);
    return cs_path_join(folder, root->path, name.text);
}

cs_status cs_megatron_locate(cs_contents *contents, const char *folder) {
    cs_path root;
    CS_TRY(cs_path_parent(&root, folder));
    bool is_in_root = !has(folder, CS_CONFIG_NAME) && has(root.text, CS_CONFIG_NAME) &&
                      has(root.text, CS_MEGATRON_TRACKER);
    return cs_contents_locate(contents, folder, is_in_root ? root.text : folder);
}
