/* PyTorch Distributed Checkpoint, in its two forms. */
#ifndef CS_FORMATS_DCP_H
#define CS_FORMATS_DCP_H

#include "interface/format.h"

/* A folder of .distcp files, its .metadata, or the folder in which Accelerate keeps one for the
 * model and one for the optimizer. */
cs_probe cs_dcp_probe;
cs_opener cs_dcp_open;

/* A folder of shard-*.safetensors files, each with the offsets of its pieces. */
cs_probe cs_dcp_safetensors_probe;
cs_opener cs_dcp_safetensors_open;

#endif
