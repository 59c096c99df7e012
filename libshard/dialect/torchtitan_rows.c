/* Where Meta, Mistral and each release of torchtitan keep a model's tensors. In the shapes below, E
 * counts the experts, H is the hidden size and F is an MLP's width. */
#include "dialect/torchtitan.h"

/* ---- Arrangements ---- */

/* RoPE turns the rows of a head in pairs. Meta pairs neighbours, where transformers' versions of
 * these families pair row j with row j + size / 2. The other families agree with their Hub form. */
static bool pairs_differ(const cs_model *model) {
    return cs_is_among(model->family->model_type,
                       CS_WORDS("llama", "mistral", "ministral", "ministral3", "mixtral"));
}

/* Sees [groups, heads, size, columns] as [groups, heads, first, second, columns]. */
static void split_heads(cs_region *region, int64_t first, int64_t second) {
    region->shape.ndim = 5;
    region->shape.dims[4] = region->box.size[4] = region->shape.dims[3];
    region->shape.dims[2] = region->box.size[2] = first;
    region->shape.dims[3] = region->box.size[3] = second;
}

/* V keeps its order, but shares the reshaping of a tensor that it is fused into. */
static void reorder_pairs(cs_link *link, const cs_rule *rule, const cs_model *model) {
    int64_t half = model->head_size / 2;
    split_heads(&link->from, half, 2);
    if (rule->slot == CS_VALUE) {
        split_heads(&link->to, half, 2);
        return;
    }
    split_heads(&link->to, 2, half);
    link->order[2] = 3;
    link->order[3] = 2;
}

static void for_rope(cs_arrangement *self, const cs_rule *rule, const cs_model *model) {
    if (!pairs_differ(model))
        return;
    cs_shape heads = {4,
                      {1, rule->slot == CS_QUERY ? model->heads : model->kv_heads, model->head_size,
                       rule->shape.ndim > 1 ? rule->shape.dims[1] : 1}};
    self->link = cs_link_of(cs_region_of(0, &heads), cs_region_of(0, &heads));
    reorder_pairs(&self->link, rule, model);
}

static void fused_for_rope(cs_arrangement *self, const cs_rule *rule, const cs_model *model) {
    cs_qkv_by_group(self, rule, model);
    if (pairs_differ(model))
        reorder_pairs(&self->link, rule, model);
}

/* [2, F, H], which has the elements of [2F, H]. */
static void gate_over_up(cs_arrangement *self, const cs_rule *rule, const cs_model *model) {
    cs_gate_then_up(self, rule, model);
    self->shape = (cs_shape){3, {2, rule->shape.dims[0], rule->shape.dims[1]}};
}

/* The Hub's stacks for Llama 4 and gpt-oss are [E, inputs, outputs]. */
static void outputs_first(cs_arrangement *self, const cs_rule *rule, const cs_model *model) {
    (void)rule, (void)model;
    const int64_t *size = self->link.to.box.size;
    self->shape = (cs_shape){3, {size[0], size[2], size[1]}};
    self->link.from = cs_region_of(0, &self->shape);
    self->link.order[1] = 2;
    self->link.order[2] = 1;
}

/* Llama 4's [E, H, 2F] has the gate in its first F columns, and the up projection in the rest. */
static void first_columns(cs_arrangement *self, const cs_rule *rule, const cs_model *model) {
    self->link.to.box.size[2] /= 2;
    outputs_first(self, rule, model);
}

static void last_columns(cs_arrangement *self, const cs_rule *rule, const cs_model *model) {
    first_columns(self, rule, model);
    self->link.to.box.offset[2] = self->link.to.box.size[2];
}

/* From gpt-oss's [E, H, 2F], whose columns alternate between gate and up, to [E, 2, F, H]. Its bias
 * lacks H. */
static void alternate_columns(cs_arrangement *self, const cs_rule *rule, const cs_model *model) {
    int ndim = rule->shape.ndim;
    int64_t width = rule->shape.dims[ndim - 1] / 2, hidden = ndim > 2 ? model->hidden : 1;
    cs_shape hub = {4, {model->experts, hidden, width, 2}};
    cs_shape stored = {4, {model->experts, 2, width, hidden}};
    self->link = (cs_link){cs_region_of(0, &hub), cs_region_of(0, &stored), {0, 3, 2, 1}};
    self->shape = stored;
    self->shape.ndim = ndim + 1;
}

