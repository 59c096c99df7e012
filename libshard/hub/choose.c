/* Which of a model's files to fetch: many have their weights in several formats. */
#include "hub/repository.h"

#include "base/memory.h"
#include "tensor/format.h"

#include <string.h>

/* Well above any tokenizer. What is larger tends to be weights in a format not known here. */
#define LARGEST_SIDE_FILE (64 * CS_MIB)

/* Most preferred first. Each may have an index in its place. */
static const char *const model_names[] = {
    "model.safetensors", "diffusion_pytorch_model.safetensors", "model.csz",
    "pytorch_model.bin", "diffusion_pytorch_model.bin",         NULL};
static const char *const adapter_names[] = {"adapter_model.safetensors", "adapter_model.csz",
                                            "adapter_model.bin", NULL};

static bool is_hidden(const char *name) {
    return name[0] == '.' || strstr(name, "/.");
}

/* As in a local source, a folder of side files has neither weights nor folders in it. */
static bool is_side_file(const cs_repository *self, const cs_hub_file *file) {
    size_t prefix = (size_t)(cs_path_name(file->name) - file->name);
    if (is_hidden(file->name) || cs_format_claims(file->name) || file->size > LARGEST_SIDE_FILE ||
        strchr(file->name, '/') != strrchr(file->name, '/'))
        return false;
    for (size_t i = 0; prefix > 0 && i < self->count; i++) {
        const char *other = self->files[i].name;
        if (strncmp(other, file->name, prefix) == 0 &&
            (strchr(other + prefix, '/') || cs_format_claims(other + prefix)))
            return false;
    }
    return true;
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

cs_hub_file *cs_choose_files(cs_repository *repository, cs_hub_want want) {
    for (size_t i = 0; i < repository->count; i++)
        repository->files[i].is_wanted = is_side_file(repository, &repository->files[i]);
    if (want == CS_HUB_SIDE_FILES)
        return NULL;
    cs_hub_file *standard = want == CS_HUB_MODEL ? find_standard(repository, model_names) : NULL;
    if (!standard)
        standard = find_standard(repository, adapter_names);
    if (standard)
        want_weights(standard);
    else if (want == CS_HUB_MODEL && cs_listing_find(repository, "coloshard.json"))
        want_all(repository, is_any);
    else if (want == CS_HUB_MODEL && !want_all(repository, is_safetensors))
        want_all(repository, is_pickle);
    return standard && cs_is_json_name(standard->name) ? standard : NULL;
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
