/* Language models with a vision tower. A tower is small beside its language model and its heads
 * need not suit the same tp, so every rank has it whole, unless transformers' own plan divides it.
 */
#include "models/families/blocks.h"

/* clang-format off */
#define LLAVA {"language_model.model.", "language_model.", ""}
#define FLAT {"model.", "", ""}
#define NESTED {"model.language_model.", "", "model."}
/* clang-format on */
#define MOVES_IN_MEMORY(...) .prefixes = {__VA_ARGS__, NESTED}, .memory_form = CS_OTHER_PREFIXES

#define TOWER(path, block, ...)                                                                    \
    USE(path, block,                                                                               \
        .settings = SET(__VA_ARGS__, "norm_start = 1",                                             \
                        "deviation = number(vision_config.initializer_range) or 0.02"))
#define BIASED(path, outputs, inputs) LINEAR(path, outputs, inputs, "1")

/* ---- Qwen ---- */

#define QWEN_TOWER(block, ...)                                                                     \
    TOWER("visual", block, __VA_ARGS__, "patch = vision_config.patch_size",                        \
          "channels = vision_config.in_channels or 3",                                             \
          "frames = vision_config.temporal_patch_size or 2",                                       \
          "merge = vision_config.spatial_merge_size or 2", "merged = width * merge * merge")
#define QWEN_PATCHES TENSOR("patch_embed.proj.weight", "width, channels, frames, patch, patch")
#define QWEN_BLOCKS(...)                                                                           \
    IN("blocks.{block}", NORM_OF("norm1", "width"), NORM_OF("norm2", "width"),                     \
       BIASED("attn.qkv", "3 * width", "width"), BIASED("attn.proj", "width", "width"),            \
       __VA_ARGS__)
#define QWEN2_MERGER                                                                               \
    IN("merger", NORM_OF("ln_q", "width"), BIASED("mlp.0", "merged", "merged"),                    \
       BIASED("mlp.2", "outputs", "merged"))
#define QWEN3_MERGER(path, norm_size)                                                              \
    IN(path, NORM_OF("norm", norm_size), BIASED("linear_fc1", "merged", "merged"),                 \
       BIASED("linear_fc2", "outputs", "merged"))

static const cs_node qwen2_vision[] = {
    QWEN_PATCHES,
    QWEN_BLOCKS(BIASED("mlp.fc1", "inner", "width"), BIASED("mlp.fc2", "width", "inner")),
    QWEN2_MERGER,
    {0},
};

static const cs_node qwen2_5_vision[] = {
    QWEN_PATCHES,
    QWEN_BLOCKS(BIASED("mlp.gate_proj", "inner", "width"), BIASED("mlp.up_proj", "inner", "width"),
                BIASED("mlp.down_proj", "width", "inner")),
    QWEN2_MERGER,
    {0},
};

static const cs_node qwen3_vision[] = {
    QWEN_PATCHES,
    TENSOR("patch_embed.proj.bias", "width"),
    TENSOR("pos_embed.weight", "vision_config.num_position_embeddings or 2304, width"),
    QWEN_BLOCKS(BIASED("mlp.linear_fc1", "inner", "width"),
                BIASED("mlp.linear_fc2", "width", "inner")),
    QWEN3_MERGER("merger", "width"),
    WITH(SET("blocks = deep_mergers"),
         IF("blocks", QWEN3_MERGER("deepstack_merger_list.{block}", "merged"))),
    {0},
};

static const cs_node qwen2_towers[] = {
    QWEN_TOWER(qwen2_vision, "width = vision_config.embed_dim or 1280",
               "inner = width * number(vision_config.mlp_ratio)", "vision_config.mlp_ratio ?= 4",
               "outputs = vision_config.hidden_size or 3584", "blocks = vision_config.depth or 32",
               "vision_config.patch_size ?= 14", "norm_bias = 1"),
    {0},
};

