/* Scaled FP8: a weight is its 8-bit values times one scale for each block of them. Messages name
 * the tensor, and the caller adds the file. */
#ifndef CS_MODELS_FP8_H
#define CS_MODELS_FP8_H

#include "models/quantization.h"

/* The blocks of each matrix in a weight's last two dimensions. Those at the edges may be cut. */
typedef struct {
    int64_t rows, columns;
    int64_t block_rows, block_columns;
} cs_fp8_grid;

bool cs_is_fp8(const cs_tensor *tensor);
/* Whether tensor `weight` is in FP8 and has a scale. */
bool cs_fp8_find_scale(size_t *scale, const cs_catalog *catalog, size_t weight);
/* Whether the tensor `name` is the scale of an FP8 weight, or of that weight's inputs. */
bool cs_fp8_find_weight(size_t *weight, const cs_catalog *catalog, const char *name);
/* Whether it serves an FP8 model but no one weight, as the scale of a KV cache does. */
bool cs_fp8_is_accessory(const cs_tensor *tensor);
/* Whether the tensor `name` is spelled as a scale, but of a narrow weight that is not in FP8. */
bool cs_fp8_is_foreign_scale(const cs_catalog *catalog, const char *name);
/* Fails if the scale fits neither the declared blocks, nor the rows, nor the whole weight. */
cs_status cs_fp8_grid_of(cs_fp8_grid *grid, const cs_catalog *catalog,
                         const cs_quantization *declared, size_t weight, size_t scale);

#endif
