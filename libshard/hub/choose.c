/* Which of a model's files to fetch: many have their weights in several formats. */
#include "hub/repository.h"

#include "base/memory.h"
#include "formats.h"
#include "storage/text_file.h"

#include <string.h>

/* Most preferred first. Each may have an index in its place. */
static const char *const model_names[] = {
    "model.safetensors", "diffusion_pytorch_model.safetensors", "model.csz",
    "pytorch_model.bin", "diffusion_pytorch_model.bin",         NULL};
static const char *const adapter_names[] = {"adapter_model.safetensors", "adapter_model.csz",
                                            "adapter_model.bin", NULL};

static bool is_hidden(const char *name) {
    return name[0] == '.' || strstr(name, "/.");
}

static void want_weights(cs_hub_file *file) {
    file->is_wanted = file->is_weights = true;
}

static cs_hub_file *find_standard(const cs_repository *self, const char *const *names) {
    cs_hub_file *found = NULL;
    for (; !found && *names; names++)
        if (!(found = cs_listing_find(self, cs_label_printf("%s.index.json", *names).text)))
            found = cs_listing_find(self, *names);
    return found;
}

static bool is_any(const char *name) {
    return cs_format_claims(cs_path_name(name));
}

static bool is_safetensors(const char *name) {
    return !strchr(name, '/') && (cs_is_tensor_file_name(name) || strstr(name, ".safetensors."));
}

static bool is_pickle(const char *name) {
    return !strchr(name, '/') &&
           (cs_ends_with(name, ".pt") || cs_ends_with(name, ".pth") || cs_ends_with(name, ".ckpt"));
}

static bool want_all(cs_repository *self, bool (*is_of_kind)(const char *name)) {
    bool found = false;
    for (size_t i = 0; i < self->count; i++)
        if (!is_hidden(self->files[i].name) && is_of_kind(self->files[i].name)) {
            want_weights(&self->files[i]);
            found = true;
        }
    return found;
}

cs_hub_file *cs_choose_weights(cs_repository *repository, cs_hub_want want) {
    if (want == CS_HUB_SIDE_FILES)
        return NULL;
    cs_hub_file *standard = want == CS_HUB_MODEL ? find_standard(repository, model_names) : NULL;
    if (!standard)
        standard = find_standard(repository, adapter_names);
    if (standard)
        want_weights(standard);
    else if (want == CS_HUB_MODEL && cs_listing_find(repository, CS_MANIFEST_NAME))
        want_all(repository, is_any);
    else if (want == CS_HUB_MODEL && !want_all(repository, is_safetensors))
        want_all(repository, is_pickle);
    return standard && cs_is_json_name(standard->name) ? standard : NULL;
}

static cs_status list_with_paths(cs_side_files *files, const cs_repository *self,
                                 const char *view_folder) {
    for (const cs_hub_file *file = self->files; file < self->files + self->count; file++) {
        cs_path path = {""};
        if (cs_snapshot_has(self, file))
            CS_TRY(cs_snapshot_path(&path, self, file->name));
        else if (view_folder && file->is_wanted)
            CS_TRY(cs_path_join(&path, view_folder, file->name));
        CS_TRY(cs_names_add(&files->names, file->name));
        CS_TRY(cs_names_add(&files->paths, path.text));
    }
    return CS_OK;
}

cs_status cs_choose_side_files(bool *found_more, cs_repository *repository,
                               const char *view_folder) {
    cs_side_files files = {0};
    cs_names own = {0};
    cs_status status = list_with_paths(&files, repository, view_folder);
    if (status == CS_OK)
        status = cs_model_files_choose(&own, &files);
    /* A sharded checkpoint keeps all the side files that it was written with. */
    bool is_sharded = cs_listing_find(repository, CS_MANIFEST_NAME) != NULL;
    *found_more = false;
    for (size_t i = 0; i < repository->count; i++) {
        cs_hub_file *file = &repository->files[i];
        bool is_own = cs_sorted_names_contain(&own, file->name) ||
                      (is_sharded && !is_hidden(file->name) && !is_any(file->name));
        *found_more |= is_own && !file->is_wanted;
        file->is_wanted |= is_own;
    }
    cs_names_free(&own);
    cs_side_files_free(&files);
    return status;
}

cs_status cs_choose_indexed(cs_repository *repository, const char *path) {
    cJSON *index;
    CS_TRY(cs_json_load_object(&index, path));
    const cJSON *map = cs_json_get(index, "weight_map");
    cs_status status = CS_OK;
    for (const cJSON *entry = map ? map->child : NULL; status == CS_OK && entry;
         entry = entry->next) {
        const char *name = cs_json_string(entry);
        cs_hub_file *file = name ? cs_listing_find(repository, name) : NULL;
        if (file)
            want_weights(file);
        else if (name)
            status = cs_fail(CS_DAMAGED, "it lacks %s, which its index names", name);
    }
    cJSON_Delete(index);
    return status;
}
