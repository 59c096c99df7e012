/* Which tensors are the scales of FP8 weights, and how they lie over them. */
#include "models/fp8.h"

#include "base/memory.h"

#include <inttypes.h>
#include <string.h>

#define DEFAULT_BLOCK ((cs_scale_block){128, 128})
#define MX_BLOCK ((cs_scale_block){1, 32})

/* A weight's name ends in the first, and its scale's in the second. The weight's own come first. */
static const struct {
    const char *weight, *scale;
    bool is_of_activations;
} spellings[] = {
    {"", "_scale_inv", false},           {"", "_scale", false},
    {".weight", ".scale", false},        {".weight", ".qscale_weight", false}, /* Mistral's */
    {".weight", ".scale_weight", false},                                       /* ComfyUI's */
    {".weight", ".input_scale", true},   {".weight", ".input_scale_ub", true},
    {".weight", ".output_scale", true},  {".weight", ".activation_scale", true},
    {".weight", ".qscale_act", true},    {".weight", ".scale_input", true},
    {"", "_activation_scale", true}, /* of stacked experts */
};

bool cs_is_fp8(const cs_tensor *tensor) {
    cs_dtype dtype = tensor->dtype[CS_WORKING];
    return cs_dtype_is_quantized_float(dtype) && cs_dtype_bits(dtype) == 8 && dtype != CS_F8_E8M0;
}

bool cs_fp8_find_scale(size_t *scale, const cs_catalog *catalog, size_t weight) {
    const cs_tensor *tensor = &catalog->tensors[weight];
    for (size_t i = 0; cs_is_fp8(tensor) && !spellings[i].is_of_activations; i++)
        if (cs_find_respelled(scale, catalog, tensor->name, spellings[i].weight,
                              spellings[i].scale))
            return true;
    return false;
}

bool cs_fp8_find_weight(size_t *weight, const cs_catalog *catalog, const char *name) {
    for (size_t i = 0, scale; i < CS_LENGTH(spellings); i++)
        if (cs_find_respelled(weight, catalog, name, spellings[i].scale, spellings[i].weight) &&
            cs_fp8_find_scale(&scale, catalog, *weight))
            return spellings[i].is_of_activations ||
                   strcmp(catalog->tensors[scale].name, name) == 0;
    return false;
}

bool cs_fp8_is_accessory(const cs_tensor *tensor) {
    if (cs_ends_with_any(tensor->name, CS_WORDS(".q_scale", ".k_scale", ".v_scale", ".kv_scale",
                                                "_fake_quantizer.qscale_act")))
        return cs_shape_count(&tensor->shape) == 1;
    return strcmp(cs_leaf_name(tensor->name), "scaled_fp8") == 0; /* ComfyUI's mark */
}

bool cs_fp8_is_foreign_scale(const cs_catalog *catalog, const char *name) {
    for (size_t i = 0, weight; i < CS_LENGTH(spellings); i++)
        if (cs_find_respelled(&weight, catalog, name, spellings[i].scale, spellings[i].weight) &&
            cs_dtype_bits(catalog->tensors[weight].dtype[CS_WORKING]) <= 8 &&
            !cs_is_fp8(&catalog->tensors[weight]))
            return true;
    return false;
}

static bool has_blocks(const cs_shape *scale, const cs_shape *weight, const cs_fp8_grid *grid) {
    cs_shape expected = *weight;
    expected.dims[weight->ndim - 2] = CS_CEIL_DIV(grid->rows, grid->block_rows);
    expected.dims[weight->ndim - 1] = CS_CEIL_DIV(grid->columns, grid->block_columns);
    if (cs_shape_equal(scale, &expected))
        return true;
    expected.dims[--expected.ndim] = 0; /* a scale for each row may lack the last dimension */
    return grid->block_rows == 1 && grid->block_columns == grid->columns &&
           cs_shape_equal(scale, &expected);
}

static bool fit_grid(cs_fp8_grid *grid, const cs_shape *weight, const cs_shape *scale,
                     const cs_scale_block *blocks, int block_count) {
    int64_t count = CS_MAX(cs_shape_count(weight), 1);
    *grid = (cs_fp8_grid){1, count, 1, count};
    if (cs_shape_count(scale) == 1 || cs_shape_count(weight) == 0)
        return true;
    if (weight->ndim < 2)
        return false;
    int64_t rows = weight->dims[weight->ndim - 2], columns = weight->dims[weight->ndim - 1];
    const cs_scale_block undeclared[] = {{1, columns}, {rows, columns}};
    for (int i = 0; i < block_count + (int)CS_LENGTH(undeclared); i++) {
        cs_scale_block block = i < block_count ? blocks[i] : undeclared[i - block_count];
        *grid = (cs_fp8_grid){rows, columns, block.rows, block.columns};
        if (has_blocks(scale, weight, grid))
            return true;
    }
    return false;
}

cs_status cs_fp8_grid_of(cs_fp8_grid *grid, const cs_catalog *catalog,
                         const cs_quantization *declared, size_t weight, size_t scale) {
    const cs_tensor *values = &catalog->tensors[weight];
    const cs_tensor *scales = &catalog->tensors[scale];
    cs_dtype dtype = scales->dtype[CS_WORKING];
    if (!cs_dtype_is_castable(dtype) && dtype != CS_F8_E8M0 && dtype != CS_U8)
        return cs_fail(CS_UNSUPPORTED,
                       "%s is in %s, which is no dtype for scales; leave out {dtype}", scales->name,
                       cs_dtype_name(dtype));
    const cs_scale_block usual[] = {DEFAULT_BLOCK, MX_BLOCK};
    const cs_scale_block *blocks = declared->block_count > 0 ? declared->blocks : usual;
    /* MXFP8 is known by its scales, which are exponents. */
    int usual_count = cs_dtype_is_castable(dtype) ? 1 : 2;
    if (fit_grid(grid, &values->shape, &scales->shape, blocks,
                 declared->block_count > 0 ? declared->block_count : usual_count))
        return CS_OK;
    return cs_fail(CS_DAMAGED,
                   "%s has the shape %s, which does not cover the weight's %s in blocks of "
                   "%" PRId64 " x %" PRId64 "; correct weight_block_size, block_structure or "
                   "group_size in its quantization_config",
                   scales->name, cs_shape_label(&scales->shape).text,
                   cs_shape_label(&values->shape).text, blocks->rows, blocks->columns);
}
