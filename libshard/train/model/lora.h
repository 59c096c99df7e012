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

/* `rule` may be NULL. */
bool cs_lora_adapts(const cs_lora *lora, const cs_rule *rule);
float cs_lora_scale(const cs_lora *lora);
/* `factor` is 'A' or 'B'. */
cs_label cs_lora_factor_name(const cs_lora *lora, const cs_rule *rule, int64_t layer, char factor);

#endif
