/* A model as its config describes it. A family is a table of its tensors: their names, their shapes
 * in terms of the config, and the dimension that tensor parallelism divides. */
#ifndef CS_MODELS_MODEL_H
#define CS_MODELS_MODEL_H

#include "models/outline.h"
#include "models/quantization.h"

/* A size that the config gives. For the dimension that tp divides, it also says how. */
typedef enum {
    CS_SIZE_NONE,
    CS_SIZE_LAYERS,
    CS_SIZE_EXPERTS, /* in each layer */
    CS_SIZE_HIDDEN,
    CS_SIZE_EMBEDDING,
    CS_SIZE_VOCAB,
    CS_SIZE_POSITIONS,
    CS_SIZE_MLP,
    CS_SIZE_GATE_UP, /* two sections */
    CS_SIZE_HEAD,
    CS_SIZE_QUERIES,     /* whole heads */
    CS_SIZE_KV,          /* whole heads, repeated if there are fewer than ranks */
    CS_SIZE_QKV_BLOCKS,  /* all of Q, then all of K, then all of V */
    CS_SIZE_QKV_BY_HEAD, /* Q, K and V of one head, then of the next */
} cs_size;

/* What a tensor is. The low bits are config options that it exists only with. */
enum {
    CS_IF_QKV_BIAS = 1 << 0,
    CS_IF_OUTPUT_BIAS = 1 << 1,
    CS_IF_MLP_BIAS = 1 << 2,
    CS_IF_QK_NORM = 1 << 3,
    CS_IF_NORM_WEIGHTS = 1 << 4,
    CS_IF_FINAL_NORM = 1 << 5,
    CS_IF_PROJECTED = 1 << 6,
    CS_IF_ANY = (1 << 7) - 1,
    CS_IS_EMBEDDING = 1 << 8,
    CS_IS_HEAD = 1 << 9,
    CS_IS_BUFFER = 1 << 10,          /* may be stored or not, with any shape */
    CS_SHRINKS_WITH_DEPTH = 1 << 11, /* its initial values are divided by sqrt(2 * layers) */
    CS_IS_SYNONYM = 1 << 12, /* the head's name in transformers' memory, if files have another */
};

/* The module that a weight or a bias belongs to, in a family that can be trained. */
typedef enum {
    CS_NO_SLOT,
    CS_TOKENS,
    CS_POSITIONS,
    CS_PROJECT_IN,
    CS_ATTENTION_NORM,
    CS_QKV, /* fused; or else the next three */
    CS_QUERY,
    CS_KEY,
    CS_VALUE,
    CS_QUERY_NORM,
    CS_KEY_NORM,
    CS_ATTENTION_OUT,
    CS_MLP_NORM,
    CS_GATE,
    CS_UP,
    CS_DOWN,
    CS_FINAL_NORM,
    CS_PROJECT_OUT,
    CS_HEAD,
    CS_SLOT_COUNT
} cs_slot;

/* The slot is in the high bits of the traits. */
#define CS_SLOT_SHIFT 16

#define CS_MAX_RULE_DIMS 3
#define CS_MAX_CAPTURE_VALUES 65536

/* A rule stands for one tensor, or for one with each value of the captures in its name, as in
 * "layers.{layer}.mlp.experts.{expert}.up_proj.weight". */
typedef struct {
    const char *name; /* after the family's prefix */
    cs_size shape[CS_MAX_RULE_DIMS];
    int tp_dim;      /* the dimension that tensor parallelism divides, or CS_NO_DIM */
    unsigned traits; /* CS_IF_..., CS_IS_... and the slot */
} cs_rule;

typedef enum { CS_CAPTURE_LAYER, CS_CAPTURE_EXPERT, CS_CAPTURE_COUNT } cs_capture;

/* One of the tensors that a rule stands for. */
typedef struct {
    const cs_rule *rule;               /* NULL for a name that no rule matches */
    int64_t numbers[CS_CAPTURE_COUNT]; /* -1 for a capture that the rule lacks */
    size_t prefix_length;              /* of what comes before the rule's part of the name */
} cs_name_match;

/* A set of rows in the table of precision.c. It is 0 for a model without a config. */
typedef uint64_t cs_fp32_rules;

