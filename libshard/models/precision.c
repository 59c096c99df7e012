/* The tensors that a model keeps in fp32 when the rest is in 16 bits. Rounding a router's bias, for
 * one, sends most tokens to other experts. */
#include "models/model.h"

#include "base/memory.h"

#include <string.h>

/* A tensor matches a list if its name contains one of the words. */
#define WORDS CS_WORDS

/* A router's bias is small differences on a large value, in every model that has one. */
static const char *const *const in_any_model =
    WORDS("e_score_correction_bias", "expert_bias", "router_bias");

/* These follow transformers: `always` is its _keep_in_fp32_modules_strict and the parameters that
 * it creates in fp32, and `beside_fp16` its _keep_in_fp32_modules. Where files name a tensor
 * otherwise than transformers does in memory, both names are here. */
static const struct {
    const char *const *model_types, *const *always, *const *beside_fp16;
} table[] = {
    {WORDS("afmoe", "gpt_oss"), .beside_fp16 = WORDS("norm")},
    {WORDS("axk2", "deepseek_v32", "glm_moe_dsa"), .beside_fp16 = WORDS("indexer.weights_proj")},
    {WORDS("blip-2"), .beside_fp16 = WORDS("query_tokens", "qformer")},
    {WORDS("deepseek_v4"),
     WORDS("_hc.", "hc_head", "hc_attn", "hc_ffn", "sink", "position_bias", ".ape", "norm",
           ".gate.bias"),
     WORDS("compressor.kv_proj", "compressor.gate_proj", "indexer.kv_proj", "indexer.gate_proj",
           "compressor.wkv", "compressor.wgate", "weights_proj")},
    {WORDS("ernie4_5_moe", "ernie4_5_vl_moe", "ernie4_5_vl_moe_text", "ernie4_5_moe_vl"),
     .always = WORDS("gate.weight", "moe_statics")},
    {WORDS("esmfold2"),
     .always = WORDS("fourier", "norm.weight", "norm.bias", "norm_mix", "norm_start", "norm_single",
                     "boundaries", "distogram_head")},
    {WORDS("glm5_next", "glm5_next_text"), .always = WORDS("conv1d", "dt_bias", "A_log")},
    {WORDS("granite_speech5_ctc", "granite_speech5_encoder"), .always = WORDS("conv.norm")},
    {WORDS("hy_v4"),
     .always = WORDS("fn", "scale", "base", "weights_proj", "k_norm", "sink", "lm_head")},
    {WORDS("inkling_mm_model", "inkling_text"), .always = WORDS("_sconv", "mlp.gate.bias")},
    {WORDS("instructblip", "instructblipvideo"), .beside_fp16 = WORDS("query_tokens")},
    {WORDS("kyutai_speech_to_text"), .always = WORDS("codec_model")},
    {WORDS("longcat_flash"), .beside_fp16 = WORDS("classifier.weight")},
    {WORDS("olmo_hybrid", "zamba"), .always = WORDS("A_log")},
    {WORDS("openai_privacy_filter"), .always = WORDS("sinks")},
    {WORDS("rwkv"), .beside_fp16 = WORDS("time_decay", "time_first")},
    {WORDS("slanext"), .always = WORDS("structure_attention_cell", "structure_generator")},
    {WORDS("t5", "mt5", "umt5", "udop", "pop2piano"), .beside_fp16 = WORDS("wo")},
    {WORDS("voxtral"), .always = WORDS("embed_positions")},
};

_Static_assert(CS_LENGTH(table) <= 8 * sizeof(cs_fp32_rules), "each row needs a bit");

cs_fp32_rules cs_fp32_rules_of(const cJSON *config) {
    const char *type = cs_json_string(cs_json_get(config, "model_type"));
    cs_fp32_rules rules = 0;
    for (size_t row = 0; row < CS_LENGTH(table); row++)
        rules |= (cs_fp32_rules)cs_is_among(type, table[row].model_types) << row;
    const cJSON *part;
    cJSON_ArrayForEach (part, config)
        if (cJSON_IsObject(part))
            rules |= cs_fp32_rules_of(part);
    return rules;
}

static bool contains_any(const char *name, const char *const *words) {
    while (words && *words && !strstr(name, *words))
        words++;
    return words && *words;
}

bool cs_stays_in_fp32(cs_fp32_rules rules, const char *name, cs_dtype dtype) {
    for (size_t row = 0; row < CS_LENGTH(table); row++)
        if ((rules >> row & 1) && (contains_any(name, table[row].always) ||
                                   (dtype == CS_F16 && contains_any(name, table[row].beside_fp16))))
            return true;
    return contains_any(name, in_any_model);
}
