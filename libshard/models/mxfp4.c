#include "models/mxfp4.h"

#include "models/quantization.h"

bool cs_is_mxfp4(const cs_tensor *tensor) {
    return tensor->dtype[CS_WORKING] == CS_U8 && tensor->shape.ndim == 4 &&
           cs_ends_with(tensor->name, CS_MXFP4_BLOCKS);
}

bool cs_mxfp4_find_scales(size_t *scales, const cs_catalog *catalog, size_t blocks) {
    const cs_tensor *tensor = &catalog->tensors[blocks];
    return cs_is_mxfp4(tensor) &&
           cs_find_respelled(scales, catalog, tensor->name, CS_MXFP4_BLOCKS, CS_MXFP4_SCALES);
}

bool cs_mxfp4_find_blocks(size_t *blocks, const cs_catalog *catalog, const char *name) {
    return cs_find_respelled(blocks, catalog, name, CS_MXFP4_SCALES, CS_MXFP4_BLOCKS) &&
           cs_is_mxfp4(&catalog->tensors[*blocks]);
}

cs_status cs_mxfp4_shape(cs_shape *shape, const cs_tensor *blocks, const cs_tensor *scales) {
    const int64_t *dims = blocks->shape.dims;
    cs_shape groups = {3, {dims[0], dims[1], dims[2]}};
    cs_dtype dtype = scales->dtype[CS_WORKING];
    if ((dtype != CS_U8 && dtype != CS_F8_E8M0) || !cs_shape_equal(&scales->shape, &groups))
        return cs_fail(CS_DAMAGED,
                       "%s is %s %s, but %s needs U8 %s; restore it from the original model",
                       scales->name, cs_dtype_name(dtype), cs_shape_label(&scales->shape).text,
                       blocks->name, cs_shape_label(&groups).text);
    *shape = (cs_shape){3, {dims[0], 2 * dims[2] * dims[3], dims[1]}};
    return CS_OK;
}
