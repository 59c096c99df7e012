/* Finding the form of a model's tensors. Each form that transformers loads is tried, and the one
 * wins whose rules find the most tensors, in the right shapes.
 *
 * Shapes alone tell a stack from its transpose. One stack can be square, but never both of a layer:
 * the hidden size would have to be an expert's width, and twice that. */
#include "models/inventory.h"

typedef struct {
    size_t points;
    bool has_layers;
} score;

static score score_of(const cs_model *model, const cs_catalog *catalog) {
    cs_prefix prefix = cs_inventory_prefix(catalog, model);
    score total = {.points = prefix.is_loadable};
    CS_FOR_EACH_RULE (rule, model) {
        size_t index;
        if (!cs_catalog_find(catalog, cs_rule_name(rule, prefix.name.text, 0).text, &index))
            continue;
        total.points += 1 + (size_t)cs_shape_equal(&catalog->tensors[index].shape, &rule->shape);
        total.has_layers |= rule->number_count > 0;
    }
    return total;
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
    if (model->outline.has_custom_code && !best.has_layers)
        model->family = NULL;
    return CS_OK;
}
