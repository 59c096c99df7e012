/* Megatron-Core's GPTModel, under the keys of its torch_dist checkpoints. */
#ifndef CS_DIALECT_MEGATRON_H
#define CS_DIALECT_MEGATRON_H

#include "dialect/table.h"
#include "formats.h"

#define CS_MEGATRON_EMBEDDING "embedding.word_embeddings.weight"
#define CS_MEGATRON_HEAD "output_layer.weight"

/* ---- The table (megatron.c) ---- */

extern const char *const cs_megatron_families[];
cs_status cs_megatron_read(cs_view *view, const cs_model *model);

#endif
