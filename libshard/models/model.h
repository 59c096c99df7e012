/* A model as its config describes it: its sizes, and if its family is known, a rule for each of its
 * tensors. families/ has the tables, and schema/ turns them into rules. */
#ifndef CS_MODELS_MODEL_H
#define CS_MODELS_MODEL_H

#include "models/outline.h"
#include "models/quantization.h"
#include "models/schema/rules.h"

/* A set of rows in the table of precision.c. It is 0 for a model without a config. */
typedef uint64_t cs_fp32_rules;

#define CS_NO_PADDING INT64_MAX

/* A size that the config does not give is 0. Where layers differ, the sizes are the first one's. A
 * copy made by assignment borrows the config and the rules. */
typedef struct {
    const cs_family *family; /* NULL for a model without rules */
    cJSON *config;
    int64_t layers, hidden, embedding, vocab, positions, mlp, heads, kv_heads, head_size;
    int64_t experts,
        active_experts; /* of a layer: all routed ones, and those that a token visits */
    bool tied;
    bool has_head;  /* a language model, not a bare or a classifying one */
    bool quantized; /* by declaration, so its weights are not shaped as the config says */
    cs_quantization quantization;
    cs_fp32_rules fp32_rules;
    cs_dtype dtype;
    cs_label problem; /* with a value that the config gives, or "" */
    cs_outline outline;
    bool has_cross_attention; /* whose tensors the rules do not list */
    bool may_lack_head;       /* whatever its architecture says */
    bool has_padding_row;     /* in its embedding: the config's pad_token_id */
    int64_t default_padding;  /* where the config lacks that key; or CS_NO_PADDING */

    /* The form that the rules are for; then those of save_pretrained and of a model in memory, and
     * the bits that may differ from the first of those in what from_pretrained loads. */
    cs_form form, saved_form, memory_form, varying_forms;
    bool is_published_as_in_memory;
    cs_rules rules;
    const char *prefix; /* what that form puts before the rules' names, but for the head's */
    cs_label stack;     /* what their names have before a layer's number: "layers." */
} cs_model;

#define CS_FOR_EACH_RULE(rule, model)                                                              \
    for (const cs_rule *(rule) = (model)->rules.items;                                             \
         (rule) < (model)->rules.items + (model)->rules.count; (rule)++)

/* Makes it in the form that save_pretrained writes. Free the model even after a failure. */
cs_status cs_model_load(cs_model *model, const char *config_path);
/* Likewise, from a config that the model then owns. */
cs_status cs_model_from_config(cs_model *model, cJSON *config);
void cs_model_free(cs_model *model);
/* Call this before relying on the sizes. Work that does not, such as inspecting, goes on anyway. */
cs_status cs_model_check_config(const cs_model *model);
/* The part of the config that describes the language model. */
const cJSON *cs_model_text_config(const cs_model *model);

/* Makes `copy` the same model in another form, with rules that have their starts if asked. */
cs_status cs_model_in_form(cs_model *copy, const cs_model *model, cs_form form, bool with_starts);
/* Changes to the form that the tensors are in. Custom code (auto_map) may have other layers than
 * its model_type's, and then the model is left without a family. (form.c) */
cs_status cs_model_fit(cs_model *model, const cs_catalog *catalog);

/* The rows for the config's model_type, and for those of its parts. */
cs_fp32_rules cs_fp32_rules_of(const cJSON *config);
/* Whether the tensor is in fp32 in a model whose dtype is `dtype`, which has 16 bits. */
bool cs_stays_in_fp32(cs_fp32_rules rules, const char *name, cs_dtype dtype);

/* ---- Applying the rules (match.c) ---- */

typedef struct {
    const cs_rule *rule;               /* NULL for a name that no rule matches */
    int64_t numbers[CS_CAPTURE_COUNT]; /* -1 for what the name has no number of */
    /* Whether the rule covers those numbers. If not, it is still the rule for such tensors in other
     * layers, which is how a layer for multi-token prediction is split. */
    bool is_in_range;
    size_t prefix_length; /* of what comes before the rule's part of the name */
} cs_name_match;

/* Matches a tensor's name under any prefix. */
cs_name_match cs_rule_match(const cs_model *model, const char *name);
/* How many tensors the rule stands for, and the name of one of them, counted from 0. */
int64_t cs_rule_count(const cs_rule *rule);
cs_label cs_rule_name(const cs_rule *rule, const char *prefix, int64_t instance);
/* The split over tp alone, which is none if `rule` is NULL. Fails if `tp` is above 1 and the shape
 * is not the config's. Whether `tp` suits the heads is for cs_split_check_heads. */
cs_status cs_rule_split(cs_split *split, const cs_rule *rule, const char *name,
                        const cs_shape *shape, int tp);

/* Where in a model a tensor is. */
typedef struct {
    enum { CS_BEFORE_LAYERS, CS_IN_LAYER, CS_AFTER_LAYERS } part;
    int64_t layer;  /* -1 outside the layers */
    int64_t expert; /* -1 unless it is one routed expert's */
    bool is_stack;  /* its dimension 0 counts the experts */
} cs_location;

/* For any tensor of a model that has a family, even one without a rule, as a quantizer's scales
 * are. Towers come before the layers. Prediction layers and the heads of other tasks come after. */
cs_location cs_model_locate(const cs_model *model, const char *name, const cs_shape *shape);

/* ---- Multi-token prediction (prediction.c) ---- */

/* Whether the model is known to be published with tensors for it. */
bool cs_model_may_predict(const cs_model *model);
/* Whether a tensor is for it: under `mtp`, or in a layer after the config's last. */
bool cs_model_is_prediction(const cs_model *model, const char *name);

/* ---- Whether a set of tensors is the model, as writers and `verify` ask (check.c) ---- */

/* Checks all that is known of the model: each tensor for a family with rules, the outline for any
 * other, and without a config only that the weights have values. Any prefix is allowed. */
cs_status cs_model_check(const cs_catalog *catalog, const cs_model *model, const char *path,
                         cs_problems *problems);
/* Fails if transformers would not find the tensors under their prefix. */
cs_status cs_model_check_prefix(const cs_catalog *catalog, const cs_model *model, const char *path);

/* ---- Making a config describe the weights that are written beside it (config_edit.c) ---- */

typedef struct {
    bool drops_quantization; /* removes its declarations, from Mistral's config too */
    bool unties;             /* sets tie_word_embeddings to false, in any text_config too */
} cs_config_edits;

/* Copies a config as plain UTF-8, open to nobody whom the original shuts out. Unless `dtype` is
 * CS_NO_DTYPE, its dtype fields are updated; nothing else in it changes but by `edits`. */
cs_status cs_config_copy(const char *to, const char *from, cs_dtype dtype, cs_config_edits edits);

#endif
