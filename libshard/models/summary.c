/* A catalog's totals. They are here because a count of parameters has to know of packed weights. */
#include "models/mxfp4.h"

static uint64_t count_parameters(const cs_catalog *catalog, const cs_tensor *tensor) {
    size_t blocks;
    if (tensor->is_buffer || cs_mxfp4_find_blocks(&blocks, catalog, tensor->name))
        return 0;
    return (uint64_t)cs_shape_count(&tensor->shape) * (cs_is_mxfp4(tensor) ? 2 : 1);
}

cs_summary cs_catalog_summary(const cs_catalog *catalog) {
    cs_summary summary = {.tensors = catalog->count,
                          .ties = catalog->ties.keys.count,
                          .is_compressed = catalog->is_compressed,
                          .has_fingerprints = catalog->has_fingerprints,
                          .family = catalog->family,
                          .layout = cs_layout_kind_name(catalog->layout),
                          .mesh = catalog->mesh,
                          .step = catalog->train.step};
    for (size_t i = 0; i < catalog->count; i++) {
        const cs_tensor *tensor = &catalog->tensors[i];
        summary.parameters += count_parameters(catalog, tensor);
        CS_FOR_EACH_ROLE (role) {
            summary.bytes[role] += cs_tensor_bytes(tensor, role);
            summary.has_role[role] |= tensor->dtype[role] != CS_NO_DTYPE;
        }
    }
    return summary;
}
