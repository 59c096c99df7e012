/* The table of formats, and telling them apart. */
#include "formats.h"

#include "base/context.h"
#include "base/memory.h"
#include "dcp/dcp.h"
#include "deepspeed/deepspeed.h"
#include "folder/run.h"
#include "foreign.h"
#include "hdf5/format.h"
#include "huggingface/huggingface.h"
#include "safetensors/header.h"
#include "sharded/sharded.h"
#include "storage/text_file.h"
#include "torch/torch.h"

#include <string.h>
#include <sys/stat.h>

static bool is_sharded(const char *path) {
    cs_path manifest;
    if (!cs_path_is_folder(path))
        return strcmp(cs_path_name(path), CS_MANIFEST_NAME) == 0;
    return cs_path_join(&manifest, path, CS_MANIFEST_NAME) == CS_OK &&
           cs_path_exists(manifest.text);
}

static bool is_config_file(const char *path) {
    cJSON *json;
    if (!cs_is_json_name(path) || cs_json_load_object(&json, path) != CS_OK)
        return false;
    bool is_config = !cs_json_get(json, "weight_map");
    cJSON_Delete(json);
    return is_config;
}

static bool lacks_weights(const char *folder, const char *needed_name) {
    cs_names entries;
    bool lacks = cs_folder_list(&entries, folder) == CS_OK &&
                 (!needed_name || cs_names_contain(&entries, needed_name));
    for (size_t i = 0; i < entries.count; i++)
        lacks &= !cs_format_claims(entries.items[i]);
    cs_names_free(&entries);
    return lacks;
}

static bool is_config(const char *path) {
    return cs_path_is_folder(path) ? lacks_weights(path, CS_CONFIG_NAME) : is_config_file(path);
}

/* Whatever else lies there, such as an earlier export, is not what the folder stands for. */
static bool is_run(const char *path) {
    return cs_run_latest(path, INT64_MAX) != CS_NO_STEP;
}

static bool is_other_trainers_run(const char *path) {
    return cs_run_latest_by_name(path, INT64_MAX) != CS_NO_STEP && lacks_weights(path, NULL);
}

static cs_status open_run(cs_contents *contents, const char *path, const cs_reading *reading) {
    cs_path step;
    CS_TRY(cs_run_step_path(&step, path,
                            is_run(path) ? cs_run_latest(path, INT64_MAX)
                                         : cs_run_latest_by_name(path, INT64_MAX)));
    cs_note(reading->context, "using %s, the run's last step", step.text);
    return cs_format_open(contents, step.text, reading);
}

/* ColossalAI's examples save the model in this folder, beside one for the optimizer. */
#define COLOSSALAI_MODEL "modeling"

static bool is_colossalai(const char *path) {
    cs_path model;
    return cs_path_join(&model, path, COLOSSALAI_MODEL) == CS_OK && cs_path_is_folder(model.text) &&
           lacks_weights(path, NULL) && !lacks_weights(model.text, NULL);
}

static cs_status open_colossalai(cs_contents *contents, const char *path,
                                 const cs_reading *reading) {
    cs_path model;
    CS_TRY(cs_path_join(&model, path, COLOSSALAI_MODEL));
    cs_note(reading->context, "using %s, the model of this ColossalAI checkpoint", model.text);
    return cs_format_open(contents, model.text, reading);
}

static cs_status open_config(cs_contents *contents, const char *path, const cs_reading *reading) {
    (void)reading;
    cs_path config;
    CS_TRY(cs_path_is_folder(path) ? cs_path_join(&config, path, CS_CONFIG_NAME)
                                   : cs_path_printf(&config, "%s", path));
    contents->format = "config";
    return cs_copy_string(&contents->path, config.text);
}

/* The first that recognises a path reads it. The last takes anything, and says what it is not. */
static const struct {
    bool (*recognises)(const char *path);
    cs_status (*open)(cs_contents *contents, const char *path, const cs_reading *reading);
} readers[] = {
    {is_run, open_run},
    {is_sharded, cs_sharded_open},
    {cs_deepspeed_recognises, cs_deepspeed_open}, /* its files are torch.save's too */
    {cs_is_dcp, cs_dcp_open},
    {cs_is_dcp_safetensors, cs_dcp_safetensors_open},
    {cs_is_torch, cs_torch_open},
    {is_other_trainers_run, open_run},
    {is_colossalai, open_colossalai},
    {is_config, open_config},
    {cs_hdf5_recognises, cs_hdf5_open},
    {NULL, cs_huggingface_open},
};

cs_status cs_format_open(cs_contents *contents, const char *path, const cs_reading *reading) {
    CS_TRY(cs_path_require(&(cs_stat){0}, path));
    cs_file_recall_failure(); /* forgets earlier work's */
    CS_TRY(cs_refuse_foreign(path));
    size_t i = 0;
    while (readers[i].recognises && !readers[i].recognises(path))
        i++;
    CS_TRY(cs_file_recall_failure());
    CS_TRY(readers[i].open(contents, path, reading));
    if (reading->entry && !cs_is_state(contents->store))
        return cs_fail(CS_INVALID,
                       "%s: only torch.save files and distributed checkpoints have entries to "
                       "choose from; --select takes tensors by name",
                       path);
    /* A reader, too, looks into files to choose among them. */
    return reading->problems ? CS_OK : cs_file_recall_failure();
}

cs_status cs_format_create(cs_store **store, const cs_catalog *catalog, const char *folder,
                           cs_ranks ranks) {
    *store = NULL;
    return catalog->layout == CS_UNSHARDED ? cs_huggingface_create(store, catalog, folder)
                                           : cs_sharded_create(store, catalog, folder, ranks);
}

cs_status cs_format_read_manifest(cs_catalog *catalog, const char *folder) {
    cs_path path;
    uint32_t id;
    CS_TRY(cs_path_join(&path, folder, CS_MANIFEST_NAME));
    return cs_manifest_read(catalog, &id, path.text);
}

bool cs_format_claims(const char *name) {
    static const char *const suffixes[] = {".bin",  ".pt",     ".pth",       ".ckpt",   ".distcp",
                                           ".h5",   ".hdf5",   ".msgpack",   ".ot",     ".gguf",
                                           ".onnx", ".tflite", ".onnx_data", ".mlmodel"};
    for (size_t i = 0; i < CS_LENGTH(suffixes); i++)
        if (cs_ends_with(name, suffixes[i]))
            return true;
    bool is_index = strstr(name, ".index.") && cs_is_json_name(name);
    return is_index || cs_is_tensor_file_name(name) || cs_is_sharded_name(name) ||
           cs_deepspeed_claims(name);
}
