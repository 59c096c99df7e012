/* A PEFT adapter inside a checkpoint. A trainer saves the names that PEFT has in memory, with or
 * without the weights of the model under the adapter. */
#ifndef CS_SOURCE_PEFT_H
#define CS_SOURCE_PEFT_H

#include "source/checkpoint.h"

#define CS_LORA_CONFIG_NAME "adapter_config.json"
#define CS_PEFT_PREFIX "base_model.model."

bool cs_holds_adapter(const cs_checkpoint *checkpoint);
/* Whether it has the weights under the adapter too. */
bool cs_holds_adapted_model(const cs_checkpoint *checkpoint);

/* Each of these opens one part of `whole` as a checkpoint of its own, which the caller closes even
 * after a failure. The adapter is what PEFT's save_pretrained would write, and its side folder has
 * the adapter_config.json that the trainer left. */
cs_status cs_open_adapter_in(cs_checkpoint **adapter, const cs_checkpoint *whole);
cs_status cs_open_model_in(cs_checkpoint **model, const cs_checkpoint *whole);

#endif
