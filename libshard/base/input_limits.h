/* The most that any input may have, whatever its format. Each is far above what real models need,
 * and keeps what a forged file can cost in bounds. docs/guarantees.md lists them. The public header
 * has those that size its types: CS_MAX_DIMS and CS_MAX_RANKS. */
#ifndef CS_BASE_INPUT_LIMITS_H
#define CS_BASE_INPUT_LIMITS_H

#include <stdint.h>

#define CS_MAX_HEADER 100000000                /* bytes: a safetensors header, a zip directory */
#define CS_MAX_JSON_FILE ((uint64_t)512 << 20) /* bytes */
#define CS_MAX_PICKLE_MEMORY ((uint64_t)1 << 30)
#define CS_MAX_PICKLE_GROWTH 8  /* or this many times the pickle's own size, if that is more */
#define CS_MAX_VALUES (1 << 24) /* in one JSON text or saved object */
#define CS_MAX_NESTING 128      /* of JSON, of a saved object, of HDF5 groups */
#define CS_MAX_TENSORS (1 << 20)
#define CS_MAX_TIES 1024
#define CS_MAX_NAME 1024 /* bytes */
/* Of a tensor, and of all together. Their bits can then be counted in 64. */
#define CS_MAX_ELEMENTS ((int64_t)1 << 48)
#define CS_MAX_FILES 99999 /* of weights, whose names have five digits */

/* The format and argument of a refusal, for cs_fail. */
#define CS_PAST_LIMIT(what, limit) "it is past the limit of %llu " what, (unsigned long long)(limit)

#endif
