/* Whether a model can be dequantized. It is done whole or not at all, because no loader would read
 * the remains of a scheme whose declaration is gone. */
#include "transform/fp8.h"

#include <string.h>

#define KEEP_ALL "Leave out --dtype, which keeps the model as it is"

/* The weight of the module that the tensor `name` belongs to, if that is in FP8. */
static bool find_fp8_sibling(size_t *weight, const cs_catalog *catalog, const char *name) {
    cs_path sibling;
    int module = (int)(cs_leaf_name(name) - name);
    return cs_path_printf(&sibling, "%.*sweight", module, name) == CS_OK &&
           cs_catalog_find(catalog, sibling.text, weight) && cs_is_fp8(&catalog->tensors[*weight]);
}

/* Such as a smoothing scale for the inputs, or an order of the columns. */
static bool is_unknown_state(size_t *weight, const cs_catalog *catalog, const char *name) {
    const char *leaf = cs_leaf_name(name);
    return (cs_starts_with(leaf, "weight_") || strstr(leaf, "scale") || strstr(leaf, "quant")) &&
           !cs_fp8_find_weight(weight, catalog, name) && find_fp8_sibling(weight, catalog, name);
}

cs_status cs_fp8_check_tensor(const cs_checkpoint *checkpoint, size_t index, bool expects_scales) {
    const cs_catalog *catalog = &checkpoint->contents.catalog;
    const cs_tensor *tensor = &catalog->tensors[index];
    size_t other;
    if (is_unknown_state(&other, catalog, tensor->name))
        return cs_fail(CS_UNSUPPORTED,
                       "%s: %s cannot be dequantized, since it is not known how %s applies to "
                       "it. " KEEP_ALL,
                       checkpoint->contents.path, catalog->tensors[other].name, tensor->name);
    if (expects_scales && cs_is_fp8(tensor) && !cs_fp8_is_accessory(tensor) &&
        !cs_fp8_find_scale(&other, catalog, index))
        return cs_fail(CS_UNSUPPORTED,
                       "%s: %s cannot be dequantized, since its scale is missing or has an unknown "
                       "name. " KEEP_ALL,
                       checkpoint->contents.path, tensor->name);
    return CS_OK;
}

cs_status cs_fp8_check_declaration(const cs_checkpoint *checkpoint) {
    if (!checkpoint->model.quantization.acts_at_run_time)
        return CS_OK;
    return cs_fail(CS_UNSUPPORTED,
                   "%s: it cannot be dequantized, since its transform_config or "
                   "moe_sparsity_config acts at run time, and a plain model would compute "
                   "something else. " KEEP_ALL,
                   checkpoint->contents.path);
}
