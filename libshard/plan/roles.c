/* Which roles a plan's tensors have, in which dtypes, and what each is cast from. */
#include "plan/plan.h"

#include "base/context.h"
#include "base/memory.h"
#include "cpu/cast.h"
#include "models/inventory.h"

#include <string.h>

/* Scales, tables and packed values are the encoding of a quantized weight: rounding them would
 * change the weight. Each scheme names them differently, so in a quantized model only a plain
 * weight or bias is taken for numbers. bitsandbytes packs a weight in one column of any dtype. */
static bool is_quantization_state(const cs_checkpoint *source, const cs_tensor *tensor) {
    const cs_catalog *catalog = &source->contents.catalog;
    const char *name = tensor->name, *leaf = cs_leaf_name(name);
    if (cs_is_quantized(&source->model.quantization))
        return strcmp(leaf, "weight") == 0 ? tensor->shape.ndim == 2 && tensor->shape.dims[1] == 1
                                           : strcmp(leaf, "bias") != 0;
    static const char *const suffixes[] = {"_scale", "_scale_inv"};
    for (size_t i = 0, index; i < CS_LENGTH(suffixes); i++) {
        if (!cs_ends_with(name, suffixes[i]))
            continue;
        cs_label weight = cs_label_printf("%.*s", (int)(strlen(name) - strlen(suffixes[i])), name);
        if (cs_catalog_find(catalog, weight.text, &index))
            return cs_dtype_bits(catalog->tensors[index].dtype[CS_WORKING]) <= 8;
    }
    return false;
}

static const cs_tensor *stored_as(const cs_plan *plan, const cs_tensor *origin) {
    return cs_plan_stored(plan, (size_t)(origin - plan->input->tensors)).tensor;
}

/* A model that is dequantized whole has none left, and a dequantized weight is numbers. */
static bool stays_quantization_state(const cs_plan *plan, const cs_tensor *origin) {
    if (plan->config_edits.drops_quantization || !is_quantization_state(plan->source, origin))
        return false;
    return origin->rounds_to == CS_NO_DTYPE || !cs_scheme_of(stored_as(plan, origin));
}

/* What a tensor of numbers is cast to. One that is kept in fp32 is not widened for nothing. */
static cs_dtype dtype_of_numbers(const cs_model *model, const cs_tensor *tensor, cs_dtype wanted) {
    bool is_exact = cs_own_dtype(tensor) == wanted && tensor->dtype[CS_MASTER] == CS_NO_DTYPE;
    return !is_exact && cs_dtype_bits(wanted) == 16 &&
                   cs_stays_in_fp32(model->fp32_rules, tensor->name, wanted)
               ? CS_F32
               : wanted;
}

cs_dtype cs_cast_dtype(const cs_checkpoint *checkpoint, size_t index, cs_dtype wanted) {
    const cs_catalog *catalog = cs_checkpoint_catalog(checkpoint);
    if (index >= catalog->count || wanted >= CS_DTYPE_COUNT || !cs_dtype_is_castable(wanted))
        return CS_NO_DTYPE;
    const cs_tensor *tensor = &catalog->tensors[index];
    cs_dtype stored = tensor->dtype[CS_WORKING];
    return cs_dtype_is_castable(stored) &&
                   (checkpoint->is_dequantized || !is_quantization_state(checkpoint, tensor))
               ? dtype_of_numbers(&checkpoint->model, tensor, wanted)
               : stored;
}

static bool is_left_untrained(const cs_plan *plan, const cs_tensor *origin) {
    const cs_model *model = &plan->source->model;
    if (plan->training == CS_NO_TRAINING)
        return false;
    if (model->family && model->has_head && !cs_catalog_is_adapter(plan->input))
        return !cs_inventory_match(model, origin->name).rule;
    return origin->is_buffer || !cs_dtype_is_castable(origin->dtype[CS_WORKING]);
}

static bool is_cast(const cs_plan *plan, const cs_tensor *origin) {
    if (plan->restores_dtype && origin->is_buffer) /* training has not cast it */
        return false;
    return !is_left_untrained(plan, origin) && plan->options.dtype != CS_NO_DTYPE &&
           cs_dtype_is_castable(origin->dtype[CS_WORKING]) &&
           !cs_plan_keeps_dtype(plan, stored_as(plan, origin)) &&
           !stays_quantization_state(plan, origin);
}

