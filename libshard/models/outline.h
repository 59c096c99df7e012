/* What a config tells of its model without a family's rules. Most of transformers' families use the
 * same few keys for their depth, width and vocabulary, and the same few names for their layers. */
#ifndef CS_MODELS_OUTLINE_H
#define CS_MODELS_OUTLINE_H

#include "base/json_read.h"
#include "tensor/catalog.h"

#define CS_MAX_DEPTHS 8

/* A stack of layers that the config calls for. */
typedef struct {
    int64_t layers;
    char key[48];  /* as the config has it, for messages */
    char part[8];  /* a word in the stack's name, such as "decoder", or "" for any stack */
    bool optional; /* the model may lack that part, as T5's encoder alone does */
} cs_depth;

/* It holds no pointers, since ranks send it to each other. A size that is not given is 0. */
typedef struct {
    char model_type[48];   /* "" if transformers does not load this config */
    char architecture[96]; /* the class that saved it, or "" */
    bool has_custom_code;
    bool has_own_head; /* a causal language model that does not tie its head */
    int64_t hidden, vocab;
    int64_t prediction_layers; /* for multi-token prediction, which may follow the others */
    cs_depth depths[CS_MAX_DEPTHS];
    int depth_count;
} cs_outline;

void cs_outline_read(cs_outline *self, const cJSON *config);
/* Reports where the tensors contradict the outline. Quantized weights may have any shape. */
cs_status cs_outline_check(const cs_catalog *catalog, const cs_outline *outline, bool quantized,
                           const char *path, cs_problems *problems);
/* Whether a token embedding has exactly the rows that the config gives. */
bool cs_outline_confirms_embedding(const cs_catalog *catalog, const cs_outline *outline);

/* The first number among a name's segments, or -1. `*stack_length` is that of all before it:
 * "model.layers." in "model.layers.3.mlp.experts.7.w1.weight". */
int64_t cs_layer_number(size_t *stack_length, const char *name);

#endif
