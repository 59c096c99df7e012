/* Megatron's table. Transformer Engine fuses a norm into the projection after it, and the
 * checkpoint's key follows. Its names come first, since a model on a GPU has them. */
#include "dialect/megatron.h"

#include "base/memory.h"
#include "models/inventory.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

const char *const cs_megatron_families[] = {
    "llama",       "mistral",     "mixtral", "qwen2",    "qwen2_moe",     "qwen3",   "qwen3_moe",
    "deepseek_v2", "deepseek_v3", "kimi_k2", "glm4_moe", "glm4_moe_lite", "gpt_oss", "olmoe",
    "minimax_m2",  "hy_v3",       "gemma",   "gemma2",   "gemma3_text",   "exaone4", NULL};

/* ---- gpt-oss, whose stacks are [experts, inputs, outputs] on the Hub ---- */

static void transposed(cs_arrangement *self, const cs_rule *rule, const cs_model *model) {
    (void)model;
    const int64_t *dims = rule->shape.dims;
    self->shape = (cs_shape){3, {dims[0], dims[2], dims[1]}};
    self->link = (cs_link){self->link.to, cs_region_of(0, &self->shape), {0, 2, 1}};
}

/* The Hub's gate and up projection alternate, output by output. A bias has one input. */
static void alternating(cs_arrangement *self, const cs_rule *rule, const cs_model *model) {
    const cs_shape *shape = &rule->shape;
    int64_t experts = shape->dims[0], width = shape->dims[shape->ndim - 1] / 2;
    int64_t inputs = shape->ndim == 3 ? shape->dims[1] : 1;
    if (shape->ndim == 3)
        transposed(self, rule, model);
    self->link = (cs_link){cs_region_of(0, &(cs_shape){4, {experts, inputs, width, 2}}),
                           cs_region_of(0, &(cs_shape){4, {experts, 2, width, inputs}}),
                           {0, 3, 2, 1}};
}

/* ---- The rows. In each macro, `at` is what the keys of a layer start with. ---- */

/* clang-format off */
#define ROW(at, node, key, ...) {"layers.#." node, .name = at key, __VA_ARGS__}
#define PLAIN(at, node, key) ROW(at, node, key, .arrange = NULL)
#define LINEAR(at, node, key, how) \
    ROW(at, node ".weight", key ".weight", .arrange = (how)), \
    ROW(at, node ".bias", key ".bias", .arrange = (how))
#define NORM(at, node, key) PLAIN(at, node ".weight", key ".weight")
#define FUSED_NORM(at, node, key) PLAIN(at, node ".weight", key ".layer_norm_weight")

/* With singleton_local_shards, the halves of linear_fc1 are saved apart. */
#define MLP(at, node, key) \
    LINEAR(at, node ".gate_proj", key ".linear_fc1", cs_gate_then_up), \
    LINEAR(at, node ".up_proj", key ".linear_fc1", cs_gate_then_up), \
    LINEAR(at, node ".down_proj", key ".linear_fc2", NULL), \
    PLAIN(at, node ".gate_proj.weight", key ".linear_fc1.weight_w"), \
    PLAIN(at, node ".up_proj.weight", key ".linear_fc1.weight_v")

#define ATTENTION(at) \
    LINEAR(at, "self_attn.q_proj", "self_attention.linear_qkv", cs_qkv_by_group), \
    LINEAR(at, "self_attn.k_proj", "self_attention.linear_qkv", cs_qkv_by_group), \
    LINEAR(at, "self_attn.v_proj", "self_attention.linear_qkv", cs_qkv_by_group), \
    LINEAR(at, "self_attn.o_proj", "self_attention.linear_proj", NULL), \
    FUSED_NORM(at, "input_layernorm", "self_attention.linear_qkv"), \
    NORM(at, "input_layernorm", "input_layernorm"), \
    NORM(at, "self_attn.q_norm", "self_attention.q_layernorm"), \
    NORM(at, "self_attn.k_norm", "self_attention.k_layernorm"), \
    PLAIN(at, "self_attn.sinks", "self_attention.core_attention.softmax_offset")