/* CS_ROLE_COUNT for a role that starts at zero. */
static cs_role source_role(const cs_plan *plan, const cs_tensor *tensor, cs_role role) {
    const cs_tensor *origin = cs_plan_origin(plan, tensor);
    bool has_master = origin->dtype[CS_MASTER] != CS_NO_DTYPE;
    bool spares_master =
        plan->options.goal == CS_MERGE && plan->source->contents.merges_working_weights;
    if (role == CS_WORKING)
        return has_master && !spares_master && is_cast(plan, origin) ? CS_MASTER : CS_WORKING;
    if (role == CS_MASTER)
        return has_master ? CS_MASTER : CS_WORKING;
    return plan->training == CS_TRAIN_AFRESH || origin->dtype[role] == CS_NO_DTYPE ? CS_ROLE_COUNT
                                                                                   : role;
}

static void choose_dtypes(cs_tensor *tensor, const cs_plan *plan) {
    const cs_tensor *origin = cs_plan_origin(plan, tensor);
    tensor->dtype[CS_WORKING] = cs_own_dtype(origin);
    if (is_cast(plan, origin))
        tensor->dtype[CS_WORKING] =
            plan->training == CS_NO_TRAINING
                ? dtype_of_numbers(&plan->source->model, origin, plan->options.dtype)
                : plan->options.dtype;
    cs_dtype working = tensor->dtype[CS_WORKING];
    if (plan->options.master && !tensor->is_buffer && cs_dtype_is_castable(working) &&
        working != CS_F64)
        tensor->dtype[CS_MASTER] = CS_F32;
    if (plan->training != CS_NO_TRAINING) {
        tensor->is_buffer = is_left_untrained(plan, origin);
        tensor->dtype[CS_MASTER] = working == CS_F32 ? CS_NO_DTYPE : CS_F32;
        tensor->dtype[CS_EXP_AVG] = tensor->dtype[CS_EXP_AVG_SQ] = CS_F32;
    }
    bool working_only = plan->options.goal == CS_MERGE || plan->training == CS_TRAIN_FROZEN ||
                        (plan->training != CS_NO_TRAINING && tensor->is_buffer);
    CS_FOR_EACH_ROLE (role)
        if (working_only && role != CS_WORKING)
            tensor->dtype[role] = CS_NO_DTYPE;
}

/* Masters are all or nothing, so that master/ is a model of its own. They are left out only if
 * each would be a copy of its working weight. */
static void drop_needless_masters(cs_plan *plan) {
    cs_catalog *target = &plan->target;
    for (size_t i = 0; i < target->count; i++) {
        const cs_tensor *tensor = &target->tensors[i];
        if (tensor->dtype[CS_MASTER] != CS_NO_DTYPE &&
            (tensor->dtype[CS_WORKING] != CS_F32 ||
             source_role(plan, tensor, CS_WORKING) != source_role(plan, tensor, CS_MASTER)))
            return;
    }
    if (plan->options.master || cs_catalog_has_role(target, CS_MASTER))
        cs_note(&plan->source->context,
                "no master/ is written: only fp16 and bf16 working weights need masters");
    for (size_t i = 0; i < target->count; i++)
        target->tensors[i].dtype[CS_MASTER] = CS_NO_DTYPE;
}

static cs_status add_flow(cs_plan *plan, size_t index, cs_role from) {
    const cs_tensor *tensor = &plan->target.tensors[index];
    cs_flow flow = {index, from, .source_dtype = cs_plan_origin(plan, tensor)->dtype[from]};
    CS_FOR_EACH_ROLE (role)
        if (tensor->dtype[role] != CS_NO_DTYPE && source_role(plan, tensor, role) == from)
            flow.roles[flow.role_count++] = role;
    if (flow.role_count == 0)
        return CS_OK;
    if (flow.role_count == 2 && tensor->dtype[CS_WORKING] != flow.source_dtype) {
        flow.roles[0] = CS_MASTER;
        flow.roles[1] = CS_WORKING;
    }
    CS_TRY(CS_GROW(plan->flows, plan->flow_count));
    plan->flows[plan->flow_count++] = flow;
    return CS_OK;
}