/* ---- Rows ---- */

/* clang-format off */

#define LAYER(hub, own, ...) {.node = "layers.#." hub, .name = "layers.{layer}." own, __VA_ARGS__}
#define LAID(function) .arrange = function
#define WEIGHT(hub, own, function) LAYER(hub ".weight", own ".weight", LAID(function))
#define LINEAR(hub, own, function) \
    WEIGHT(hub, own, function), LAYER(hub ".bias", own ".bias", LAID(function))

#define SPLIT_QKV(module) \
    LINEAR("self_attn.q_proj", module ".wq", for_rope), \
    LINEAR("self_attn.k_proj", module ".wk", for_rope), \
    LINEAR("self_attn.v_proj", module ".wv", NULL)
#define SPLIT_MLP(hub, own) \
    WEIGHT(hub ".gate_proj", own ".w1", NULL), WEIGHT(hub ".up_proj", own ".w3", NULL), \
    WEIGHT(hub ".down_proj", own ".w2", NULL)
#define FUSED_MLP(hub, own) \
    WEIGHT(hub ".gate_proj", own ".w13", gate_over_up), \
    WEIGHT(hub ".up_proj", own ".w13", gate_over_up), WEIGHT(hub ".down_proj", own ".w2", NULL)
#define EXPERT(hub, own, function) LAYER("mlp.experts.#." hub ".weight", own, LAID(function))
/* gpt-oss calls it a router, and gives it a bias. */
#define ROUTER(own) WEIGHT("mlp.gate", own, NULL), LINEAR("mlp.router", own, NULL)
#define ROUTER_BIAS(own) LAYER("mlp.gate.e_score_correction_bias", own, LAID(NULL))
#define GPT_OSS(hub, own, function) LAYER("mlp.experts." hub, own, LAID(function))

static const cs_row shared[] = {
    {.node = "embed_tokens.weight", .name = "tok_embeddings.weight"},
    {.node = "norm.weight", .name = "norm.weight"},
    WEIGHT("input_layernorm", "attention_norm", NULL),
    WEIGHT("post_attention_layernorm", "ffn_norm", NULL),
    LINEAR("self_attn.o_proj", "attention.wo", NULL),
    WEIGHT("self_attn.q_norm", "attention.q_norm", NULL),
    WEIGHT("self_attn.k_norm", "attention.k_norm", NULL),
    LAYER("self_attn.sinks", "attention.sinks", LAID(NULL)),

    WEIGHT("self_attn.q_a_proj", "attention.wq_a", NULL),
    WEIGHT("self_attn.q_a_layernorm", "attention.q_norm", NULL),
    WEIGHT("self_attn.q_b_proj", "attention.wq_b", NULL),
    WEIGHT("self_attn.kv_a_proj_with_mqa", "attention.wkv_a", NULL),
    WEIGHT("self_attn.kv_a_layernorm", "attention.kv_norm", NULL),
    {0},
};

/* Meta's names for a dense model are these too. */
static const cs_row release_0_2[] = {
    {.node = "lm_head.weight", .name = "output.weight"},
    SPLIT_QKV("attention"),
    WEIGHT("self_attn.kv_b_proj", "attention.wkv_b", NULL),
    SPLIT_MLP("mlp", "feed_forward"),
    SPLIT_MLP("mlp.shared_experts", "moe.shared_experts"),
    ROUTER("moe.router.gate"),
    ROUTER_BIAS("moe.expert_bias"),
    EXPERT("gate_proj", "moe.experts.w1", NULL),
    EXPERT("up_proj", "moe.experts.w3", NULL),
    EXPERT("down_proj", "moe.experts.w2", NULL),
    GPT_OSS("gate_up_proj", "moe.experts.mlp1_weight", outputs_first),
    GPT_OSS("gate_up_proj_bias", "moe.experts.mlp1_bias", NULL),
    GPT_OSS("down_proj", "moe.experts.mlp2_weight", outputs_first),
    GPT_OSS("down_proj_bias", "moe.experts.mlp2_bias", NULL),

    /* Llama 4, which later releases lack. */
    SPLIT_MLP("feed_forward", "feed_forward"),
    SPLIT_MLP("feed_forward.shared_expert", "moe.shared_experts"),
    WEIGHT("feed_forward.router", "moe.router.gate", NULL),
    LAYER("feed_forward.experts.gate_up_proj", "moe.experts.w1", LAID(first_columns),
          .goes_on = true),
    LAYER("feed_forward.experts.gate_up_proj", "moe.experts.w3", LAID(last_columns)),
    LAYER("feed_forward.experts.down_proj", "moe.experts.w2", LAID(outputs_first)),
    {0},
};