#define LATENT_ATTENTION(at) \
    LINEAR(at, "self_attn.q_proj", "self_attention.linear_q_proj", NULL), \
    LINEAR(at, "self_attn.q_a_proj", "self_attention.linear_q_down_proj", NULL), \
    LINEAR(at, "self_attn.q_b_proj", "self_attention.linear_q_up_proj", NULL), \
    LINEAR(at, "self_attn.kv_a_proj_with_mqa", "self_attention.linear_kv_down_proj", NULL), \
    LINEAR(at, "self_attn.kv_b_proj", "self_attention.linear_kv_up_proj", NULL), \
    LINEAR(at, "self_attn.o_proj", "self_attention.linear_proj", NULL), \
    NORM(at, "input_layernorm", "input_layernorm"), \
    FUSED_NORM(at, "input_layernorm", "self_attention.linear_qkv"), \
    FUSED_NORM(at, "self_attn.q_a_layernorm", "self_attention.linear_q_up_proj"), \
    NORM(at, "self_attn.q_a_layernorm", "self_attention.q_layernorm"), \
    FUSED_NORM(at, "self_attn.kv_a_layernorm", "self_attention.linear_kv_up_proj"), \
    NORM(at, "self_attn.kv_a_layernorm", "self_attention.kv_layernorm")

/* widen_rules gives the norm before experts a node of its own, since nothing is fused there. */
#define FEED_FORWARD(at) \
    FUSED_NORM(at, "post_attention_layernorm", "mlp.linear_fc1"), \
    NORM(at, "post_attention_layernorm", "pre_mlp_layernorm"), \
    NORM(at, "pre_experts_layernorm", "pre_mlp_layernorm"), \
    FUSED_NORM(at, "pre_experts_layernorm", "mlp.linear_fc1"), \
    MLP(at, "mlp", "mlp"), \
    LINEAR(at, "mlp.gate", "mlp.router", NULL), \
    LINEAR(at, "mlp.router", "mlp.router", NULL), \
    PLAIN(at, "mlp.gate.e_score_correction_bias", "mlp.router.expert_bias"), \
    PLAIN(at, "mlp.e_score_correction_bias", "mlp.router.expert_bias"), \
    MLP(at, "mlp.experts.#", "mlp.experts.experts"), \
    MLP(at, "mlp.experts.#", "mlp.experts.experts.{expert}"), \
    MLP(at, "mlp.shared_experts", "mlp.shared_experts"), \
    MLP(at, "mlp.shared_expert", "mlp.shared_experts"), \
    PLAIN(at, "mlp.shared_expert_gate.weight", "mlp.shared_experts.gate_weight"), \
    PLAIN(at, "mlp.experts.gate_up_proj", "mlp.experts.experts.linear_fc1.weight"), \
    PLAIN(at, "mlp.experts.down_proj", "mlp.experts.experts.linear_fc2.weight")

#define GPT_OSS_EXPERTS(at) \
    ROW(at, "mlp.experts.gate_up_proj", "mlp.experts.experts.linear_fc1.weight", alternating), \
    ROW(at, "mlp.experts.gate_up_proj_bias", "mlp.experts.experts.linear_fc1.bias", alternating), \
    ROW(at, "mlp.experts.down_proj", "mlp.experts.experts.linear_fc2.weight", transposed), \
    PLAIN(at, "mlp.experts.down_proj_bias", "mlp.experts.experts.linear_fc2.bias")

/* Here post_attention_layernorm is what its name says, and not the norm before the MLP. */
#define POST_NORMS(at) \
    NORM(at, "post_attention_layernorm", "self_attention.linear_proj.post_layernorm"), \
    NORM(at, "post_feedforward_layernorm", "mlp.linear_fc2.post_layernorm"), \
    FUSED_NORM(at, "pre_feedforward_layernorm", "mlp.linear_fc1")

/* A block has its rows for stacked layers, for layers one by one, and for prediction layers. */
enum { STACKED, NUMBERED, PREDICTION, LAYOUTS };
#define BLOCK(rows) { \
    [STACKED] = (const cs_row[]){rows("decoder.layers."), {0}}, \
    [NUMBERED] = (const cs_row[]){rows("decoder.layers.{layer}."), {0}}, \
    [PREDICTION] = (const cs_row[]){rows("mtp.layers.{prediction}.transformer_layer."), \
                                    rows("mtp.layers.{prediction}.mtp_model_layer."), {0}}}
/* clang-format on */

