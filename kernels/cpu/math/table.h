/* The entries of cs_math. This folder is compiled once for each path, which CS_PATH names. */
#ifndef CS_CPU_MATH_TABLE_H
#define CS_CPU_MATH_TABLE_H

#include "operations.h"

#define CS_JOIN(name, path) cs_##name##_##path
#define CS_EXPAND_AND_JOIN(name, path) CS_JOIN(name, path)
/* The name of this path's copy of a function, such as cs_matmul_avx2. */
#define ON_PATH(name) CS_EXPAND_AND_JOIN(name, CS_PATH)

#define CS_DECLARE(name) __typeof__(*((cs_math *)0)->name) ON_PATH(name);
CS_OPERATIONS(CS_DECLARE)

#endif
