#include "megatron/parameters.h"

#include "megatron/megatron.h"

#include <string.h>

#define ATTENTION "self_attention."
#define FC2 "linear_fc2.weight"

/* A module registers its own parameters before those of its children. */
static const cs_megatron_parameter parameters[] = {
    {CS_MEGATRON_EMBEDDING, CS_OF_EMBEDDING, .split = CS_TP_ROWS},
    {"embedding.position_embeddings.weight", CS_OF_EMBEDDING, .split = CS_TP_COPY},

    {"input_layernorm.weight", CS_OF_LAYER, .split = CS_TP_COPY},
    {ATTENTION "linear_proj.weight", CS_OF_LAYER, .split = CS_TP_COLUMNS},
    {ATTENTION "linear_proj.bias", CS_OF_LAYER, .split = CS_TP_COPY},
    {ATTENTION "linear_qkv.layer_norm_weight", CS_OF_LAYER, .may_come_first = true},
    {ATTENTION "linear_qkv.weight", CS_OF_LAYER, .split = CS_TP_ROWS},
    {ATTENTION "linear_qkv.bias", CS_OF_LAYER, .split = CS_TP_ROWS},
    {ATTENTION "linear_q_proj.weight", CS_OF_LAYER, .split = CS_TP_ROWS},
    {ATTENTION "linear_q_down_proj.weight", CS_OF_LAYER, CS_TP_LATENT_ROWS,
     .next = "linear_q_up_proj.weight"},
    {ATTENTION "linear_q_up_proj.layer_norm_weight", CS_OF_LAYER, .split = CS_TP_COPY},
    {ATTENTION "linear_q_up_proj.weight", CS_OF_LAYER, .split = CS_TP_ROWS},
    {ATTENTION "linear_kv_down_proj.weight", CS_OF_LAYER, CS_TP_LATENT_ROWS,
     .next = "linear_kv_up_proj.weight"},
    {ATTENTION "linear_kv_up_proj.layer_norm_weight", CS_OF_LAYER, .split = CS_TP_COPY},
    {ATTENTION "linear_kv_up_proj.weight", CS_OF_LAYER, .split = CS_TP_ROWS},
    {ATTENTION "q_layernorm.weight", CS_OF_LAYER, .split = CS_TP_COPY},
    {ATTENTION "k_layernorm.weight", CS_OF_LAYER, .split = CS_TP_COPY},
    {ATTENTION "kv_layernorm.weight", CS_OF_LAYER, .split = CS_TP_COPY},

    {"pre_mlp_layernorm.weight", CS_OF_LAYER, .split = CS_TP_COPY},
    {"mlp.linear_fc1.layer_norm_weight", CS_OF_LAYER, .split = CS_TP_COPY},
    {"mlp.linear_fc1.weight", CS_OF_LAYER, CS_TP_GATED_ROWS, .next = FC2},
    {"mlp.linear_fc1.bias", CS_OF_LAYER, CS_TP_GATED_ROWS, .next = FC2},
    {"mlp.linear_fc2.weight", CS_OF_LAYER, .split = CS_TP_COLUMNS},
    {"mlp.linear_fc2.bias", CS_OF_LAYER, .split = CS_TP_COPY},
    {"mlp.router.weight", CS_OF_LAYER, .split = CS_TP_COPY},
    {"mlp.router.expert_bias", CS_OF_LAYER, .is_buffer = true},
    {"mlp.experts.experts.linear_fc1.weight", CS_OF_EXPERT, CS_TP_GATED_ROWS, .next = FC2},
    {"mlp.experts.experts.linear_fc2.weight", CS_OF_EXPERT, .split = CS_TP_COLUMNS},
    {"mlp.shared_experts.gate_weight", CS_OF_LAYER, .split = CS_TP_COPY},
    {"mlp.shared_experts.linear_fc1.weight", CS_OF_LAYER, CS_TP_GATED_ROWS, .next = FC2},
    {"mlp.shared_experts.linear_fc2.weight", CS_OF_LAYER, .split = CS_TP_COLUMNS},

    {CS_MEGATRON_FINAL_NORM, CS_OF_HEAD, .split = CS_TP_COPY},
    {CS_MEGATRON_HEAD, CS_OF_HEAD, .split = CS_TP_ROWS},
};

const cs_megatron_parameter *cs_megatron_parameter_find(const char *name, bool is_in_layer) {
    for (const cs_megatron_parameter *row = parameters; row < parameters + CS_LENGTH(parameters);
         row++)
        if ((row->place == CS_OF_LAYER || row->place == CS_OF_EXPERT) == is_in_layer &&
            strcmp(row->name, name) == 0)
            return row;
    return NULL;
}

bool cs_megatron_take_number(int *number, const char **text, const char *prefix) {
    if (!cs_starts_with(*text, prefix))
        return false;
    const char *digits = *text + strlen(prefix);
    size_t length = strspn(digits, "0123456789");
    if (length == 0 || length > 6)
        return false;
    *number = (int)strtol(digits, NULL, 10);
    *text = digits + length;
    return true;
}

bool cs_megatron_is_weight(const cs_leaf *leaf) {
    return leaf->is_tensor && !strstr(leaf->name, "_extra_state") &&
           !cs_starts_with_any(leaf->name, CS_WORDS("optimizer.", "chained_"));
}

cs_status cs_megatron_leaf(cs_leaf **leaf, cs_state_dict *state, const char *name, cs_dtype dtype,
                           const cs_shape *shape) {
    for (size_t i = state->count; i-- > 0;) {
        *leaf = &state->leaves[i];
        if (strcmp((*leaf)->name, name) != 0)
            continue;
        if ((*leaf)->dtype != dtype || !cs_shape_equal(&(*leaf)->shape, shape))
            return cs_fail(CS_DAMAGED, "%s has another shape or dtype than on other ranks", name);
        return CS_OK;
    }
    CS_TRY(cs_state_add_leaf(leaf, state, name, 0));
    (*leaf)->is_tensor = true;
    (*leaf)->dtype = dtype;
    (*leaf)->shape = *shape;
    return CS_OK;
}

const char *cs_megatron_role_name(cs_role role) {
    return role == CS_MASTER ? "param" : cs_role_name(role);
}

cs_status cs_megatron_role_key(cs_path *key, const char *weight, cs_role role) {
    return cs_path_printf(key, CS_MEGATRON_STATE "%s.%s", cs_megatron_role_name(role), weight);
}
