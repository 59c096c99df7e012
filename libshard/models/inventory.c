#include "models/inventory.h"

#include "base/input_limits.h"
#include "base/memory.h"

#include <assert.h>
#include <inttypes.h>
#include <string.h>

static bool is_weight_in(const cs_rule *rule, cs_slot slot) {
    return rule->slot == slot && cs_ends_with(rule->name, ".weight");
}

/* Whether the config calls for the rule's tensors as tensors of their own. */
static bool is_required(const cs_model *model, const cs_rule *rule) {
    if (rule->traits & (CS_IS_OPTIONAL | CS_IS_ABSENT))
        return false;
    return rule->slot != CS_HEAD ||
           (model->has_head && !(model->tied && is_weight_in(rule, CS_HEAD)));
}

const char *cs_inventory_bare_prefix(const cs_model *model) {
    return *model->prefix ? strchr(model->prefix, '.') + 1 : "";
}

cs_prefix cs_inventory_prefix(const cs_catalog *catalog, const cs_model *model) {
    cs_prefix found = {cs_label_printf("%s", model->prefix), .is_loadable = true};
    bool has_bare = false, has_other = false;
    cs_prefix other = {0};
    for (size_t i = 0; i < catalog->count; i++) {
        const char *name = catalog->tensors[i].name;
        cs_name_match match = cs_rule_match(model, name);
        if (!match.rule || (match.numbers[CS_CAPTURE_LAYER] < 0 && match.rule->slot != CS_TOKENS) ||
            cs_model_is_prediction(model, name))
            continue;
        cs_label own = cs_label_printf("%.*s", (int)match.prefix_length, name);
        if (strcmp(own.text, found.name.text) == 0)
            return found;
        if (strcmp(own.text, cs_inventory_bare_prefix(model)) == 0) {
            has_bare = true;
        } else {
            if (!has_other)
                other.name = own;
            else if (strcmp(own.text, other.name.text) != 0)
                other.rival = own;
            has_other = true;
        }
    }
    /* Llama's class for this task, and those made from it, keep the model under another name. */
    other.is_loadable = strcmp(other.name.text, "transformer.") == 0 && !*other.rival.text &&
                        cs_ends_with(model->outline.architecture, "ForQuestionAnswering");
    if (has_bare)
        found.name = cs_label_printf("%s", cs_inventory_bare_prefix(model));
    return has_other && !has_bare ? other : found;
}

const cs_rule *cs_inventory_rule(const cs_model *model, cs_slot slot) {
    const cs_rule *rule = model->rules.items;
    for (; !is_weight_in(rule, slot) || (rule->traits & CS_IS_OPTIONAL); rule++)
        assert(rule + 1 < model->rules.items + model->rules.count);
    return rule;
}

/* The head stands beside the rest, so it has only the start of their prefix. */
static cs_label find_head(const cs_catalog *catalog, const cs_model *model, const cs_rule *rule) {
    cs_label prefix = cs_inventory_prefix(catalog, model).name, name = cs_rule_name(rule, "", 0);
    const char *leaf = cs_leaf_name(rule->name);
    size_t index, length = strlen(prefix.text);
    do {
        CS_FOR_EACH_RULE (head, model) {
            if (head->slot != CS_HEAD || strcmp(cs_leaf_name(head->name), leaf) != 0)
                continue;
            cs_label own = cs_label_printf("%.*s%s", (int)length, prefix.text, head->name);
            if (cs_catalog_find(catalog, own.text, &index))
                return own;
        }
    } while (length-- > 0);
    return name;
}

cs_label cs_inventory_name(const cs_catalog *catalog, const cs_model *model, cs_slot slot) {
    const cs_rule *rule = cs_inventory_rule(model, slot);
    return slot == CS_HEAD ? find_head(catalog, model, rule)
                           : cs_rule_name(rule, cs_inventory_prefix(catalog, model).name.text, 0);
}

static bool is_valid_shape(const cs_shape *shape) {
    int64_t room = INT64_MAX;
    for (int d = 0; d < shape->ndim; room /= shape->dims[d++])
        if (shape->dims[d] < 1 || shape->dims[d] > CS_MIN(room, INT32_MAX))
            return false;
    return true;
}