static const cs_row *const attention[] = BLOCK(ATTENTION);
static const cs_row *const latent_attention[] = BLOCK(LATENT_ATTENTION);
static const cs_row *const feed_forward[] = BLOCK(FEED_FORWARD);
static const cs_row *const gpt_oss_experts[] = BLOCK(GPT_OSS_EXPERTS);
static const cs_row *const post_norms[] = BLOCK(POST_NORMS);

static const cs_row around_layers[] = {
    {"embed_tokens.weight", CS_MEGATRON_EMBEDDING, .may_be_padded = true},
    {"lm_head.weight", CS_MEGATRON_HEAD, .may_be_padded = true},
    {"norm.weight", .name = "decoder.final_layernorm.weight"},
    NORM("mtp.layers.{prediction}.", "enorm", "enorm"),
    NORM("mtp.layers.{prediction}.", "hnorm", "hnorm"),
    NORM("mtp.layers.{prediction}.", "shared_head.norm", "final_layernorm"),
    PLAIN("mtp.layers.{prediction}.", "eh_proj.weight", "eh_proj.weight"),
    {.name = "*._extra_state"},
    {.name = "*rotary_pos_emb.inv_freq"},
    {.name = "*.router.local_tokens_per_expert"},
    {0},
};

/* ---- The table and the rules for one model ---- */

typedef struct {
    const cs_row *table[2 * 3 + 2];
    cs_model model; /* borrows all but its rules */
    int64_t predictions;
} translation;

static void translation_free(translation *self) {
    free(self->model.rules.items);
}

static bool has_node(const cs_model *model, const char *glob, int64_t layer) {
    CS_FOR_EACH_RULE (rule, model)
        if (!(rule->traits & CS_IS_ABSENT) && rule->number_count > 0 &&
            rule->numbers[0].begin <= layer && layer < rule->numbers[0].end &&
            cs_name_matches(glob, rule->node))
            return true;
    return false;
}

static void choose_rows(translation *self, const cs_model *model, int layout) {
    const cs_row *const *blocks[] = {
        has_node(model, "*.post_feedforward_layernorm.weight", 0) ? post_norms
        : model->form & CS_TRANSPOSED_EXPERTS                     ? gpt_oss_experts
                                                                  : NULL,
        has_node(model, "*.kv_b_proj.weight", 0) ? latent_attention : attention, feed_forward};
    const cs_row **next = self->table;
    for (size_t i = 0; i < CS_LENGTH(blocks); i++) {
        if (!blocks[i])
            continue;
        *next++ = blocks[i][layout];
        *next++ = blocks[i][PREDICTION];
    }
    *next = around_layers;
}

static cs_status add_rule(translation *self, const cs_rule *rule) {
    cs_rules *rules = &self->model.rules;
    CS_TRY(CS_GROW(rules->items, rules->count));
    rules->items[rules->count++] = *rule;
    return CS_OK;
}

/* Adds a rule for each layer, since the norm's key depends on what follows it there. */
static cs_status add_mlp_norms(translation *self, const cs_model *model, const cs_rule *norm) {
    for (int64_t layer = norm->numbers[0].begin; layer < norm->numbers[0].end; layer++) {
        cs_rule own = *norm;
        own.numbers[0] = (cs_range){layer, layer + 1};
        if (has_node(model, "*.experts.*", CS_MIN(layer, model->layers - 1)))
            strcpy(own.node, "layers.#.pre_experts_layernorm.weight");
        CS_TRY(add_rule(self, &own));
    }
    return CS_OK;
}

/* On the Hub, a prediction layer also has copies of the embedding and the head. Megatron shares
 * those, so their rules say that they can be done without. */
static cs_status add_prediction_rules(translation *self) {
    int64_t hidden = self->model.hidden, layers = self->model.layers;
    const cs_shape norm = {1, {hidden}}, words = {2, {self->model.vocab, hidden}};
    const struct {
        const char *name;
        cs_shape shape;
        unsigned traits;
    } extras[] = {{"enorm", norm, 0},
                  {"hnorm", norm, 0},
                  {"shared_head.norm", norm, 0},
                  {"eh_proj", {2, {hidden, 2 * hidden}}, 0},
                  {"embed_tokens", words, CS_IS_BUFFER | CS_IS_OPTIONAL},
                  {"shared_head.head", words, CS_IS_BUFFER | CS_IS_OPTIONAL}};
    for (size_t i = 0; i < CS_LENGTH(extras); i++) {
        cs_rule rule = {.number_count = 1,
                        .captures = {CS_CAPTURE_LAYER},
                        .numbers = {{layers, layers + self->predictions}},
                        .shape = extras[i].shape,
                        .traits = extras[i].traits};
        snprintf(rule.name, sizeof rule.name, "layers.#.%s.weight", extras[i].name);
        memcpy(rule.node, rule.name, sizeof rule.node);
        CS_TRY(add_rule(self, &rule));
    }
    return CS_OK;
}

