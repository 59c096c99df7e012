/* A trainer's state dict is read whatever its names are, so it can be inspected, verified and
 * compared. It becomes a model only if its tensors are those that transformers saves. */
#include "plan/plan.h"

#include "base/memory.h"
#include "dialect/dialect.h"
#include "models/inventory.h"
#include "storage/text_file.h"
#include "transform/lora_config.h"

/* transformers 5 stacks every model's experts in memory, but saves only these that way. */
static bool saves_experts_stacked(const char *config_path) {
    static const char *const types[] = {"gpt_oss", "inkling",        "mistral4",
                                        "zaya",    "qwen3_5_moe",    "openai_privacy_filter",
                                        "llama4",  "granitemoe_swa", "hy_v4"};
    cJSON *config;
    if (!config_path || cs_json_load_object(&config, config_path) != CS_OK)
        return false;
    const char *type = cs_json_string(cs_json_get(config, "model_type"));
    bool is_stacked = false;
    for (size_t i = 0; type && i < CS_LENGTH(types); i++)
        is_stacked |= cs_starts_with(type, types[i]);
    cJSON_Delete(config);
    return is_stacked;
}

static cs_status check_names(const cs_checkpoint *source) {
    const cs_contents *contents = &source->contents;
    const char *name;
    const cs_dialect *dialect = cs_dialect_find(&name, contents);
    if (dialect && !dialect->translate)
        return cs_fail(CS_UNSUPPORTED,
                       "%s: it has %s, such as %s, which are not translated to transformers'; %s",
                       contents->path, dialect->form, name, dialect->remedy);
    name = contents->has_trainers_names
               ? cs_catalog_match(&contents->catalog, "*.experts.gate_up_proj")
               : NULL;
    const char *config = cs_side_files_config(&source->side_files);
    if (!name || saves_experts_stacked(config))
        return CS_OK;
    return cs_fail(CS_UNSUPPORTED,
                   "%s: its experts are stacked as transformers 5 has them in memory, in %s, and "
                   "are not translated to the Hub's form; load it into the model and call "
                   "save_pretrained%s",
                   contents->path, name,
                   config ? ""
                          : CS_NAME_OPTIONS(
                                ", or pass {base} if the model is published with stacked experts"));
}

static cs_status check_frozen(const cs_checkpoint *source) {
    const cs_contents *contents = &source->contents;
    const cs_model *model = &source->model;
    if (model->family &&
        cs_inventory_check(&contents->catalog, model, contents->path, NULL) == CS_OK)
        return CS_OK;
    bool has_adapter = cs_catalog_match(&contents->catalog, "*.lora_A.*") != NULL;
    return cs_fail(
        CS_UNSUPPORTED,
        "%s: DeepSpeed saved it with exclude_frozen_parameters, so it has only the "
        "weights that were trained; %s",
        contents->path,
        CS_NAME_OPTIONS(
            has_adapter ? "merge the original model with {lora} and the folder that has "
                          "this run's " CS_LORA_CONFIG_NAME
            : model->family
                ? "save it again without that setting"
                : "save it again without that setting, or pass {base} if none were frozen"));
}

cs_status cs_plan_check_dialect(const cs_checkpoint *source, const cs_plan_options *options) {
    /* Mistral publishes its own names in safetensors files too, beside transformers' config. */
    const cs_outline *outline = &source->model.outline;
    bool is_for_transformers = *outline->model_type && !outline->has_custom_code;
    if (!(source->contents.has_trainers_names || is_for_transformers) ||
        options->select.count > 0 || options->rename.count > 0)
        return CS_OK;
    CS_TRY(check_names(source));
    return source->contents.omits_frozen ? check_frozen(source) : CS_OK;
}
