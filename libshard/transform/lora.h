/* Merging a LoRA adapter: a store in which each weight that it changes has the merged values. */
#ifndef CS_TRANSFORM_LORA_H
#define CS_TRANSFORM_LORA_H

#include "transform/adapter.h"
#include "transform/stash.h"

/* Wraps `*store`, which is the adapter's base or wraps that, and puts the wrapper in its place. The
 * adapter's tensors go to `stash`. */
cs_status cs_lora_wrap(cs_store **store, const cs_adapter *adapter, cs_stash *stash);

#endif
