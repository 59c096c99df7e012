/* Finding the form of a model's tensors. Each form that transformers loads is tried, and the one
 * wins whose rules find the most tensors, in the right shapes.
 *
 * Shapes alone tell a stack from its transpose. One stack can be square, but never both of a layer:
 * the hidden size would have to be an expert's width, and twice that. */
#include "models/inventory.h"

#include <string.h>

typedef struct {
    size_t points;
    bool has_layers;   /* it has some tensor of a layer */
    bool lacks_weight; /* and lacks one that a layer needs */
} score;

static score score_of(const cs_model *model, const cs_catalog *catalog) {
    cs_prefix prefix = cs_inventory_prefix(catalog, model);
    score total = {.points = prefix.is_loadable};
    CS_FOR_EACH_RULE (rule, model) {
        size_t index;
        cs_label name = cs_rule_name(rule, prefix.name.text, 0);
        bool is_plain = cs_catalog_find(catalog, name.text, &index);
        bool is_there = is_plain || (model->quantized && rule->shape.ndim >= 2 &&
                                     cs_inventory_is_encoded(catalog, name.text));
        total.points += is_there;
        total.points += is_plain && cs_shape_equal(&catalog->tensors[index].shape, &rule->shape);
        if (rule->number_count == 0)
            continue;
        total.has_layers |= is_there;
        total.lacks_weight |=
            !is_there && !(rule->traits & (CS_IS_OPTIONAL | CS_IS_ABSENT | CS_IS_BUFFER));
    }
    return total;
}

/* Whether a layer has a weight that is not the family's, nor one that PEFT has wrapped or added. */
static bool has_foreign_weight(const cs_model *model, const cs_catalog *catalog) {
    cs_label prefix = cs_inventory_prefix(catalog, model).name;
    cs_label layers = cs_label_printf("%s%s", prefix.text, model->stack.text);
    for (size_t i = 0; i < catalog->count; i++) {
        const char *name = catalog->tensors[i].name;
        if (cs_starts_with(name, layers.text) && cs_ends_with(name, ".weight") &&
            !strstr(name, ".base_layer.") && !strstr(name, ".lora_") &&
            !cs_model_is_prediction(model, name) && !cs_rule_match(model, name).rule)
            return true;
    }
    return false;
}

cs_status cs_model_fit(cs_model *model, const cs_catalog *catalog) {
    if (!model->family)
        return CS_OK;
    /* Quantizers take stacks apart, and bring their own loaders. */
    cs_form varying = model->varying_forms, first = model->form;
    if (model->quantized && model->experts > 0)
        varying |= CS_STACKED_EXPERTS;
    score best = score_of(model, catalog);
    for (cs_form flipped = 1; flipped <= varying; flipped++) {
        if (flipped & ~varying)
            continue;
        CS_SCOPED(cs_model) other;
        CS_TRY(cs_model_in_form(&other, model, first ^ flipped, false));
        score own = score_of(&other, catalog);
        if (own.points > best.points) {
            cs_model worse = *model;
            *model = other;
            other = worse;
            best = own;
        }
    }
    /* A weight that is only missing is damage. One with another in its place is another design,
     * which custom code may have, and a quantizer with a loader of its own, such as MLX. */
    bool is_other_design = best.lacks_weight && has_foreign_weight(model, catalog);
    if (model->outline.has_custom_code ? !best.has_layers || is_other_design
                                       : model->quantized && model->experts > 0 && is_other_design)
        model->family = NULL;
    return CS_OK;
}
