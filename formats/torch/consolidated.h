/* The files in which Meta publishes Llama. */
#ifndef CS_FORMATS_TORCH_CONSOLIDATED_H
#define CS_FORMATS_TORCH_CONSOLIDATED_H

#include "torch/torch.h"

/* Any one of the files stands for all. A folder counts only if it has no other weights. */
cs_probe cs_consolidated_probe;
cs_opener cs_consolidated_open;

#endif
