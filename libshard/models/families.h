/* The families with rules, and help for writing one.
 *
 * To add a family, copy phi3.c, which is the shortest, and add a row to CS_FAMILIES. */
#ifndef CS_MODELS_FAMILIES_H
#define CS_MODELS_FAMILIES_H

#include "models/architecture.h"

/* clang-format off */
#define CS_FAMILIES(ROW) \
    ROW(cs_gpt2) \
    ROW(cs_opt) \
    ROW(cs_llama) \
    ROW(cs_mistral) \
    ROW(cs_qwen2) \
    ROW(cs_qwen3) \
    ROW(cs_phi3) \
    ROW(cs_gpt_neox) \
    ROW(cs_bloom)
/* clang-format on */

#define CS_DECLARE_FAMILY(name) extern const cs_family name;
CS_FAMILIES(CS_DECLARE_FAMILY)

/* `fallback` if the key is absent or null; also if it is malformed, which `model` remembers. */
int64_t cs_config_size(cs_model *model, const cJSON *config, const char *key, int64_t fallback);
/* Likewise, but a malformed flag counts as false, so that no weight is dropped as tied. */
bool cs_config_flag(cs_model *model, const cJSON *config, const char *key, bool fallback);
/* `options` if the flag is set, else 0. */
unsigned cs_config_options(cs_model *model, const cJSON *config, const char *key, bool fallback,
                           unsigned options);
void cs_config_read_grouped_heads(cs_model *model, const cJSON *config);

/* Shorthand for the tables. */
#define HIDDEN CS_SIZE_HIDDEN
#define EMBEDDING CS_SIZE_EMBEDDING
#define VOCAB CS_SIZE_VOCAB
#define POSITIONS CS_SIZE_POSITIONS
#define MLP CS_SIZE_MLP
#define GATE_UP CS_SIZE_GATE_UP
#define HEAD CS_SIZE_HEAD
#define QUERIES CS_SIZE_QUERIES
#define KV CS_SIZE_KV
#define QKV_BLOCKS CS_SIZE_QKV_BLOCKS
#define QKV_BY_HEAD CS_SIZE_QKV_BY_HEAD
#define EXPERTS CS_SIZE_EXPERTS
#define WHOLE CS_NO_DIM
#define PADDING_ROW(default_id) .has_padding_row = true, .padding_id = (default_id)
#define AS(slot) (CS_##slot << CS_SLOT_SHIFT)

/* The two rules of a module that has a weight and a bias. `if_bias` is the option that the bias
 * exists only with, or 0. As in Megatron, tp divides the outputs of a column-parallel projection,
 * and the inputs of a row-parallel one. Their other side has the hidden size. */
/* clang-format off */
#define LAYER_NORM(name, traits) \
    {name ".weight", {HIDDEN}, WHOLE, traits}, \
    {name ".bias", {HIDDEN}, WHOLE, traits}
#define COLUMN_PARALLEL(name, outputs, traits, if_bias) \
    {name ".weight", {outputs, HIDDEN}, 0, traits}, \
    {name ".bias", {outputs}, 0, (traits) | (if_bias)}
#define ROW_PARALLEL(name, inputs, traits, if_bias) \
    {name ".weight", {HIDDEN, inputs}, 1, traits}, \
    {name ".bias", {HIDDEN}, WHOLE, (traits) | (if_bias)}
/* clang-format on */

#endif
