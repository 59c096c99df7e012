/* A family: the tensors that configs of one model_type call for, as data.
 *
 * It is a tree of nodes, like the model's tree of modules, and families share its branches, which
 * are called blocks. Sizes and conditions are formulas (formula.h) over the config. */
#ifndef CS_MODELS_SCHEMA_FAMILY_H
#define CS_MODELS_SCHEMA_FAMILY_H

#include "base/text.h"

/* The part that a weight or a bias plays, for code that computes with it or rearranges it. */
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
    CS_ATTENTION_OUT_NORM, /* of the branch's output, before the residual sum */
    CS_MLP_NORM,
    CS_GATE_UP, /* fused; or else the next two */
    CS_GATE,
    CS_UP,
    CS_DOWN,
    CS_MLP_OUT_NORM,
    CS_FINAL_NORM,
    CS_PROJECT_OUT,
    CS_HEAD,
    CS_SLOT_COUNT
} cs_slot;

/* What else is true of a tensor. */
enum {
    CS_IS_BUFFER = 1 << 0,       /* it is not trained */
    CS_IS_OPTIONAL = 1 << 1,     /* it may be stored, but the model does without it */
    CS_IS_EXPERT = 1 << 2,       /* it belongs to one routed expert, or to all */
    CS_IS_STACK = 1 << 3,        /* its dimension 0 counts the experts */
    CS_IS_LAST = 1 << 4,         /* it comes after the layers */
    CS_IN_TOWER = 1 << 5,        /* it is outside the language model */
    CS_HAS_PADDING_ROW = 1 << 6, /* a row for each token, if the family has one for padding */
    /* The rest are given by expansion. */
    CS_IS_ABSENT = 1 << 7, /* other configs have it, but this one has no place for it */
    CS_HAS_ANY_SHAPE = 1 << 8,
};

/* A tensor, or a module if it has a block. What a module has applies to all within it. */
typedef struct cs_node {
    /* As transformers has it in memory, or "" for nodes that are only grouped. The segments
     * {layer}, {expert} and {block} count up to the settings `layers`, `experts` and `blocks`. */
    const char *name;
    /* A formula for each dimension, with commas between; NULL for any shape. The dimension that tp
     * divides is in brackets, with a bar between any sections that it divides one by one:
     *
     *     hidden, [mlp]                         anywhere
     *     [heads of head], hidden               between heads
     *     [kv_heads of head repeat], hidden     likewise, or repeated if there are fewer than ranks
     *     [mlp | mlp], hidden                   the gate's rows, and then the up projection's */
    const char *shape;
    const struct cs_node *block; /* ends with a NULL name */
    const char *when;            /* the condition on which it exists, or NULL */
    const char *const *settings;
    cs_slot slot;
    unsigned traits;
    /* Its values in a new model: a formula for a constant, "normal(DEVIATION)", "uniform(BOUND)" or
     * "log_uniform(LEAST, MOST)", which is the logarithm of a uniform value. NULL means zeros for
     * a bias and "normal(deviation)" for the rest. */
    const char *start;
} cs_node;

/* transformers loads a model from several arrangements of its tensors. A form is one of them: a set
 * of these bits. Formulas see the last four as `older`, `in_memory`, `stacked` and `transposed`. */
typedef unsigned cs_form;
enum {
    CS_OTHER_PREFIXES = 1 << 0,
    CS_OLDER_FORM = 1 << 1, /* as published, where save_pretrained now writes otherwise */
    CS_MEMORY_NAMES = 1 << 2,
    CS_STACKED_EXPERTS = 1 << 3,
    CS_TRANSPOSED_EXPERTS = 1 << 4, /* a stack of [inputs, outputs] */
};

typedef struct {
    const char *text;   /* before the names of the language model, but for its head's */
    const char *head;   /* NULL for "" */
    const char *towers; /* of a multimodal family; `text` starts with it */
} cs_prefixes;

typedef struct {
    const char *from, *to; /* the first `from` in a name is replaced; a number there is # */
} cs_renaming;

typedef struct {
    const char *model_type;
    /* Of the language model. Whatever has the slot CS_HEAD gets the head's prefix. */
    const cs_node *nodes;
    const char *const *settings; /* they override the usual ones */
    /* Another family, whose settings this one's override. Unless this one has nodes, it also has
     * the other's nodes, prefixes and renamings, and adds to its forms. */
    const char *like;

    /* The second is for CS_OTHER_PREFIXES. The first is "model." unless it is given. */
    cs_prefixes prefixes[2];
    /* These end with a NULL `from`. The first apply without CS_MEMORY_NAMES, and the second with
     * CS_OLDER_FORM. */
    const cs_renaming *saved_names, *older_names;
    /* What save_pretrained writes, what a model has in memory, and further bits that may vary in
     * what from_pretrained loads. The second has CS_MEMORY_NAMES if there are `saved_names`. */
    cs_form saved_form, memory_form, other_forms;
    bool is_published_as_in_memory; /* though save_pretrained writes another form */

    /* A multimodal family has these in place of nodes. Its language model is of the family that
     * text_config names, or else of `text_type`. Its own settings and towers read the whole config.
     */
    const char *text_type;
    const cs_node *towers; /* NULL if they are not listed */
    /* If such towers have names of their own in memory, a glob for one of those. */
    const char *towers_in_memory;

    bool stores_inputs_first; /* its layers' matrices are [inputs, outputs] */
} cs_family;

#endif