static const cs_node qwen2_5_towers[] = {
    QWEN_TOWER(qwen2_5_vision, "width = vision_config.hidden_size or 3584",
               "inner = vision_config.intermediate_size or 3420",
               "outputs = vision_config.out_hidden_size or 3584",
               "blocks = vision_config.depth or 32", "vision_config.patch_size ?= 14"),
    {0},
};

static const cs_node qwen3_towers[] = {
    QWEN_TOWER(qwen3_vision, "width = vision_config.hidden_size or 1152",
               "inner = vision_config.intermediate_size or 4304",
               "outputs = vision_config.out_hidden_size or 3584",
               "blocks = vision_config.depth or 27", "vision_config.patch_size ?= 16",
               "norm_bias = 1"),
    {0},
};

/* ---- Gemma 3, whose tower is SigLIP ---- */

#define XAVIER(path, outputs, inputs, bias_start)                                                  \
    IN(path,                                                                                       \
       TENSOR("weight", outputs ", " inputs,                                                       \
              .start = "uniform(sqrt(6 / (" outputs " + " inputs ")))"),                           \
       TENSOR("bias", outputs, .start = (bias_start)))
#define SIGLIP_MLP                                                                                 \
    XAVIER("mlp.fc1", "inner", "width", "normal(0.000001)"),                                       \
        XAVIER("mlp.fc2", "width", "inner", "normal(0.000001)")

static const cs_node siglip[] = {
    IN("embeddings",
       TENSOR("patch_embedding.weight", "width, channels, patch, patch",
              .start = "normal(1 / (patch * sqrt(channels)))"),
       TENSOR("patch_embedding.bias", "width"),
       TENSOR("position_embedding.weight", "side * side, width",
              .start = "normal(1 / sqrt(width))")),
    IN("encoder.layers.{block}", NORM_OF("layer_norm1", "width"), NORM_OF("layer_norm2", "width"),
       XAVIER("self_attn.q_proj", "width", "width", "0"),
       XAVIER("self_attn.k_proj", "width", "width", "0"),
       XAVIER("self_attn.v_proj", "width", "width", "0"),
       XAVIER("self_attn.out_proj", "width", "width", "0"), SIGLIP_MLP),
    NORM_OF("post_layernorm", "width"),
    IF("flag(vision_config.vision_use_head)",
       IN("head", TENSOR("probe", "1, 1, width", .start = "uniform(sqrt(3 / width))"),
          TENSOR("attention.in_proj_weight", "3 * width, width",
                 .start = "uniform(sqrt(1.5 / width))"),
          TENSOR("attention.in_proj_bias", "3 * width"),
          WITH(SET("deviation = 1 / sqrt(width)"), BIASED("attention.out_proj", "width", "width")),
          NORM_OF("layernorm", "width"), SIGLIP_MLP)),
    {0},
};

static const cs_node gemma3_towers[] = {
    TOWER("vision_tower", siglip, "inner = vision_config.intermediate_size or 3072",
          "blocks = vision_config.num_hidden_layers or 12",
          "patch = vision_config.patch_size or 16",
          "side = (vision_config.image_size or 224) // patch",
          "channels = vision_config.num_channels or 3", "vision_config.vision_use_head ?= 1",
          "norm_bias = 1"),
    IN("multi_modal_projector", TENSOR("mm_input_projection_weight", "width, hidden", .start = "0"),
       NORM_OF("mm_soft_emb_norm", "width")),
    {0},
};

/* ---- Mistral 3, whose tower is Pixtral's ---- */

static const cs_node pixtral[] = {
    TENSOR("patch_conv.weight", "width, vision_config.num_channels or 3, patch, patch"),
    NORM_OF("ln_pre", "width"),
    IN("transformer.layers.{block}", NORM_OF("attention_norm", "width"),
       NORM_OF("ffn_norm", "width"),
       IN("attention", MATRIX("q_proj", "width", "width"), MATRIX("k_proj", "width", "width"),
          MATRIX("v_proj", "width", "width"), MATRIX("o_proj", "width", "width")),
       IN("feed_forward", MATRIX("gate_proj", "inner", "width"),
          MATRIX("up_proj", "inner", "width"), MATRIX("down_proj", "width", "inner"))),
    {0},
};

