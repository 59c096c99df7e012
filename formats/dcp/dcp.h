/* PyTorch Distributed Checkpoint, in its two forms. */
#ifndef CS_FORMATS_DCP_H
#define CS_FORMATS_DCP_H

#include "torch/torch.h"

/* A folder of .distcp files, its .metadata, or the folder in which Accelerate keeps one for the
 * model and one for the optimizer. */
cs_probe cs_dcp_probe;
cs_opener cs_dcp_open;

/* For trainers that have their own names: adds a folder's leaves to a state dict. */
cs_status cs_dcp_read_folder(cs_state_dict *state, const char *folder, cs_problems *problems);
/* Opens a leaf that is an entry of bytes, and that is not a step, one of Adam's settings or a
 * module's _extra_state. The caller frees `archive` even after a failure. */
cs_status cs_dcp_open_entry(cs_torch_archive *archive, cs_state_dict *state, const cs_leaf *leaf);

/* A folder of shard-*.safetensors files, each with the offsets of its pieces. */
cs_probe cs_dcp_safetensors_probe;
cs_opener cs_dcp_safetensors_open;

#endif
