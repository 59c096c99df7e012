/* PyTorch's names for dtypes, such as "torch.bfloat16". Each is NULL if there is none. */
#ifndef CS_FORMATS_TORCH_DTYPES_H
#define CS_FORMATS_TORCH_DTYPES_H

#include "coloshard.h"

const char *cs_torch_dtype_name(cs_dtype dtype);
/* The class of its typed storage, which only the older dtypes have. */
const char *cs_torch_storage_name(cs_dtype dtype);

#endif