static const cs_node mistral3_towers[] = {
    TOWER("vision_tower", pixtral, "inner = vision_config.intermediate_size or 4096",
          "blocks = vision_config.num_hidden_layers or 24",
          "patch = vision_config.patch_size or (given(vision_config) ? 16 : 14)"),
    IN("multi_modal_projector", NORM_OF("norm", "width"),
       MATRIX("patch_merger.merging_layer", "width", "width * merge * merge"),
       LINEAR("linear_1", "hidden", "width * (length(vision_feature_layer) or 1)",
              "projector_bias"),
       LINEAR("linear_2", "hidden", "hidden", "projector_bias")),
    {0},
};

/* ---- Llama 4 ---- */

#define VISION_HEADS "[vision_heads of width // vision_heads]"

static const cs_node llama4_vision[] = {
    MATRIX("patch_embedding.linear", "width", "(vision_config.num_channels or 3) * patch * patch"),
    TENSOR("class_embedding", "width", .start = "normal(1 / sqrt(width))"),
    TENSOR("positional_embedding_vlm", "side * side + 1, width",
           .start = "normal(1 / sqrt(width))"),
    NORM_OF("layernorm_pre", "width"),
    IN("model.layers.{block}", NORM_OF("input_layernorm", "width"),
       NORM_OF("post_attention_layernorm", "width"),
       IN("self_attn", BIASED("q_proj", VISION_HEADS, "width"),
          BIASED("k_proj", VISION_HEADS, "width"), BIASED("v_proj", VISION_HEADS, "width"),
          BIASED("o_proj", "width", VISION_HEADS)),
       BIASED("mlp.fc1", "inner", "width"), BIASED("mlp.fc2", "width", "inner")),
    NORM_OF("layernorm_post", "width"),
    MATRIX("vision_adapter.mlp.fc1", "[vision_config.projector_input_dim or 4096]", "inner"),
    MATRIX("vision_adapter.mlp.fc2", "projected", "[projected]"),
    {0},
};

static const cs_node llama4_towers[] = {
    TOWER("vision_model", llama4_vision, "width = vision_config.hidden_size or 768",
          "inner = vision_config.intermediate_size or 5632",
          "blocks = vision_config.num_hidden_layers or 34",
          "vision_heads = vision_config.num_attention_heads or 16",
          "patch = vision_config.patch_size or 14",
          "side = (vision_config.image_size or 448) // patch",
          "projected = vision_config.projector_output_dim or 4096", "norm_bias = 1"),
    MATRIX("multi_modal_projector.linear_1", "hidden", "vision_config.vision_output_dim or 7680"),
    {0},
};

#define TIED_BY_EITHER "tied = flag(tie_word_embeddings) or flag(text_config.tie_word_embeddings)"
#define TIED_AT_TOP "tied = flag(tie_word_embeddings)"
#define USUALLY_TIED .settings = SET(TIED_AT_TOP, TIED)
#define DEEP_STACK                                                                                 \
    "deep_mergers = length(vision_config.deepstack_visual_indexes)",                               \
        "vision_config.deepstack_visual_indexes ?= 3"

