#include "models/inventory.h"

#include "base/input_limits.h"
#include "base/memory.h"

#include <assert.h>
#include <inttypes.h>
#include <string.h>

static bool lacks_option(const cs_model *model, const cs_rule *rule) {
    return rule->traits & CS_IF_ANY & ~model->options;
}

/* Whether the config calls for the rule's tensors as parameters of their own. */
static bool is_required(const cs_model *model, const cs_rule *rule) {
    if ((rule->traits & (CS_IS_BUFFER | CS_IS_SYNONYM)) || lacks_option(model, rule))
        return false;
    return !(rule->traits & CS_IS_HEAD) || (model->has_head && !model->tied);
}

static int64_t instances(const cs_model *model, const cs_rule *rule) {
    return is_required(model, rule) ? cs_rule_count(model, rule) : 0;
}

const char *cs_inventory_bare_prefix(const cs_model *model) {
    return strchr(model->family->prefix, '.') + 1;
}

/* Layers for multi-token prediction are named as ordinary ones, under a prefix of their own. */
static bool is_for_prediction(const char *prefix) {
    return cs_starts_with(prefix, "mtp") || strstr(prefix, ".mtp");
}

cs_prefix cs_inventory_prefix(const cs_catalog *catalog, const cs_model *model) {
    cs_prefix found = {cs_label_printf("%s", model->family->prefix), .is_loadable = true};
    bool has_bare = false, has_other = false;
    cs_prefix other = {0};
    for (size_t i = 0; i < catalog->count; i++) {
        const char *name = catalog->tensors[i].name;
        cs_name_match match = cs_rule_match(model, name);
        if (!match.rule ||
            (match.numbers[CS_CAPTURE_LAYER] < 0 && !(match.rule->traits & CS_IS_EMBEDDING)))
            continue;
        cs_label own = cs_label_printf("%.*s", (int)match.prefix_length, name);
        if (strcmp(own.text, found.name.text) == 0)
            return found;
        if (strcmp(own.text, cs_inventory_bare_prefix(model)) == 0) {
            has_bare = true;
        } else if (!is_for_prediction(own.text)) {
            if (!has_other)
                other.name = own;
            else if (strcmp(own.text, other.name.text) != 0)
                other.rival = own;
            has_other = true;
        }
    }
    if (has_bare)
        found.name = cs_label_printf("%s", cs_inventory_bare_prefix(model));
    return has_other && !has_bare ? other : found;
}

const cs_rule *cs_inventory_rule(const cs_model *model, unsigned trait) {
    const cs_rule *rule = model->family->rules;
    for (; !(rule->traits & trait); rule++)
        assert(rule->name);
    return rule;
}

cs_label cs_inventory_name(const cs_catalog *catalog, const cs_model *model, unsigned trait) {
    cs_label prefix = cs_inventory_prefix(catalog, model).name;
    cs_label name = cs_rule_name(model, cs_inventory_rule(model, trait), prefix.text, 0);
    size_t longest = 0;
    /* The head stands beside the rest, so it has only the start of their prefix. */
    for (size_t i = 0; trait == CS_IS_HEAD && i < catalog->count; i++) {
        const char *own = catalog->tensors[i].name;
        cs_name_match match = cs_rule_match(model, own);
        if (match.rule && (match.rule->traits & CS_IS_HEAD) && match.prefix_length >= longest &&
            strncmp(own, prefix.text, match.prefix_length) == 0) {
            name = cs_label_printf("%s", own);
            longest = match.prefix_length + 1;
        }
    }
    return name;
}

static bool is_valid_shape(const cs_shape *shape) {
    int64_t room = INT64_MAX;
    for (int d = 0; d < shape->ndim; room /= shape->dims[d++])
        if (shape->dims[d] < 1 || shape->dims[d] > CS_MIN(room, INT32_MAX))
            return false;
    return true;
}

cs_status cs_inventory_fill(cs_catalog *catalog, const cs_model *model) {
    if (!model->family)
        return cs_fail(CS_UNSUPPORTED, "there are no rules for this model_type, so its tensors "
                                       "cannot be listed from the config; give the weights too");
    CS_TRY(cs_model_check_config(model));
    if (model->layers < 1 || model->layers > CS_MAX_CAPTURE_VALUES)
        return cs_fail(CS_DAMAGED, "the number of layers is missing or out of range");
    if (model->experts > CS_MAX_CAPTURE_VALUES)
        return cs_fail(CS_DAMAGED, "the number of experts is out of range");
    for (const cs_rule *rule = model->family->rules; rule->name; rule++) {
        cs_tensor tensor = {.shape = cs_rule_shape(model, rule),
                            .dtype = {[CS_WORKING] = model->dtype}};
        int64_t count = instances(model, rule);
        if (is_required(model, rule) && (count == 0 || count > CS_MAX_TENSORS))
            return cs_fail(CS_DAMAGED, "the number of tensors like %s is missing or out of range",
                           rule->name);
        for (int64_t instance = 0; instance < count; instance++) {
            cs_label name = cs_rule_name(model, rule, model->family->prefix, instance);
            if (!is_valid_shape(&tensor.shape))
                return cs_fail(CS_DAMAGED, "a size of %s is missing or out of range", name.text);
            CS_TRY(cs_catalog_add(catalog, name.text, &tensor));
        }
    }
    cs_catalog_sort(catalog, NULL);
    return CS_OK;
}

/* Whether the module of the weight `name` has tensors besides its weight and its bias, as it does
 * in every scheme of quantization. */
