/* LoRA on a stack of experts, which PEFT calls a target parameter. One A and one B hold the factors
 * of all the experts: A as [experts, rank, inputs], and B as [outputs, rank, experts]. */
#include "transform/adapter.h"

#include "base/memory.h"
#include "models/counterpart.h"
#include "models/inventory.h"

#include <string.h>

/* PEFT once gave A the first dimension of every stack's matrices. Since 0.19.1 it gives that to B,
 * except where transformers marks the experts as transposed. Only a square has to go by that. */
cs_status cs_stack_is_transposed(bool *is_transposed, const cs_adapter *adapter,
                                 const cs_change *change) {
    const int64_t *dims = change->in_memory.dims;
    *is_transposed = dims[1] != change->b->shape.dims[0];
    if (dims[1] != dims[2])
        return CS_OK;
    const char *version = cs_json_string(cs_json_get(adapter->config.json, "peft_version"));
    if (version && cs_starts_with_any(version, CS_WORDS("0.18.2", "0.19.0", "0.19.1.dev")))
        return cs_fail(CS_UNSUPPORTED,
                       "the matrices of %s are square, and PEFT %s does not tell which way its "
                       "factors lie; merge it with that PEFT",
                       change->module, version);
    *is_transposed = !version || cs_compare_names(version, "0.19") < 0 ||
                     cs_is_among(adapter->base->model.outline.model_type,
                                 CS_WORDS("gpt_oss", "openai_privacy_filter"));
    return CS_OK;
}

/* PEFT adapts every parameter that its config targets. */
cs_status cs_stacks_check_coverage(const cs_adapter *adapter) {
    const cs_model *model = &adapter->base->model;
    if (!model->family)
        return CS_OK;
    cs_forms forms = {model, &adapter->in_memory,
                      cs_inventory_prefix(adapter->catalog, model).name};
    for (size_t i = 0; i < adapter->catalog->count; i++) {
        const cs_change *change = &adapter->changes[i];
        const cs_rule *rule = cs_inventory_match(model, change->name).rule;
        if (cs_is_changed(change) || !rule || !(rule->traits & CS_IS_EXPERT))
            continue;
        cs_counterpart stack = cs_counterpart_of(&forms, change->name);
        if (cs_lora_targets_parameter(&adapter->config, stack.name.text))
            return cs_fail(CS_REFUSED,
                           "it has nothing for %s, which " CS_LORA_CONFIG_NAME
                           " targets; name the base that the adapter was trained on",
                           stack.name.text);
    }
    return CS_OK;
}

static cs_status put_experts_first(cs_view *view, size_t old, int64_t experts) {
    const cs_tensor *b = &cs_view_source(view)->tensors[old];
    int64_t outputs = b->shape.dims[0], rank = b->shape.dims[1] / experts;
    cs_link link = {cs_region_of(0, &(cs_shape){3, {experts, outputs, rank}}),
                    cs_region_of(old, &(cs_shape){3, {outputs, rank, experts}}),
                    {2, 0, 1}};
    CS_TRY(cs_view_add(&link.to.tensor, view, b->name, &b->shape));
    return cs_view_link(view, &link);
}

/* `experts` has, for each of the adapter's tensors, the count of those whose B it is, or 0. */
static cs_status view_factors(cs_adapter *adapter, const int64_t *experts) {
    cs_view *view;
    CS_TRY(cs_view_wrap(&view, &adapter->store));
    for (size_t i = 0; i < cs_view_source(view)->count; i++)
        CS_TRY(experts[i] > 0 ? put_experts_first(view, i, experts[i]) : cs_view_keep(view, i));
    return cs_view_end(view);
}

cs_status cs_stacks_separate_factors(cs_adapter *adapter) {
    const cs_catalog *own = adapter->store->catalog;
    int64_t *experts;
    CS_TRY(CS_NEW(experts, own->count));
    bool has_any = false;
    for (size_t i = 0; i < adapter->change_count; i++) {
        const cs_change *change = &adapter->changes[i];
        if (change->b && cs_change_experts(change) > 1) {
            experts[change->b - own->tensors] = cs_change_experts(change);
            has_any = true;
        }
    }
    cs_status status = has_any ? view_factors(adapter, experts) : CS_OK;
    free(experts);
    return status;
}
