/* The header of a NumPy array file. */
#ifndef CS_DATA_NPY_H
#define CS_DATA_NPY_H

#include "train/data/token_file.h"

#define CS_NPY_MAGIC "\x93NUMPY"

/* Refuses any array but one of integers in C order. */
cs_status cs_npy_read_layout(cs_token_layout *layout, cs_file *file);

#endif