static cs_status refuse_size(const char *what, const char *name) {
    return cs_fail(CS_DAMAGED,
                   "%s%s is missing or out of range; give the config all of the model's sizes, as "
                   "transformers' config.save_pretrained does",
                   what, name);
}

static cs_status add_tensors(cs_catalog *catalog, const cs_model *model, const cs_rule *rule) {
    cs_label first = cs_rule_name(rule, model->prefix, 0);
    if (!is_valid_shape(&rule->shape))
        return refuse_size("a size of ", first.text);
    bool is_fp32 = cs_dtype_bits(model->dtype) == 16 &&
                   cs_stays_in_fp32(model->fp32_rules, first.text, model->dtype);
    cs_tensor tensor = {.shape = rule->shape,
                        .is_buffer = rule->traits & CS_IS_BUFFER,
                        .dtype = {[CS_WORKING] = is_fp32 ? CS_F32 : model->dtype}};
    for (int64_t instance = 0; instance < cs_rule_count(rule); instance++)
        CS_TRY(cs_catalog_add(catalog, cs_rule_name(rule, model->prefix, instance).text, &tensor));
    return CS_OK;
}

cs_status cs_inventory_fill(cs_catalog *catalog, const cs_model *model) {
    if (!model->family)
        return cs_fail(CS_UNSUPPORTED, "there are no rules for this model_type, so its tensors "
                                       "cannot be listed from the config; give the weights too");
    if (model->family->text_type && !model->family->towers)
        return cs_fail(CS_UNSUPPORTED, "there are rules only for the language model of this "
                                       "model_type, and not its towers; give the weights too");
    CS_TRY(cs_model_check_config(model));
    if (model->layers < 1 || model->layers > CS_MAX_CAPTURE_VALUES)
        return refuse_size("the number of ", "layers");
    if (model->experts > CS_MAX_CAPTURE_VALUES)
        return cs_fail(CS_DAMAGED, "the number of experts is out of range");
    int64_t total = 0;
    CS_FOR_EACH_RULE (rule, model) {
        if (!is_required(model, rule))
            continue;
        total += cs_rule_count(rule);
        if (cs_rule_count(rule) == 0 || total > CS_MAX_TENSORS)
            return refuse_size("the number of tensors like ", rule->name);
        CS_TRY(add_tensors(catalog, model, rule));
    }
    cs_catalog_sort(catalog, NULL);
    return CS_OK;
}

/* Those tensors are in the weight's module. A stack has none of its own, so they extend its name.
 */