static void explain_cast(const cs_plan *plan) {
    size_t from_masters = 0, quantized = 0, in_fp32 = 0;
    for (size_t i = 0; i < plan->target.count; i++) {
        const cs_tensor *tensor = &plan->target.tensors[i];
        from_masters += source_role(plan, tensor, CS_WORKING) == CS_MASTER;
        const cs_tensor *origin = cs_plan_origin(plan, tensor);
        cs_dtype dtype = tensor->dtype[CS_WORKING];
        quantized += cs_dtype_is_quantized_float(dtype) || stays_quantization_state(plan, origin);
        in_fp32 += dtype != plan->options.dtype && is_cast(plan, origin);
    }
    const cs_context *context = &plan->source->context;
    if (from_masters > 0)
        cs_note(context, "casting to %s from the fp32 masters",
                cs_dtype_torch_name(plan->options.dtype));
    if (quantized > 0)
        cs_note(context, "%zu quantized tensors and scales keep their dtype", quantized);
    if (in_fp32 > 0)
        cs_note(context, "%zu tensors are in float32, which the model needs for them", in_fp32);
}

/* A glob of `keep_dtype` may be meant for borrowed tensors. */
static cs_status check_kept(const cs_plan *plan) {
    const cs_checkpoint *lender = cs_plan_lender(plan);
    const char *flag = CS_NAME_OPTIONS("{keep_dtype}");
    for (size_t i = 0; i < plan->options.keep_dtype.count; i++) {
        cs_strings glob = {&plan->options.keep_dtype.items[i], 1};
        if (!lender || cs_globs_check(glob, &lender->contents.catalog, flag) != CS_OK)
            CS_TRY(cs_globs_check(glob, &plan->source->contents.catalog, flag));
    }
    return CS_OK;
}

cs_status cs_plan_roles(cs_plan *plan) {
    CS_TRY(CS_NEW(plan->flows, 0)); /* loops over it need an address, even without tensors */
    if (plan->options.dtype != CS_NO_DTYPE && !cs_dtype_is_castable(plan->options.dtype))
        return cs_fail(CS_INVALID, "there is no cast to %s", cs_dtype_name(plan->options.dtype));
    CS_TRY(check_kept(plan));
    for (size_t i = 0; i < plan->target.count; i++)
        choose_dtypes(&plan->target.tensors[i], plan);
    drop_needless_masters(plan);
    if (plan->options.dtype != CS_NO_DTYPE && plan->training == CS_NO_TRAINING)
        explain_cast(plan);
    else if (plan->adapter && cs_catalog_has_role(&plan->source->contents.catalog, CS_MASTER))
        cs_note(&plan->source->context, "the adapter is added to the fp32 masters");
    /* The flows go role by role, as the source's files do. But a compressed file is written from
     * start to end, whichever roles its tensors come from, so there they go tensor by tensor. */
    for (size_t i = 0, count = plan->target.count; i < count * CS_ROLE_COUNT; i++)
        CS_TRY(plan->target.is_compressed ? add_flow(plan, cs_item_index(i), cs_item_role(i))
                                          : add_flow(plan, i % count, (cs_role)(i / count)));
    return CS_OK;
}

cs_status cs_plan_account(cs_report *report, const cs_plan *plan, size_t index, cs_role role,
                          cs_cast_counts counts) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    const cs_tensor *tensor = &plan->target.tensors[index];
    if (counts.overflowed > 0 && plan->training != CS_NO_TRAINING)
        return cs_fail(CS_REFUSED, "%s has finite values that overflow %s; use a wider {precision}",
                       tensor->name, cs_dtype_torch_name(tensor->dtype[role]));
    if (counts.overflowed > 0 && !plan->options.clamp)
        return cs_fail(CS_REFUSED,
                       "%s has finite values that overflow %s and would become infinite; use a "
                       "wider {dtype}, spare it with {keep_dtype}, or saturate them with {clamp}",
                       tensor->name, cs_dtype_torch_name(tensor->dtype[role]));
    pthread_mutex_lock(&lock);
    report->clamped += counts.overflowed;
    report->flushed_to_zero += counts.flushed;
    pthread_mutex_unlock(&lock);
    return CS_OK;
}

cs_status cs_plan_cast(cs_slab *slab, cs_report *report, const cs_plan *plan, const cs_flow *flow,
                       cs_role role, void *buffer) {
    cs_dtype dtype = plan->target.tensors[flow->tensor].dtype[role];
    if (dtype == slab->dtype)
        return CS_OK;
    cs_cast_counts counts = {0};
    cs_cast(buffer, dtype, slab->data, slab->dtype, cs_range_length(slab->range),
            plan->options.clamp, &counts);
    slab->dtype = dtype;
    slab->data = buffer;
    return cs_plan_account(report, plan, flow->tensor, role, counts);
}