#define CS_NO_PADDING INT64_MAX

typedef struct cs_model cs_model;
typedef struct cs_architecture cs_architecture;
typedef struct cs_settings cs_settings;

typedef struct {
    const char *model_type;
    const char *prefix;   /* what transformers puts before all names but the head's */
    const cs_rule *rules; /* ends with a NULL name */
    /* Reads the sizes and options that the usual keys, which are read first, do not give. */
    void (*read_config)(cs_model *model, const cJSON *config);
    /* NULL for a family that cannot be trained. */
    void (*read_architecture)(cs_architecture *architecture, const cs_model *model,
                              cs_settings settings);
    const char *deviation_key; /* of initial values, if not initializer_range */
    bool has_padding_row;      /* in its embedding: the config's pad_token_id */
    int64_t padding_id;        /* where the config lacks that key; or CS_NO_PADDING */
    bool stores_inputs_first;  /* its layers' matrices are [inputs, outputs] */
} cs_family;

/* A size that the config does not give is 0. */
struct cs_model {
    const cs_family *family; /* NULL for a model without rules */
    int64_t layers, experts, hidden, embedding, vocab, positions, mlp, heads, kv_heads, head_size;
    unsigned options; /* CS_IF_... */
    bool tied;
    bool has_head;  /* a language model, not a bare or a classifying one */
    bool quantized; /* by declaration, so its weights are not shaped as the config says */
    cs_quantization quantization;
    cs_fp32_rules fp32_rules;
    cs_dtype dtype;
    const char *bad_key;  /* a size that the config gives wrongly, or NULL */
    const char *bad_flag; /* likewise a flag */
    cs_outline outline;
    bool has_cross_attention; /* whose tensors the rules do not list */
    bool may_lack_head;       /* whatever its architecture says */
};

/* NULL for a model_type without rules. */
const cs_family *cs_family_find(const char *model_type);
/* "gpt2, opt, ..." */
cs_label cs_family_names(bool only_trainable);
void cs_model_from_config(cs_model *model, const cJSON *config);
/* Call this before relying on the sizes. Work that does not, such as inspecting, goes on anyway. */
cs_status cs_model_check_config(const cs_model *model);
int64_t cs_model_size(const cs_model *model, cs_size size);

/* The rows for the config's model_type, and for those of its parts. */
cs_fp32_rules cs_fp32_rules_of(const cJSON *config);
/* Whether the tensor is in fp32 in a model whose dtype is `dtype`, which has 16 bits. */
bool cs_stays_in_fp32(cs_fp32_rules rules, const char *name, cs_dtype dtype);

/* ---- Applying the rules (rules.c) ---- */

/* Matches a tensor's name under any prefix. */
cs_name_match cs_rule_match(const cs_model *model, const char *name);
/* Whether the config has a layer, an expert and so on with each of the match's numbers. */
bool cs_match_is_in_range(const cs_model *model, const cs_name_match *match);
/* How many tensors the rule's captures range over, and the name of one of them, counted from 0. */
int64_t cs_rule_count(const cs_model *model, const cs_rule *rule);
cs_label cs_rule_name(const cs_model *model, const cs_rule *rule, const char *prefix,
                      int64_t instance);
/* A dimension that the config does not give is 0. */
cs_shape cs_rule_shape(const cs_model *model, const cs_rule *rule);
/* Tensor parallelism first, unless `rule` is NULL, then ZeRO-3. Fails if `tp` is above 1 and the
 * shape is not the config's. Whether `tp` suits the heads is for cs_split_check_heads. */
cs_status cs_rule_split(cs_split *split, const cs_model *model, const cs_rule *rule,
                        const char *name, const cs_shape *shape, int tp);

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
    bool unties;             /* sets tie_word_embeddings to false */
} cs_config_edits;

/* Copies a config as plain UTF-8, open to nobody whom the original shuts out. Unless `dtype` is
 * CS_NO_DTYPE, its dtype fields are updated; nothing else in it changes but by `edits`. */
cs_status cs_config_copy(const char *to, const char *from, cs_dtype dtype, cs_config_edits edits);

#endif
