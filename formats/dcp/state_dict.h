/* The writer of CS_AS_DCP. */
#ifndef CS_FORMATS_DCP_STATE_DICT_H
#define CS_FORMATS_DCP_STATE_DICT_H

#include "dcp/write.h"
#include "torch/adam.h"

cs_status cs_dcp_check(const cs_output *output);
cs_status cs_dcp_create(cs_store **store, const cs_output *output, const char *folder);

/* Adds the settings of torch.optim.AdamW under optimizer.param_groups.GROUP. Unless `is_fused`, the
 * choice of kernel is left to PyTorch. */
cs_status cs_dcp_add_adam_group(cs_dcp_writer *dcp, const char *group, const cs_adam *adam,
                                bool is_fused);

#endif
