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
cs_status cs_megatron_write(cs_view *view, const cs_model *model);

/* ---- What the checkpoint records of the model (megatron_args.c) ---- */

/* Refuses a config that is another model's, and centres the norms as transformers does. */
cs_status cs_megatron_prepare(cs_contents *contents, const cs_model *model,
                              const cs_context *context);

/* Wraps the contents' store in one that adds 1, or -1, to each norm's weight and master.
 * (megatron_norms.c) */
cs_status cs_megatron_shift_norms(cs_contents *contents, float shift);

#endif
