/* Which of a plan's tensors are computed rather than copied: FP8 weights, and an adapter's. */
#include "plan/plan.h"

#include "base/context.h"
#include "transform/fp8.h"

#include <stdlib.h>

static bool is_kept(const cs_plan *plan, const cs_plan_options *options, size_t index) {
    const cs_catalog *source = &plan->source->contents.catalog;
    return cs_globs_match(options->keep_dtype, source, source->tensors[index].name);
}

static bool is_dequantized(const cs_plan *plan, const cs_plan_options *options, size_t weight) {
    size_t scale;
    return cs_fp8_find_scale(&scale, &plan->source->contents.catalog, weight) &&
           !is_kept(plan, options, weight) && !is_kept(plan, options, scale);
}

/* Removes the scales of the dequantized weights, and with the declaration all that served it. */
static void drop_scales(cs_plan *plan, const cs_plan_options *options) {
    const cs_catalog *source = &plan->source->contents.catalog;
    cs_catalog *target = &plan->target;
    size_t count = 0, weight;
    for (size_t i = 0; i < target->count; i++) {
        cs_tensor *tensor = &target->tensors[i];
        const cs_tensor *origin = cs_plan_origin(plan, tensor);
        if (cs_fp8_find_weight(&weight, source, origin->name)
                ? is_dequantized(plan, options, weight)
                : plan->config_edits.drops_quantization && cs_fp8_is_accessory(origin))
            free(tensor->name);
        else
            target->tensors[count++] = *tensor;
    }
    target->count = count;
}

static void drop_declarations(cs_plan *plan) {
    plan->config_edits.drops_quantization = true;
    const cs_names *names = &plan->source->side_files.names;
    for (size_t i = 0; i < names->count; i++)
        if (cs_is_quantization_file(names->items[i]))
            cs_side_files_remove(&plan->side_files, names->items[i]);
}

static cs_status dequantize(cs_plan *plan, const cs_plan_options *options) {
    const cs_checkpoint *source = plan->source;
    cs_catalog *target = &plan->target;
    size_t decoded = 0, scale;
    const char *kept = NULL; /* a weight that --keep-dtype keeps in FP8 */
    for (size_t i = 0; i < target->count; i++) {
        cs_tensor *tensor = &target->tensors[i];
        tensor->is_dequantized = is_dequantized(plan, options, tensor->origin);
        decoded += tensor->is_dequantized;
        if (!tensor->is_dequantized && cs_is_fp8(tensor) &&
            (is_kept(plan, options, tensor->origin) ||
             cs_fp8_find_scale(&scale, &source->contents.catalog, tensor->origin)))
            kept = cs_plan_origin(plan, tensor)->name;
    }
    if (kept && decoded == 0)
        return CS_OK;
    if (kept && source->model.quantized)
        return cs_fail(CS_INVALID,
                       "%s: --keep-dtype keeps %s in FP8 while other weights are dequantized, "
                       "which the model's quantization_config would not describe; keep all the "
                       "FP8 weights, or none",
                       source->contents.path, kept);
    for (size_t i = 0; i < target->count; i++) {
        size_t origin = target->tensors[i].origin;
        if (!is_kept(plan, options, origin))
            CS_TRY(cs_fp8_check_tensor(source, origin, decoded > 0 || source->model.quantized));
        if (target->tensors[i].is_dequantized &&
            cs_fp8_find_scale(&scale, &source->contents.catalog, origin))
            CS_TRY(cs_fp8_grid_of(&(cs_fp8_grid){0}, source, origin, scale));
    }
    if (decoded == 0)
        return CS_OK;
    CS_TRY(cs_fp8_check_declaration(source));
    if (!kept)
        drop_declarations(plan);
    drop_scales(plan, options);
    cs_note(&source->context, "dequantizing %zu FP8 weights, and dropping their scales", decoded);
    return CS_OK;
}

static cs_status check_change(const cs_plan *plan, const cs_tensor *tensor) {
    const cs_change *change = tensor->change;
    cs_dtype own = tensor->is_dequantized ? CS_F32 : tensor->dtype[CS_WORKING];
    cs_dtype start = change->replacement ? change->replacement->dtype[CS_WORKING] : own;
    bool are_floats = cs_dtype_is_castable(own) && cs_dtype_is_castable(start);
    if (change->a ? are_floats && start != CS_F64 : are_floats || start == own)
        return CS_OK;
    return cs_fail(CS_UNSUPPORTED,
                   "%s: the adapter cannot be merged into %s, which is in %s; FP8 weights need a "
                   "--dtype, and others a base in fp32, fp16 or bf16",
                   plan->source->contents.path, change->name,
                   cs_dtype_name(cs_dtype_is_castable(own) ? start : own));
}

cs_status cs_plan_choose_transforms(cs_plan *plan, const cs_plan_options *options) {
    if (options->dtype != CS_NO_DTYPE && plan->training == CS_NO_TRAINING &&
        cs_fp8_is_only_scheme(plan->source))
        CS_TRY(dequantize(plan, options));
    plan->config_edits.unties = plan->adapter && plan->adapter->unties;
    for (size_t i = 0; i < plan->target.count; i++)
        if (plan->target.tensors[i].change)
            CS_TRY(check_change(plan, &plan->target.tensors[i]));
    return CS_OK;
}

bool cs_plan_transforms(const cs_plan *plan) {
    for (size_t i = 0; i < plan->target.count; i++)
        if (cs_tensor_is_transformed(&plan->target.tensors[i]))
            return true;
    return false;
}

cs_dtype cs_plan_source_dtype(const cs_plan *plan, const cs_tensor *tensor, cs_role role) {
    const cs_change *change = tensor->change;
    if (change && change->replacement && !change->a)
        return change->replacement->dtype[CS_WORKING];
    bool is_computed = tensor->is_dequantized || (change && change->a);
    return is_computed ? CS_F32 : cs_plan_origin(plan, tensor)->dtype[role];
}