/* transformers has no prediction layers, so neither has a family. They are like the last layer. */
static cs_status widen_rules(translation *self, const cs_model *model) {
    self->model = *model;
    self->model.rules = (cs_rules){0};
    CS_FOR_EACH_RULE (rule, model) {
        cs_rule wider = *rule;
        if (rule->number_count > 0 && rule->numbers[0].end == model->layers)
            wider.numbers[0].end += self->predictions;
        CS_TRY(rule->slot == CS_MLP_NORM && model->experts > 0 ? add_mlp_norms(self, model, &wider)
                                                               : add_rule(self, &wider));
    }
    if (self->predictions > 0)
        CS_TRY(add_prediction_rules(self));
    cs_rules_sort(&self->model.rules);
    return CS_OK;
}

/* Counts the layers from `first` on that have `stack`N.enorm.weight, if the family is published
 * with DeepSeek's names for those. */
static int64_t count_predictions(const cs_catalog *catalog, const cs_model *model,
                                 const char *stack, int64_t first) {
    int64_t count = 0;
    size_t index;
    if (!cs_is_among(model->family->model_type,
                     CS_WORDS("deepseek_v3", "kimi_k2", "glm4_moe", "glm4_moe_lite")))
        return 0;
    while (cs_catalog_find(
        catalog, cs_label_printf("%s%" PRId64 ".enorm.weight", stack, first + count).text, &index))
        count++;
    return count;
}

/* ---- Reading ---- */

static cs_status add_copy(cs_view *view, const cs_model *model, const char *key, int64_t layer,
                          const char *module) {
    cs_label name = cs_label_printf("%s%s%" PRId64 ".%s.weight", model->prefix, model->stack.text,
                                    layer, module);
    size_t old;
    if (!cs_catalog_find(cs_view_source(view), key, &old))
        return CS_OK;
    return cs_view_split(view, old, name.text, &cs_inventory_rule(model, CS_TOKENS)->shape,
                         (cs_part_place){0});
}

cs_status cs_megatron_read(cs_view *view, const cs_model *model) {
    const cs_catalog *stored = cs_view_source(view);
    CS_SCOPED(translation)
    self = {.predictions = count_predictions(stored, model, "mtp.layers.", 0)};
    choose_rows(&self, model,
                cs_catalog_match(stored, "decoder.layers.[0-9]*") ? NUMBERED : STACKED);
    CS_TRY(widen_rules(&self, model));
    CS_TRY(cs_table_read(view, &self.model, self.table));
    for (int64_t layer = model->layers; layer < model->layers + self.predictions; layer++) {
        CS_TRY(add_copy(view, model, CS_MEGATRON_EMBEDDING, layer, "embed_tokens"));
        CS_TRY(add_copy(view, model, CS_MEGATRON_HEAD, layer, "shared_head.head"));
    }
    return CS_OK;
}

/* ---- Writing ---- */

cs_status cs_megatron_write(cs_view *view, const cs_model *model) {
    if (!cs_is_among(model->family->model_type, cs_megatron_families))
        return cs_fail(CS_UNSUPPORTED, "it is not known how Megatron has the model_type %s",
                       model->family->model_type);
    cs_label stack = cs_label_printf("%s%s", model->prefix, model->stack.text);
    CS_SCOPED(translation)
    self = {.predictions =
                count_predictions(cs_view_source(view), model, stack.text, model->layers)};
    /* The loader expects a stack, unless some layers have experts and some do not. */
    bool are_alike = true;
    for (int64_t layer = 1; layer < model->layers; layer++)
        are_alike &= has_node(model, "*.experts.*", layer) == has_node(model, "*.experts.*", 0);
    choose_rows(&self, model, are_alike ? STACKED : NUMBERED);
    CS_TRY(widen_rules(&self, model));
    return cs_table_write(view, &self.model, self.table, "Megatron");
}
