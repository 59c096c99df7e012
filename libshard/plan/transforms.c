/* Which transforms stand between a plan's source and its target. Each wraps the store before it,
 * and the rest of the plan sees only the outermost. */
#include "plan/plan.h"

#include "base/context.h"

/* Lists the FP8 weights to dequantize, and gives the name of one that stays in FP8, or NULL. */
static cs_status choose_weights(const char **kept, cs_plan *plan) {
    const cs_catalog *source = &plan->source->contents.catalog;
    *kept = NULL;
    for (size_t i = 0, scale; i < source->count; i++) {
        if (!cs_is_fp8(&source->tensors[i]) || !cs_plan_selects(plan, i))
            continue;
        bool has_scale = cs_fp8_find_scale(&scale, source, i);
        if (cs_plan_keeps_dtype(plan, i) || (has_scale && cs_plan_keeps_dtype(plan, scale)))
            *kept = source->tensors[i].name;
        else if (has_scale)
            CS_TRY(cs_names_add(&plan->dequantization.weights, source->tensors[i].name));
    }
    return CS_OK;
}

static cs_status choose_dequantization(cs_plan *plan) {
    cs_dequantization *wanted = &plan->dequantization;
    const cs_checkpoint *checkpoint = plan->source;
    const cs_catalog *source = &checkpoint->contents.catalog;
    const char *kept;
    CS_TRY(choose_weights(&kept, plan));
    bool has_any = wanted->weights.count > 0, is_declared = checkpoint->model.quantized;
    wanted->declared = checkpoint->model.quantization;
    wanted->is_whole = has_any && !kept;
    if (kept && !has_any)
        return CS_OK;
    if (kept && is_declared)
        return cs_fail(CS_INVALID,
                       "{keep_dtype} keeps %s in FP8 while other weights are dequantized, "
                       "which the model's quantization_config would not describe; keep all the "
                       "FP8 weights, or none",
                       kept);
    for (size_t i = 0; i < source->count; i++)
        if (cs_plan_selects(plan, i) && !cs_plan_keeps_dtype(plan, i))
            CS_TRY(cs_fp8_check_tensor(source, i, has_any || is_declared));
    return has_any ? cs_fp8_check_declaration(&wanted->declared) : CS_OK;
}

static void drop_declarations(cs_plan *plan) {
    plan->config_edits.drops_quantization = true;
    const cs_names *names = &plan->source->side_files.names;
    for (size_t i = 0; i < names->count; i++)
        if (cs_is_quantization_file(names->items[i]))
            cs_side_files_remove(&plan->side_files, names->items[i]);
}

cs_status cs_plan_wrap_source(cs_plan *plan) {
    plan->unwrapped = plan->store = plan->source->contents.store;
    plan->input = &plan->source->contents.catalog;
    if (plan->dequantization.weights.count == 0 && !plan->adapter)
        return CS_OK;
    if (!plan->store)
        return cs_checkpoint_require_values(plan->source);
    if (plan->dequantization.weights.count > 0)
        CS_TRY(cs_fp8_wrap(&plan->store, &plan->dequantization, &plan->stash));
    if (plan->adapter)
        CS_TRY(cs_lora_wrap(&plan->store, plan->adapter, &plan->stash));
    plan->input = plan->store->catalog;
    return CS_OK;
}

cs_status cs_plan_transforms(cs_plan *plan) {
    const cs_checkpoint *source = plan->source;
    cs_dequantization *fp8 = &plan->dequantization;
    if (plan->options.dtype != CS_NO_DTYPE && plan->training == CS_NO_TRAINING &&
        cs_fp8_is_only_scheme(&source->contents.catalog, &source->model.quantization))
        CS_TRY(cs_blame(choose_dequantization(plan), "%s", source->contents.path));
    /* A weight that is not selected stays in FP8, and would be refused if it had to be merged. */
    for (size_t i = 0; plan->adapter && i < plan->adapter->change_count; i++) {
        cs_change *change = &plan->adapter->changes[i];
        if (!cs_plan_selects(plan, change->base))
            change->replacement = change->a = change->b = NULL;
    }
    CS_TRY(cs_plan_wrap_source(plan));
    if (fp8->is_whole)
        drop_declarations(plan);
    if (fp8->weights.count > 0)
        cs_note(&source->context, "dequantizing %zu FP8 weights, and dropping their scales",
                fp8->weights.count);
    plan->config_edits.unties = plan->adapter && plan->adapter->unties;
    return CS_OK;
}

size_t cs_plan_stored_index(const cs_plan *plan, size_t index) {
    for (const cs_store *store = plan->store; store != plan->unwrapped; store = store->inner)
        index = store->catalog->tensors[index].origin;
    return index;
}
