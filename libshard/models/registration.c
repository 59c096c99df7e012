#include "models/registration.h"

#include "base/memory.h"
#include "models/inventory.h"

#include <string.h>

/* An order lists segments of names, each between spaces. Two names compare by the first segments in
 * which they differ, so only the order among the children of one module matters. A module's own
 * parameters come before its children. */
#define DECODER(attention, mlp)                                                                    \
    " model embed_tokens layers self_attn " attention " block_sparse_moe mlp " mlp                 \
    " input_layernorm post_attention_layernorm pre_feedforward_layernorm"                          \
    " post_feedforward_layernorm norm lm_head weight bias "
#define ATTENTION "sinks q_proj k_proj v_proj o_proj q_norm k_norm"
#define LATENT_ATTENTION                                                                           \
    "q_proj q_a_proj q_a_layernorm q_b_proj kv_a_proj_with_mqa kv_a_layernorm kv_b_proj o_proj"
#define MLP "gate_up_proj gate_up_proj_bias gate_proj up_proj down_proj down_proj_bias w1 w2 w3"
#define ROUTER_FIRST "router gate experts shared_expert shared_expert_gate " MLP
#define EXPERTS_FIRST "experts gate shared_experts " MLP " weight e_score_correction_bias"

static const struct {
    const char *model_types, *order;
} orders[] = {
    {" llama mistral ministral ministral3 qwen2 qwen3 gemma gemma2 gemma3_text granite smollm3 olmo"
     " olmo2 olmo3 glm cohere cohere2 helium seed_oss ernie4_5 exaone4 arcee"
     " mixtral qwen2_moe qwen3_moe olmoe gpt_oss ",
     DECODER(ATTENTION, ROUTER_FIRST)},
    {" qwen3_moe glm4_moe ", DECODER(ATTENTION, EXPERTS_FIRST)},
    {" deepseek_v3 ", DECODER(LATENT_ATTENTION, EXPERTS_FIRST)},
    {" phi3 ", DECODER("o_proj qkv_proj", MLP)},
    {" phi ", " model embed_tokens layers self_attn q_proj k_proj v_proj dense q_layernorm"
              " k_layernorm mlp fc1 fc2 input_layernorm final_layernorm lm_head weight bias "},
    {" gpt2 ",
     " transformer wte wpe h ln_1 attn c_attn ln_2 mlp c_fc c_proj ln_f lm_head weight bias "},
    {" gpt_neox ", " gpt_neox embed_in layers input_layernorm post_attention_layernorm attention"
                   " query_key_value dense mlp dense_h_to_4h dense_4h_to_h final_layer_norm"
                   " embed_out weight bias "},
};

/* Where a list has the first `length` characters of `word`, or NULL. */
static const char *find(const char *list, const char *word, size_t length) {
    return strstr(list, cs_label_printf(" %.*s ", (int)length, word).text);
}

/* NULL past the last. A model's own code may register anything. */
static const char *order_of(const cs_model *model, size_t which) {
    const char *type =
        model->family && !model->outline.has_custom_code ? model->family->model_type : NULL;
    for (size_t i = 0; type && i < CS_LENGTH(orders); i++)
        if (find(orders[i].model_types, type, strlen(type)) && which-- == 0)
            return orders[i].order;
    return NULL;
}

size_t cs_registration_count(const cs_model *model) {
    size_t count = 0;
    while (order_of(model, count))
        count++;
    return count;
}

/* The name with a number for each segment, so that such keys sort in the order. */
static bool make_key(cs_label *key, const char *name, const char *order) {
    *key = (cs_label){""};
    for (size_t length; (length = strcspn(name, ".")) > 0; name += length + (name[length] == '.')) {
        const char *place = find(order, name, length);
        if (!place && strspn(name, "0123456789") != length)
            return false;
        *key = cs_label_printf("%s.%ld", key->text, place ? place - order : strtol(name, NULL, 10));
    }
    return true;
}

cs_status cs_registration_fill(cs_catalog *catalog, const cs_model *model, size_t which) {
    CS_SCOPED(cs_catalog) named = {0};
    CS_SCOPED(cs_catalog) keyed = {0};
    cs_catalog_init(&named);
    cs_catalog_init(&keyed);
    CS_TRY(cs_inventory_fill(&named, model));
    for (size_t i = 0; i < named.count; i++) {
        cs_label key;
        if (!make_key(&key, named.tensors[i].name, order_of(model, which)))
            return CS_OK;
        CS_TRY(cs_catalog_add(&keyed, key.text, &(cs_tensor){.origin = i}));
    }
    cs_catalog_sort(&keyed, NULL);
    for (size_t i = 0; i < keyed.count; i++) {
        const cs_tensor *tensor = &named.tensors[keyed.tensors[i].origin];
        CS_TRY(cs_catalog_add(catalog, tensor->name, tensor));
    }
    return CS_OK;
}
