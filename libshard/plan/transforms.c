/* Which transforms stand between a plan's source and its target. Each wraps the store before it,
 * and the rest of the plan sees only the outermost. */
#include "plan/plan.h"

#include "base/context.h"
#include "tensor/view.h"

/* Lists the weights to dequantize, and gives one that stays quantized, or NULL. */
static cs_status choose_weights(const cs_tensor **kept, cs_plan *plan) {
    const cs_catalog *source = &plan->source->contents.catalog;
    *kept = NULL;
    for (size_t i = 0, scale; i < source->count; i++) {
        if (!cs_scheme_of(&source->tensors[i]) || !cs_plan_selects(plan, i))
            continue;
        bool has_scale = cs_find_scale(&scale, source, i);
        if (cs_plan_keeps_dtype(plan, &source->tensors[i]) ||
            (has_scale && cs_plan_keeps_dtype(plan, &source->tensors[scale])))
            *kept = &source->tensors[i];
        else if (has_scale)
            CS_TRY(cs_dequantization_add(&plan->dequantization, &source->tensors[i]));
    }
    return CS_OK;
}

static cs_status choose_dequantization(cs_plan *plan) {
    cs_dequantization *wanted = &plan->dequantization;
    const cs_checkpoint *checkpoint = plan->source;
    const cs_catalog *source = &checkpoint->contents.catalog;
    const cs_tensor *kept;
    CS_TRY(choose_weights(&kept, plan));
    bool has_any = cs_dequantization_count(wanted) > 0, is_declared = checkpoint->model.quantized;
    wanted->declared = checkpoint->model.quantization;
    wanted->is_whole = has_any && !kept;
    if (kept && !has_any)
        return CS_OK;
    if (kept && is_declared)
        return cs_fail(CS_INVALID,
                       "{keep_dtype} keeps %s in %s while other weights are dequantized, "
                       "which the model's quantization_config would not describe; keep all the "
                       "%s weights, or none",
                       kept->name, cs_scheme_of(kept), cs_scheme_of(kept));
    for (size_t i = 0; i < source->count; i++)
        if (cs_plan_selects(plan, i) && !cs_plan_keeps_dtype(plan, &source->tensors[i]))
            CS_TRY(cs_dequantization_check_tensor(source, i, has_any || is_declared));
    return has_any ? cs_dequantization_check_declaration(&wanted->declared) : CS_OK;
}

/* A trainer that starts from FP8 or MXFP4 saves plain weights, of which the base's config is then
 * untrue. Under some other methods, plain weights are quantized as they are loaded. */
static bool has_outgrown_declaration(const cs_checkpoint *source) {
    const cs_catalog *catalog = &source->contents.catalog;
    const cs_quantization *declared = &source->model.quantization;
    bool has = source->base && declared->is_declared && !declared->is_evident &&
               !declared->acts_at_run_time && !cs_catalog_is_adapter(catalog) &&
               !cs_has_other_scheme(catalog, declared);
    for (size_t i = 0; has && i < catalog->count; i++)
        has = !cs_scheme_of(&catalog->tensors[i]);
    return has;
}

static void drop_declarations(cs_plan *plan) {
    plan->config_edits.drops_quantization = true;
    const cs_names *names = &plan->source->side_files.names;
    for (size_t i = 0; i < names->count; i++)
        if (cs_is_quantization_file(names->items[i]))
            cs_side_files_remove(&plan->side_files, names->items[i]);
}

static cs_status merge_adapter(cs_plan *plan) {
    CS_TRY(cs_adapter_match(plan->adapter, plan->store->catalog));
    /* A weight that is not selected stays in FP8, and would be refused if it had to be merged. */
    for (size_t i = 0; i < plan->adapter->change_count; i++) {
        cs_change *change = &plan->adapter->changes[i];
        if (!cs_plan_selects(plan, cs_plan_stored(plan, change->base).index))
            change->replacement = change->a = change->b = NULL;
    }
    return cs_lora_wrap(&plan->store, plan->adapter, &plan->stash);
}

cs_status cs_plan_wrap_source(cs_plan *plan) {
    plan->unwrapped = plan->store = plan->source->contents.store;
    plan->input = &plan->source->contents.catalog;
    if (cs_dequantization_count(&plan->dequantization) == 0 && !plan->adapter)
        return CS_OK;
    if (!plan->store)
        return cs_checkpoint_require_values(plan->source);
    CS_TRY(cs_dequantize(&plan->store, &plan->dequantization, &plan->stash));
    if (plan->adapter)
        CS_TRY(merge_adapter(plan));
    plan->input = plan->store->catalog;
    return CS_OK;
}

cs_status cs_plan_transforms(cs_plan *plan) {
    const cs_checkpoint *source = plan->source;
    cs_dequantization *wanted = &plan->dequantization;
    if (plan->options.dtype != CS_NO_DTYPE && plan->training == CS_NO_TRAINING &&
        !cs_has_other_scheme(&source->contents.catalog, &source->model.quantization))
        CS_TRY(cs_blame(choose_dequantization(plan), "%s", source->contents.path));
    CS_TRY(cs_plan_wrap_source(plan));
    bool is_plain = plan->training == CS_NO_TRAINING && has_outgrown_declaration(source);
    if (is_plain)
        cs_note(&source->context,
                "%s is not quantized, so the config loses its quantization_config",
                source->contents.path);
    if (wanted->is_whole || is_plain)
        drop_declarations(plan);
    if (cs_dequantization_count(wanted) > 0)
        cs_note(&source->context, "dequantizing %zu %s weights, and dropping their scales",
                cs_dequantization_count(wanted),
                wanted->mxfp4.count == 0 ? "FP8"
                : wanted->fp8.count == 0 ? "MXFP4"
                                         : "FP8 and MXFP4");
    plan->config_edits.unties = plan->adapter && plan->adapter->unties;
    return CS_OK;
}

cs_status cs_plan_fill_stashes(cs_plan *plan, const char *folder) {
    for (size_t k = 0; k < plan->peers.count; k++)
        CS_TRY(cs_plan_fill_stashes(plan->peers.plans[k], folder));
    return cs_stash_fill(&plan->stash, folder, &plan->source->context);
}

void cs_plan_close_stashes(cs_plan *plan) {
    for (size_t k = 0; k < plan->peers.count; k++)
        cs_plan_close_stashes(plan->peers.plans[k]);
    cs_file_close(&plan->stash.file);
}

cs_stored cs_plan_stored(const cs_plan *plan, size_t index) {
    const cs_contents *contents = &plan->source->contents;
    cs_ref tensor = {plan->store, index, CS_WORKING};
    while (tensor.store != contents->store) {
        cs_ref source;
        if (!cs_view_find_source(&source, tensor))
            source = cs_transform_source(tensor);
        if (source.store != tensor.store->inner)
            contents = &plan->borrowed.checkpoint->contents;
        tensor = source;
    }
    return (cs_stored){contents, tensor.index, &contents->catalog.tensors[tensor.index]};
}