bool cs_inventory_is_encoded(const cs_catalog *catalog, const char *name) {
    size_t length = strlen(name) - (cs_ends_with(name, ".weight") ? strlen("weight") : 0), low = 0;
    cs_label stem = cs_label_printf("%.*s", (int)length, name);
    for (size_t high = catalog->count; low < high;) {
        size_t middle = (low + high) / 2;
        if (cs_compare_names(catalog->tensors[middle].name, stem.text) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    for (; low < catalog->count && cs_starts_with(catalog->tensors[low].name, stem.text); low++)
        if (!cs_is_among(catalog->tensors[low].name + length,
                         CS_WORDS("", "weight", "bias", "_bias")))
            return true;
    return false;
}

static cs_status check_instance(const cs_catalog *catalog, const cs_model *model, const char *name,
                                cs_shape expected, const char *path) {
    bool may_be_packed = model->quantized && expected.ndim >= 2 && strchr(name, '.');
    if (may_be_packed && cs_inventory_is_encoded(catalog, name))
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
    if (rule->slot == CS_HEAD)
        return find_head(catalog, model, rule);
    cs_label name = cs_rule_name(rule, prefix, instance);
    size_t index;
    if (!model->tied || rule->slot != CS_TOKENS || cs_catalog_find(catalog, name.text, &index))
        return name;
    cs_label head = cs_inventory_name(catalog, model, CS_HEAD);
    return cs_catalog_find(catalog, head.text, &index) ? head : name;
}

/* A config that names no class may be of the bare model, whose names have no prefix. */
static bool needs_head(const cs_model *model, const char *prefix) {
    bool is_bare = strcmp(prefix, cs_inventory_bare_prefix(model)) == 0;
    return !is_bare || (*model->outline.architecture && !model->may_lack_head);
}

/* DeepSeek's names mark such a layer, even if the config no longer counts it. */
static bool is_prediction_layer(const cs_catalog *catalog, const cs_model *model,
                                const char *layers, int64_t layer) {
    size_t index;
    return layer < model->layers + model->outline.prediction_layers ||
           cs_catalog_find(
               catalog, cs_label_printf("%s%" PRId64 ".enorm.weight", layers, layer).text, &index);
}

/* Whether transformers would drop this tensor of a layer, and so compute something else than the
 * model that was saved. What it does not know outside the layers is another task's head. */
static bool is_surplus(const cs_model *model, const char *name, bool is_in_layer) {
    /* Quantizers add tensors, such as biases of zero, and so may a model's own code. */
    if (model->quantized || model->outline.has_custom_code || model->has_cross_attention)
        return false;
    cs_name_match match = cs_rule_match(model, name);
    if (!match.rule)
        return is_in_layer && cs_ends_with(name, ".weight");
    return (is_in_layer || (match.rule->traits & CS_IN_TOWER)) &&
           ((match.rule->traits & CS_IS_ABSENT) ||
            (cs_rule_count(match.rule) > 0 && !match.is_in_range));
}

static cs_status check_surplus(const cs_catalog *catalog, const cs_model *model, const char *prefix,
                               const char *path) {
    cs_label layers = cs_label_printf("%s%s", prefix, model->stack.text);
    for (size_t i = 0, stack; i < catalog->count; i++) {
        const char *name = catalog->tensors[i].name;
        if (!cs_starts_with(name, prefix))
            continue;
        int64_t layer = cs_starts_with(name, layers.text) ? cs_layer_number(&stack, name) : -1;
        if (model->layers > 0 && layer >= model->layers) {
            if (!is_prediction_layer(catalog, model, layers.text, layer))
                return cs_fail(CS_DAMAGED, "%s: %s is beyond the %" PRId64 " layers of config.json",
                               path, name, model->layers);
        } else if (is_surplus(model, name, layer >= 0)) {
            return cs_fail(CS_DAMAGED, "%s: the %s model of config.json has no place for %s", path,
                           model->family->model_type, name);
        }
    }
    return CS_OK;
}

static cs_status check_rule(const cs_catalog *catalog, const cs_model *model, const cs_rule *rule,
                            const char *prefix, const char *path, cs_problems *problems) {
    if (!is_required(model, rule) || (rule->slot == CS_HEAD && !needs_head(model, prefix)))
        return CS_OK;
    /* A config can claim any number of layers. Past the catalog's size, some are surely missing. */
    int64_t count = CS_MIN(cs_rule_count(rule), (int64_t)catalog->count + 1);
    for (int64_t instance = 0; instance < count; instance++) {
        cs_label name = stored_name(catalog, model, prefix, rule, instance);
        CS_TRY(cs_tolerate(problems, check_instance(catalog, model, name.text, rule->shape, path)));
    }
    return CS_OK;
}

cs_status cs_inventory_check(const cs_catalog *catalog, const cs_model *model, const char *path,
                             cs_problems *problems) {
    if (cs_model_check_config(model) != CS_OK)
        return cs_tolerate(problems, cs_blame(CS_DAMAGED, "%s", path));
    cs_label prefix = cs_inventory_prefix(catalog, model).name;
    /* The embedding comes first, since it shows most plainly that a config is another model's. */
    const cs_rule *embedding = cs_inventory_rule(model, CS_TOKENS);
    CS_TRY(check_rule(catalog, model, embedding, prefix.text, path, problems));
    CS_FOR_EACH_RULE (rule, model)
        if (rule != embedding)
            CS_TRY(check_rule(catalog, model, rule, prefix.text, path, problems));
    return cs_tolerate(problems, check_surplus(catalog, model, prefix.text, path));
}

cs_name_match cs_inventory_match(const cs_model *model, const char *name) {
    cs_name_match match = cs_rule_match(model, name);
    if (match.rule && match.rule->slot != CS_HEAD &&
        !(is_required(model, match.rule) && match.is_in_range))
        match.rule = NULL;
    return match;
}
