/* The parameters of Megatron-Core's GPTModel: how tensor parallelism divides each, and the order in
 * which the model registers them. The per-rank form records neither, nor do the optimizer's flat
 * buckets. */
#ifndef CS_FORMATS_MEGATRON_PARAMETERS_H
#define CS_FORMATS_MEGATRON_PARAMETERS_H

#include "torch/torch.h"

#define CS_MEGATRON_LAYERS "decoder.layers."
#define CS_MEGATRON_EMBEDDING "embedding.word_embeddings.weight"
#define CS_MEGATRON_FINAL_NORM "decoder.final_layernorm.weight"
#define CS_MEGATRON_HEAD "output_layer.weight"

typedef struct {
    const char *name; /* as in torch_dist's keys; in a layer, what follows the layer's number */
    enum { CS_OF_EMBEDDING, CS_OF_LAYER, CS_OF_EXPERT, CS_OF_HEAD } place;
    enum {
        CS_TP_COPY,
        CS_TP_ROWS,
        CS_TP_COLUMNS,
        /* If it has twice as many rows as `next` has columns, each rank has its own rows of the
         * gate and then its own of the up projection. Otherwise as CS_TP_ROWS. */
        CS_TP_GATED_ROWS,
        /* Transformer Engine copies it, so that it has rows for all the columns of `next`.
         * Otherwise as CS_TP_ROWS. */
        CS_TP_LATENT_ROWS,
    } split;
    const char *next; /* the weight that takes its output, in the same module */
    bool is_buffer;
    /* Transformer Engine registers this norm here, inside a linear layer. Without that library it
     * comes first in the layer, though torch_dist gives it the same key. */
    bool may_come_first;
} cs_megatron_parameter;

/* By a key without its layer's number, or NULL. The rows are those of one array, in the order of
 * registration. */
const cs_megatron_parameter *cs_megatron_parameter_find(const char *name, bool is_in_layer);

/* If `*text` starts with `prefix` and a number of at most six digits, moves past both. */
bool cs_megatron_take_number(int *number, const char **text, const char *prefix);

/* Whether a leaf under torch_dist's keys is a tensor of the model. */
bool cs_megatron_is_weight(const cs_leaf *leaf);
/* Adds a tensor's leaf, or finds the one of that name. The pointer is as for cs_state_add_leaf. */
cs_status cs_megatron_leaf(cs_leaf **leaf, cs_state_dict *state, const char *name, cs_dtype dtype,
                           const cs_shape *shape);
/* The key of a weight's master or moment in the reshardable form of the optimizer. */
cs_status cs_megatron_role_key(cs_path *key, const char *weight, cs_role role);
/* What Megatron calls a master or a moment. */
const char *cs_megatron_role_name(cs_role role);

#endif
