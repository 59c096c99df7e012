#include "models/quantization.h"

#include "base/path.h"

#include <string.h>

/* Only "quantization_config" always means it. compressed-tensors once wrote "compression_config",
 * and MLX and Mistral write "quantization", but models use those words for other things too. */
bool cs_declares_quantization(const char *key, const cJSON *value) {
    static const char *const signs[] = {
        "quant_method",   "quant_algo",      "bits", "config_groups",
        "qformat_weight", "sparsity_config", NULL};
    if (!key || !cJSON_IsObject(value))
        return false;
    bool is_ambiguous = cs_is_among(key, CS_WORDS("compression_config", "quantization"));
    for (const cJSON *member = value->child; member && is_ambiguous; member = member->next)
        if (cs_is_among(member->string, signs))
            return true;
    return strcmp(key, "quantization_config") == 0;
}

/* Those of AutoGPTQ, AutoAWQ, AutoRound and NVIDIA's Model Optimizer. */
bool cs_is_quantization_file(const char *name) {
    return cs_is_among(name, CS_WORDS("quantize_config.json", "quant_config.json",
                                      "quantization_config.json", "hf_quant_config.json"));
}

static void add_block(cs_quantization *self, cs_scale_block block) {
    for (int i = 0; i < self->block_count; i++)
        if (self->blocks[i].rows == block.rows && self->blocks[i].columns == block.columns)
            return;
    if (block.rows > 0 && block.columns > 0 && self->block_count < CS_MAX_SCALE_BLOCKS)
        self->blocks[self->block_count++] = block;
}

static int64_t count_or_zero(const cJSON *item) {
    int64_t count;
    return cs_json_count(item, &count) ? count : 0;
}

static cs_scale_block read_block(const cJSON *pair) {
    return (cs_scale_block){count_or_zero(cJSON_GetArrayItem(pair, 0)),
                            count_or_zero(cJSON_GetArrayItem(pair, 1))};
}

/* compressed-tensors folds a transform at these two locations into the stored weight. At any other,
 * the loader applies it to activations. */
static bool has_online_transform(const cJSON *transforms) {
    static const char *const folded[] = {"weight_input", "weight_output", NULL};
    const cJSON *scheme, *use;
    cJSON_ArrayForEach (scheme, cs_json_get(transforms, "config_groups")) {
        cJSON_ArrayForEach (use, cs_json_get(scheme, "apply")) {
            if (!cs_is_among(cs_json_string(cs_json_get(use, "location")), folded))
                return true;
        }
    }
    return false;
}

void cs_quantization_declare(cs_quantization *quantization, const cJSON *settings) {
    const char *method = cs_json_string(cs_json_get(settings, "quant_method"));
    quantization->is_declared = true;
    quantization->has_other_method |=
        method &&
        !cs_is_among(method, CS_WORDS("fp8", "fbgemm_fp8", "compressed-tensors", "mxfp4"));
    quantization->acts_at_run_time |=
        has_online_transform(cs_json_get(settings, "transform_config")) ||
        cJSON_GetArraySize(cs_json_get(settings, "moe_sparsity_config")) > 0;

    add_block(quantization, read_block(cs_json_get(settings, "weight_block_size")));
    const cJSON *group;
    cJSON_ArrayForEach (group, cs_json_get(settings, "config_groups")) {
        const cJSON *weights = cs_json_get(group, "weights");
        add_block(quantization, read_block(cs_json_get(weights, "block_structure")));
        add_block(quantization,
                  (cs_scale_block){1, count_or_zero(cs_json_get(weights, "group_size"))});
    }
}

void cs_quantization_read_config(cs_quantization *quantization, const cJSON *config) {
    const cJSON *member;
    cJSON_ArrayForEach (member, config) {
        if (cs_declares_quantization(member->string, member))
            cs_quantization_declare(quantization, member);
        else if (cJSON_IsObject(member))
            cs_quantization_read_config(quantization, member);
    }
}

bool cs_is_packed_weight(const cs_tensor *tensor) {
    /* Those of GPTQ and AWQ, compressed-tensors, HQQ and bitsandbytes. */
    const char *leaf = cs_leaf_name(tensor->name);
    cs_dtype dtype = tensor->dtype[CS_WORKING];
    bool is_integer = !cs_dtype_is_castable(dtype) && !cs_dtype_is_quantized_float(dtype) &&
                      dtype != CS_BOOL && dtype != CS_C64;
    return cs_is_among(leaf, CS_WORDS("qweight", "weight_packed", "W_q", "quant_map")) ||
           (is_integer && strcmp(leaf, "weight") == 0) ||
           (dtype == CS_U8 && cs_ends_with(leaf, "blocks")); /* MXFP4 */
}

bool cs_is_quantized_weight(const cs_tensor *tensor) {
    return cs_is_packed_weight(tensor) || (cs_dtype_is_quantized_float(tensor->dtype[CS_WORKING]) &&
                                           cs_ends_with(tensor->name, "weight"));
}

bool cs_find_respelled(size_t *index, const cs_catalog *catalog, const char *name,
                       const char *old_end, const char *new_end) {
    cs_path other;
    int stem = (int)strlen(name) - (int)strlen(old_end);
    return cs_ends_with(name, old_end) &&
           cs_path_printf(&other, "%.*s%s", stem, name, new_end) == CS_OK &&
           cs_catalog_find(catalog, other.text, index);
}
