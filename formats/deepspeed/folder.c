#include "deepspeed/folder.h"

#include "base/context.h"
#include "base/input_limits.h"
#include "base/memory.h"
#include "deepspeed/deepspeed.h"
#include "storage/file.h"

#include <fnmatch.h>
#include <string.h>

#define RANK_MARK "zero_pp_rank_"
#define BF16_MARK "bf16_"
#define STATES "*mp_rank_*_states.pt"

static const char *const pointers[] = {"latest", "latest_universal"};

/* The first pattern that any name matches decides. */
static const struct {
    const char *pattern, *kind, *remedy;
} refusals[] = {
    {"zero", "a DeepSpeed universal checkpoint", "use the ZeRO checkpoint that it was made from"},
    {"offloaded_tensors", "a DeepSpeed checkpoint offloaded to NVMe",
     "save it again without NVMe offload"},
    {"*expert_*_model_states.pt", "a DeepSpeed mixture of experts (MoE)",
     "export it with DeepSpeed"},
    {"layer_*_states.pt", "a DeepSpeed checkpoint split by pipeline parallelism",
     "export it with its own trainer"},
    {"*mp_rank_01_*_states.pt",
     "a DeepSpeed checkpoint split by model parallelism (AutoTP or Megatron)",
     "export it with its own trainer"},
};

static const char *first_match(const cs_names *names, const char *pattern) {
    for (size_t i = 0; i < names->count; i++)
        if (fnmatch(pattern, names->items[i], FNM_PERIOD) == 0)
            return names->items[i];
    return NULL;
}

static cs_status find_states(bool *found, const char *folder) {
    cs_names entries = {0};
    cs_status status = cs_path_is_folder(folder) ? cs_folder_list(&entries, folder) : CS_OK;
    *found = first_match(&entries, STATES);
    cs_names_free(&entries);
    return status;
}

static bool find_pointer(cs_path *pointer, const char *folder) {
    for (size_t i = 0; i < CS_LENGTH(pointers); i++)
        if (cs_path_join(pointer, folder, pointers[i]) == CS_OK && cs_path_exists(pointer->text) &&
            !cs_path_is_folder(pointer->text))
            return true;
    return false;
}

static cs_status follow(cs_path *tag, const char *folder, const char *pointer) {
    cs_text content = {0};
    cs_status status = cs_file_load(&content, pointer, NAME_MAX + 2);
    if (status == CS_OK)
        content.data[strcspn(content.data, "\r\n")] = '\0';
    if (status == CS_OK && !cs_is_entry_name(content.data))
        status = cs_fail(CS_DAMAGED, "%s: it does not name a folder beside it", pointer);
    if (status == CS_OK)
        status = cs_path_printf(tag, "%s/%s", folder, content.data);
    cs_text_free(&content);
    CS_TRY(status);
    bool has_states;
    CS_TRY(find_states(&has_states, tag->text));
    if (!has_states)
        return cs_fail(CS_DAMAGED,
                       "%s names %s, which is missing or has no DeepSpeed states; name a tag's "
                       "folder instead",
                       pointer, tag->text);
    return CS_OK;
}

/* An exported model often keeps `latest` after the tags have been deleted. */
cs_status cs_deepspeed_probe(bool *matches, const cs_probed *probed) {
    cs_path pointer, tag;
    *matches = first_match(&probed->entries, STATES);
    if (*matches || !find_pointer(&pointer, probed->path))
        return CS_OK;
    bool has_other_weights = false;
    for (size_t i = 0; i < probed->weights.count; i++)
        has_other_weights |= !cs_name_matches(CS_DEEPSPEED_FILES, probed->weights.items[i]);
    cs_status status = follow(&tag, probed->path, pointer.text);
    *matches = status == CS_OK || !has_other_weights;
    return cs_unless_damaged(status);
}

static cs_status count_ranks(cs_zero_folder *folder, const cs_names *entries) {
    for (size_t i = 0; i < entries->count; i++) {
        const char *name = entries->items[i];
        const char *prefix = cs_starts_with(name, BF16_MARK) ? BF16_MARK : "";
        if (fnmatch(RANK_MARK "[0-9]*_mp_rank_00_optim_states.pt", name + strlen(prefix), 0) != 0)
            continue;
        long rank = strtol(name + strlen(prefix) + strlen(RANK_MARK), NULL, 10);
        if (rank >= CS_MAX_RANKS) {
            cs_set_error(CS_PAST_LIMIT("ranks", CS_MAX_RANKS));
            return cs_blame(CS_DAMAGED, "%s/%s", folder->path.text, name);
        }
        if (folder->prefix && strcmp(folder->prefix, prefix) != 0)
            return cs_fail(CS_DAMAGED,
                           "%s: %s and the other optimizer states are from different runs; copy "
                           "the checkpoint again into an empty folder",
                           folder->path.text, name);
        folder->prefix = prefix;
        folder->ranks = CS_MAX(folder->ranks, (int)rank + 1);
    }
    return CS_OK;
}

static cs_status check_kind(const char *folder, const cs_names *entries) {
    for (size_t i = 0; i < CS_LENGTH(refusals); i++) {
        const char *name = first_match(entries, refusals[i].pattern);
        if (name)
            return cs_fail(CS_UNSUPPORTED, "%s: it has %s, so it is %s, which is not read; %s",
                           folder, name, refusals[i].kind, refusals[i].remedy);
    }
    return CS_OK;
}

cs_status cs_zero_folder_find(cs_zero_folder *folder, const char *path, const cs_context *context) {
    *folder = (cs_zero_folder){0};
    cs_path pointer;
    bool has_states;
    CS_TRY(find_states(&has_states, path));
    if (has_states || !find_pointer(&pointer, path)) {
        CS_TRY(cs_path_printf(&folder->path, "%s", path));
    } else {
        CS_TRY(follow(&folder->path, path, pointer.text));
        cs_note(context, "using %s, DeepSpeed's latest tag", folder->path.text);
    }
    cs_names entries;
    cs_status status = cs_folder_list(&entries, folder->path.text);
    if (status == CS_OK)
        status = check_kind(folder->path.text, &entries);
    if (status == CS_OK)
        status = count_ranks(folder, &entries);
    cs_names_free(&entries);
    return status;
}

cs_status cs_zero_optimizer_path(cs_path *path, const cs_zero_folder *folder, int rank) {
    return cs_path_printf(path, "%s/%s" RANK_MARK "%d_mp_rank_00_optim_states.pt",
                          folder->path.text, folder->prefix, rank);
}

cs_status cs_zero_model_path(cs_path *path, const cs_zero_folder *folder, int stage, int rank) {
    if (stage < 3)
        return cs_path_join(path, folder->path.text, "mp_rank_00_model_states.pt");
    return cs_path_printf(path, "%s/" RANK_MARK "%d_mp_rank_00_model_states.pt", folder->path.text,
                          rank);
}