/* What it does not share with the release before or after it. */
#define INNER "moe.routed_experts.inner_experts."
static const cs_row release_0_3[] = {
    SPLIT_QKV("attention.qkv_linear"),
    ROUTER_BIAS("moe.expert_bias_E"),
    EXPERT("gate_proj", INNER "w1_EFD", NULL),
    EXPERT("up_proj", INNER "w3_EFD", NULL),
    EXPERT("down_proj", INNER "w2_EDF", NULL),
    GPT_OSS("gate_up_proj", INNER "mlp1_weight_EGD", outputs_first),
    GPT_OSS("gate_up_proj_bias", INNER "mlp1_bias_EG", NULL),
    GPT_OSS("down_proj", INNER "mlp2_weight_EDF", outputs_first),
    GPT_OSS("down_proj_bias", INNER "mlp2_bias_ED", NULL),
    {0},
};

#define ROUTED "feed_forward.routed_experts."
static const cs_row release_0_4[] = {
    {.node = "lm_head.weight", .name = "lm_head.weight"},
    LINEAR("self_attn.q_proj", "attention.qkv_linear.wqkv", fused_for_rope),
    LINEAR("self_attn.k_proj", "attention.qkv_linear.wqkv", fused_for_rope),
    LINEAR("self_attn.v_proj", "attention.qkv_linear.wqkv", fused_for_rope),
    WEIGHT("self_attn.kv_b_proj", "attention.inner_attention.wkv_b", NULL),
    FUSED_MLP("mlp", "feed_forward"),
    FUSED_MLP("mlp.shared_experts", "feed_forward.shared_experts"),
    ROUTER("feed_forward.router.gate"),
    ROUTER_BIAS("feed_forward.expert_bias_E"),
    EXPERT("gate_proj", ROUTED "w13.weight", gate_over_up),
    EXPERT("up_proj", ROUTED "w13.weight", gate_over_up),
    EXPERT("down_proj", ROUTED "w2.weight", NULL),
    GPT_OSS("gate_up_proj", ROUTED "w13.weight", alternate_columns),
    GPT_OSS("gate_up_proj_bias", ROUTED "w13.bias", alternate_columns),
    GPT_OSS("down_proj", ROUTED "w2.weight", outputs_first),
    GPT_OSS("down_proj_bias", ROUTED "w2.bias", NULL),
    {0},
};

/* Latent attention has nothing to fuse with its queries. */
static const cs_row latent_queries[] = {WEIGHT("self_attn.q_proj", "attention.wq", NULL), {0}};

static const cs_row mixtral[] = {
    WEIGHT("mlp.gate", "feed_forward.gate", NULL),
    SPLIT_MLP("mlp.experts.#", "feed_forward.experts.{expert}"),
    {0},
};

/* RoPE's angles, and the state of the load balancer in a family that has no place for it. */
static const cs_row not_weights[] = {
    {.name = "*rope.freqs"}, {.name = "freqs_cis"}, {.name = CS_TITAN_BALANCER}, {0},
};

static const cs_row no_prediction[] = {{.name = CS_PREDICTION}, {0}};

/* clang-format on */

const cs_row *const cs_titan_any[] = {shared,  release_0_2, release_0_3, release_0_4,
                                      mixtral, not_weights, NULL};
const cs_row *const cs_titan_0_2[] = {shared, release_0_2, no_prediction, NULL};
const cs_row *const cs_titan_0_4[] = {shared, release_0_4, no_prediction, NULL};
const cs_row *const cs_titan_0_4_latent[] = {shared, latent_queries, release_0_4, no_prediction,
                                             NULL};
