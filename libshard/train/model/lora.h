/* Which layers LoRA adapts, and how. A layer with the frozen weight W then computes with
 * W + scale B A, where only the factors A [rank, inputs] and B [outputs, rank] are trained. Names
 * and files are PEFT's. */
#ifndef CS_TRAIN_MODEL_LORA_H
#define CS_TRAIN_MODEL_LORA_H

#include "colotrain.h"
#include "models/model.h"
#include "storage/path.h"

/* It holds no pointers, so it can be sent to other ranks. A zeroed one adapts nothing. */
typedef struct {
    int rank;
    double alpha;
    bool is_rank_stabilized;
    cs_path targets; /* with commas between; the same layers always give the same text */
    cs_label prefix; /* of the modules' names in transformers' model */
} cs_lora;

/* Checks what can be told without the model. */
cs_status cs_lora_check_options(const cs_train_options *options);
/* Gives the folder of an adapter, which may be a name on the Hub, or a run. */
cs_status cs_lora_locate(cs_path *folder, const char *adapter, const cs_context *context);
/* From the options, or if `adapter` is not NULL, from the config in that folder, which the options
 * may only repeat. */
cs_status cs_lora_describe(cs_lora *lora, const cs_model *model, const cs_train_options *options,
                           const char *adapter, const cs_context *context);

/* `rule` may be NULL. */
bool cs_lora_adapts(const cs_lora *lora, const cs_rule *rule);
float cs_lora_scale(const cs_lora *lora);
/* `factor` is 'A' or 'B'. */
cs_label cs_lora_factor_name(const cs_lora *lora, const cs_rule *rule, int64_t layer, char factor);
/* Fills `text` with an adapter_config.json. */
cs_status cs_lora_write_config(cs_text *text, const cs_lora *lora, const cs_model *model,
                               const char *base);

#endif