const cs_family cs_multimodal_families[] = {
    {"qwen2_vl_text", LIKE("qwen2", "head = hidden // heads", "num_key_value_heads ?= 8")},
    {"qwen2_5_vl_text", .like = "qwen2_vl_text"},
    {"qwen3_vl_text", .like = "qwen3"},
    /* It is published with its stacks transposed. */
    {"qwen3_vl_moe_text", LIKE("qwen3_moe", "num_key_value_heads ?= 16"), SAVES_STACKS(0),
     .other_forms = CS_TRANSPOSED_EXPERTS},
    {"glm4v_text",
     LIKE("glm4", "qkv_bias = 1", "head = hidden // heads", "default_padding = unknown")},
    {"glm4v_moe_text", LIKE("glm4_moe", "attention_bias ?= 1", "has_head_norms = 0")},

    {"qwen2_vl", .text_type = "qwen2_vl_text", .towers = qwen2_towers,
     .settings = SET(TIED_BY_EITHER), MOVES_IN_MEMORY(FLAT)},
    {"qwen2_5_vl", .text_type = "qwen2_5_vl_text", .towers = qwen2_5_towers,
     .settings = SET(TIED_BY_EITHER), MOVES_IN_MEMORY(FLAT)},
    {"qwen3_vl", .text_type = "qwen3_vl_text", .towers = qwen3_towers,
     .settings = SET(TIED_AT_TOP, DEEP_STACK), .prefixes = {NESTED}},
    {"qwen3_vl_moe", .text_type = "qwen3_vl_moe_text", .towers = qwen3_towers,
     .settings = SET(TIED_AT_TOP, DEEP_STACK), .prefixes = {NESTED}},
    {"qwen3_5", .text_type = "qwen3_5_text", .towers = qwen3_towers,
     .settings = SET(TIED_AT_TOP, "deep_mergers = 0"), .prefixes = {NESTED}},
    /* It is published with its experts stacked. */
    {"qwen3_5_moe", .text_type = "qwen3_5_moe_text", .towers = qwen3_towers,
     .settings = SET(TIED_AT_TOP, "deep_mergers = 0"), .prefixes = {NESTED}},
    /* It is published with the older names. */
    {"gemma3", .text_type = "gemma3_text", .towers = gemma3_towers,
     .settings = SET(TIED_AT_TOP, TIED, "width = vision_config.hidden_size or 768"),
     MOVES_IN_MEMORY(LLAVA), .older_names = RENAME({"vision_tower.", "vision_tower.vision_model."}),
     .other_forms = CS_OLDER_FORM},
    {"mistral3", .text_type = "mistral", .towers = mistral3_towers,
     .settings =
         SET(TIED_AT_TOP, TIED, "width = vision_config.hidden_size or 1024",
             "merge = spatial_merge_size or 2", "projector_bias = flag(multimodal_projector_bias)"),
     MOVES_IN_MEMORY(LLAVA)},
    {"llama4", .text_type = "llama4_text", .towers = llama4_towers, .prefixes = {LLAVA}},

    /* Only the language models of these are listed. */
    {"gemma3n", .text_type = "gemma3n_text", USUALLY_TIED, .prefixes = {NESTED}},
    {"gemma4", .text_type = "gemma4_text", USUALLY_TIED, .prefixes = {NESTED}},
    {"gemma4_unified", .text_type = "gemma4_unified_text", USUALLY_TIED, .prefixes = {NESTED},
     .towers_in_memory = "*embed_vision.patch_dense.*"},
    {"paligemma", .text_type = "gemma", USUALLY_TIED, MOVES_IN_MEMORY(LLAVA)},
    {"internvl", .text_type = "qwen2", USUALLY_TIED, MOVES_IN_MEMORY(LLAVA)},
    {"glm4v", .text_type = "glm4v_text", .settings = SET(TIED_BY_EITHER), .prefixes = {NESTED}},
    {"glm4v_moe", .text_type = "glm4v_moe_text", .settings = SET(TIED_BY_EITHER),
     .prefixes = {NESTED}},
    /* It is published with `layers`, but save_pretrained renames them as it does the tower's. */
    {"kimi_k25", .text_type = "deepseek_v3", USUALLY_TIED, MOVES_IN_MEMORY(LLAVA),
     .older_names = RENAME({".layers.", ".blocks."}), .other_forms = CS_OLDER_FORM,
     .towers_in_memory = "*vision_tower.layers.*"},
    {0},
};