static bool is_encoded(const cs_catalog *catalog, const char *name) {
    cs_label module = cs_label_printf("%.*s", (int)(strrchr(name, '.') + 1 - name), name);
    size_t low = 0;
    for (size_t high = catalog->count; low < high;) {
        size_t middle = (low + high) / 2;
        if (cs_compare_names(catalog->tensors[middle].name, module.text) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    for (; low < catalog->count && cs_starts_with(catalog->tensors[low].name, module.text); low++) {
        const char *leaf = catalog->tensors[low].name + strlen(module.text);
        if (strcmp(leaf, "weight") != 0 && strcmp(leaf, "bias") != 0)
            return true;
    }
    return false;
}

static cs_status check_instance(const cs_catalog *catalog, const cs_model *model, const char *name,
                                cs_shape expected, const char *path) {
    bool may_be_packed = model->quantized && expected.ndim >= 2 && strchr(name, '.');
    if (may_be_packed && is_encoded(catalog, name))
        return CS_OK;
    size_t index;
    if (!cs_catalog_find(catalog, name, &index))
        return cs_fail(CS_DAMAGED, "%s: the parameter %s is missing; config.json calls for it",
                       path, name);
    const cs_tensor *tensor = &catalog->tensors[index];
    if (may_be_packed && !cs_dtype_is_castable(tensor->dtype[CS_WORKING]))
        return CS_OK;
    for (int d = 0; d < expected.ndim; d++)
        if (expected.dims[d] == 0)
            expected.dims[d] = tensor->shape.dims[d];
    if (!cs_shape_equal(&tensor->shape, &expected))
        return cs_fail(CS_DAMAGED, "%s: %s has the shape %s, but config.json calls for %s", path,
                       name, cs_shape_label(&tensor->shape).text, cs_shape_label(&expected).text);
    return CS_OK;
}

/* A tied embedding may be stored as the head alone. */
static cs_label stored_name(const cs_catalog *catalog, const cs_model *model, const char *prefix,
                            const cs_rule *rule, int64_t instance) {
    if (rule->traits & CS_IS_HEAD)
        return cs_inventory_name(catalog, model, CS_IS_HEAD);
    cs_label name = cs_rule_name(model, rule, prefix, instance);
    size_t index;
    if (!model->tied || !(rule->traits & CS_IS_EMBEDDING) ||
        cs_catalog_find(catalog, name.text, &index))
        return name;
    cs_label head = cs_inventory_name(catalog, model, CS_IS_HEAD);
    return cs_catalog_find(catalog, head.text, &index) ? head : name;
}

/* A config that names no class may be of the bare model, whose names have no prefix. */
static bool needs_head(const cs_model *model, const char *prefix) {
    bool is_bare = strcmp(prefix, cs_inventory_bare_prefix(model)) == 0;
    return !is_bare || (*model->outline.architecture && !model->may_lack_head);
}

/* Whether transformers would drop this tensor of a layer, and so compute something else than the
 * model that was saved. What it does not know outside the layers is another task's head. */
static bool is_surplus(const cs_model *model, const char *prefix, const char *name) {
    size_t stack;
    int64_t layer = cs_layer_number(&stack, name);
    const cs_rule *rule = model->family->rules;
    while (rule->name && !strchr(rule->name, '{'))
        rule++;
    if (layer < 0 || !rule->name)
        return false;
    cs_label layers = cs_label_printf("%s%.*s", prefix, (int)strcspn(rule->name, "{"), rule->name);
    if (!cs_starts_with(name, layers.text))
        return false;
    if (model->layers > 0 && layer >= model->layers)
        return layer >= model->layers + model->outline.prediction_layers;
    /* Quantizers add tensors, such as biases of zero, and so may a model's own code. */
    if (model->quantized || model->outline.has_custom_code || model->has_cross_attention)
        return false;
    cs_name_match match = cs_rule_match(model, name);
    if (!match.rule)
        return cs_ends_with(name, ".weight");
    return lacks_option(model, match.rule) ||
           (cs_rule_count(model, match.rule) > 0 && !cs_match_is_in_range(model, &match));
}

static cs_status check_surplus(const cs_catalog *catalog, const cs_model *model, const char *prefix,
                               const char *path) {
    for (size_t i = 0, stack; i < catalog->count; i++) {
        const char *name = catalog->tensors[i].name;
        if (!is_surplus(model, prefix, name))
            continue;
        if (cs_layer_number(&stack, name) >= model->layers)
            return cs_fail(CS_DAMAGED, "%s: %s is beyond the %" PRId64 " layers of config.json",
                           path, name, model->layers);
        return cs_fail(CS_DAMAGED, "%s: the %s model of config.json has no place for %s", path,
                       model->family->model_type, name);
    }
    return CS_OK;
}

cs_status cs_inventory_check(const cs_catalog *catalog, const cs_model *model, const char *path,
                             cs_problems *problems) {
    if (cs_model_check_config(model) != CS_OK)
        return cs_tolerate(problems, cs_blame(CS_DAMAGED, "%s", path));
    cs_label prefix = cs_inventory_prefix(catalog, model).name;
    for (const cs_rule *rule = model->family->rules; rule->name; rule++) {
        if ((rule->traits & CS_IS_HEAD) && !needs_head(model, prefix.text))
            continue;
        for (int64_t instance = 0; instance < instances(model, rule); instance++) {
            cs_label name = stored_name(catalog, model, prefix.text, rule, instance);
            CS_TRY(cs_tolerate(problems, check_instance(catalog, model, name.text,
                                                        cs_rule_shape(model, rule), path)));
        }
    }
    return cs_tolerate(problems, check_surplus(catalog, model, prefix.text, path));
}

cs_name_match cs_inventory_match(const cs_model *model, const char *name) {
    cs_name_match match = cs_rule_match(model, name);
    if (match.rule && !(match.rule->traits & CS_IS_HEAD) &&
        !(is_required(model, match.rule) && cs_match_is_in_range(model, &match)))
        match.rule = NULL;
    return match;
}
