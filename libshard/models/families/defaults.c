/* The sizes that transformers gives a config which leaves them out, for the families that are most
 * used. They are apart from the settings because a family that is like another has other sizes. */
#include "models/families/blocks.h"

#include "base/memory.h"

#include <string.h>

#define SIZES(vocab, hidden, mlp, layers, heads)                                                   \
    "vocab_size ?= " #vocab, "hidden_size ?= " #hidden, "intermediate_size ?= " #mlp,              \
        "num_hidden_layers ?= " #layers, "num_attention_heads ?= " #heads
/* `key` is the last of the names under which the family's settings look for the number. */
#define EXPERT_COUNTS(key, all, active) #key " ?= " #all, "num_experts_per_tok ?= " #active
#define DELTA_NET                                                                                  \
    "linear_num_key_heads ?= 16", "linear_num_value_heads ?= 32", "linear_key_head_dim ?= 128",    \
        "linear_value_head_dim ?= 128"
#define SMALL_EXPERTS "moe_intermediate_size ?= 512", "shared_expert_intermediate_size ?= 512"

static const struct {
    const char *model_type;
    const char *const *sizes;
} defaults[] = {
    {"deepseek_v3",
     SET(SIZES(129280, 7168, 18432, 61, 128), EXPERT_COUNTS(n_routed_experts, 256, 8),
         "moe_intermediate_size ?= 2048", "n_shared_experts ?= 1", "kv_lora_rank ?= 512",
         "qk_nope_head_dim ?= 128", "qk_rope_head_dim ?= 64", "v_head_dim ?= 128")},
    {"gemma2", SET(SIZES(256000, 2304, 9216, 26, 8))},
    {"gemma3_text", SET(SIZES(262208, 2304, 9216, 26, 8))},
    {"glm4", SET(SIZES(151552, 4096, 13696, 40, 32))},
    {"glm4_moe", SET(SIZES(151552, 4096, 10944, 46, 96), EXPERT_COUNTS(n_routed_experts, 128, 8),
                     "moe_intermediate_size ?= 1408", "n_shared_experts ?= 1")},
    {"gpt_oss", SET(SIZES(201088, 2880, 2880, 36, 64), EXPERT_COUNTS(num_local_experts, 128, 4))},
    {"granite", SET(SIZES(32000, 4096, 11008, 32, 32))},
    {"llama4_text", SET(SIZES(202048, 5120, 8192, 48, 40), EXPERT_COUNTS(num_local_experts, 16, 1),
                        "intermediate_size_mlp ?= 16384")},
    {"mistral", SET(SIZES(32000, 4096, 14336, 32, 32))},
    {"mistral3", SET(SIZES(131072, 5120, 32768, 40, 32), "head_dim ?= 128")},
    {"mixtral", SET(SIZES(32000, 4096, 14336, 32, 32), EXPERT_COUNTS(num_local_experts, 8, 2))},
    {"olmo2", SET(SIZES(50304, 4096, 11008, 32, 32))},
    {"olmo3", SET(SIZES(50304, 4096, 11008, 32, 32))},
    {"qwen2_5_vl_text", SET(SIZES(152064, 8192, 29568, 80, 64))},
    {"qwen3_5_moe_text", SET("vocab_size ?= 248320", "hidden_size ?= 2048",
                             "num_hidden_layers ?= 40", "num_attention_heads ?= 16",
                             EXPERT_COUNTS(num_experts, 256, 8), SMALL_EXPERTS, DELTA_NET)},
    {"qwen3_5_text", SET(SIZES(248320, 4096, 12288, 32, 16), DELTA_NET)},
    {"qwen3_moe", SET(SIZES(151936, 2048, 6144, 24, 32), EXPERT_COUNTS(num_experts, 128, 8),
                      "moe_intermediate_size ?= 768")},
    {"qwen3_next", SET(SIZES(151936, 2048, 5632, 48, 16), EXPERT_COUNTS(num_experts, 512, 10),
                       SMALL_EXPERTS, DELTA_NET)},
    {"qwen3_vl_moe_text", SET(SIZES(151936, 2048, 5632, 24, 16), EXPERT_COUNTS(num_experts, 60, 4),
                              "moe_intermediate_size ?= 1408")},
    {"qwen3_vl_text", SET(SIZES(151936, 4096, 22016, 32, 32))},
    {"smollm3", SET(SIZES(128256, 2048, 11008, 36, 16))},
};

const char *const *cs_family_default_sizes(const cs_family *family) {
    for (size_t i = 0; i < CS_LENGTH(defaults); i++)
        if (strcmp(family->model_type, defaults[i].model_type) == 0)
            return defaults[i].sizes;
    return NULL;
}
