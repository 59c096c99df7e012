#include "models/unsplittable.h"

#include <string.h>

/* The length of the name of the tensor's module, with its dot. bitsandbytes puts its tables under
 * the weight itself. */
static size_t module_length(const char *name) {
    const char *weight = strstr(name, ".weight.");
    return (size_t)((weight ? weight + 1 : cs_leaf_name(name)) - name);
}

static const cs_rule *weight_rule(const cs_model *model, const char *name) {
    return cs_rule_match(model, cs_label_printf("%.*sweight", (int)module_length(name), name).text)
        .rule;
}

/* Scales are left out, since every rank has those of the weights that are divided. */
static bool is_prediction_weight(const cs_model *model, const cs_tensor *tensor) {
    return tensor->shape.ndim >= 2 && !strstr(cs_leaf_name(tensor->name), "scale") &&
           cs_model_is_prediction(model, tensor->name);
}

static bool is_unsplittable(const cs_model *model, const cs_tensor *tensor, cs_mesh mesh) {
    if (!cs_is_packed_weight(tensor) && !is_prediction_weight(model, tensor))
        return false;
    const cs_rule *own = cs_rule_match(model, tensor->name).rule;
    if (own && cs_shape_equal(&own->shape, &tensor->shape))
        return (own->traits & CS_IS_EXPERT) && cs_split_check_heads(&own->split, mesh) != CS_OK;
    const cs_rule *weight = own ? own : weight_rule(model, tensor->name);
    return !weight || weight->split.count > 0;
}

/* The length of the start that the names in the tensor's block share. It is a child of a layer, or
 * outside the layers, a module. A layer that holds its projections itself, as OPT's does, is one
 * block. */
static size_t block_length(const cs_model *model, const char *name) {
    size_t module = module_length(name), stack;
    if (cs_layer_number(&stack, name) < 0)
        return module;
    size_t layer = stack + strcspn(name + stack, ".") + 1;
    size_t child = layer + strcspn(name + layer, ".") + 1;
    if (child > module)
        return strlen(name);
    return child == module && weight_rule(model, name) ? layer : child;
}

void cs_mark_unsplittable(bool *is_whole, const cs_catalog *catalog, const cs_model *model) {
    const cs_tensor *tensors = catalog->tensors;
    for (size_t i = 0; i < catalog->count; i++) {
        if (is_whole[i] || !is_unsplittable(model, &tensors[i], catalog->mesh))
            continue;
        const char *name = tensors[i].name;
        size_t length = block_length(model, name), first = i;
        is_whole[i] = true;
        if (length == 0)
            continue;
        while (first > 0 && strncmp(tensors[first - 1].name, name, length) == 0)
            first--;
        for (; first < catalog->count && strncmp(tensors[first].name, name, length) == 0; first++)
            is_whole[first] = true;
    }
}
