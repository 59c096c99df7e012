/* The adapter of a merge. It is named by {lora}, or is inside the source. Then the plan reads
 * another checkpoint in the source's place: the model under the adapter, or the adapter alone. */
#include "plan/plan.h"

#include "base/context.h"
#include "source/lineage.h"
#include "source/peft.h"

static cs_status take_adapter_alone(cs_plan *plan) {
    const cs_checkpoint *whole = plan->source;
    if (!cs_holds_adapter(whole))
        return cs_fail(CS_INVALID, "%s holds no LoRA adapter; leave out {adapter}",
                       whole->contents.path);
    CS_TRY(cs_open_adapter_in(&plan->substitute, whole));
    size_t left = whole->contents.catalog.count - plan->substitute->contents.catalog.count;
    if (cs_holds_adapted_model(whole))
        cs_note(&whole->context, "leaving out the %zu tensors of the model under the adapter",
                left);
    if (cs_recorded_base(whole) && plan->options.dtype == CS_NO_DTYPE)
        plan->options.dtype = CS_F32; /* as PEFT keeps its factors */
    plan->source = plan->substitute;
    return CS_OK;
}

/* A step of our own trainer says where its base is, and can tell it from any other. */
static cs_status open_recorded_base(cs_checkpoint **base, const cs_checkpoint *step) {
    if (!step->base)
        CS_TRY(cs_check_base_is_there(step, "{base}"));
    CS_TRY(
        cs_open(base, step->base ? step->base_name : cs_recorded_base(step), NULL, &step->context));
    const char *difference;
    CS_TRY(cs_digests_compare(&difference, &step->contents.catalog.train.run, *base));
    return difference ? cs_refuse_base(step, *base, difference, "{base}") : CS_OK;
}

static cs_status open_base(cs_checkpoint **base, const cs_checkpoint *whole) {
    if (cs_recorded_base(whole))
        return open_recorded_base(base, whole);
    if (whole->base)
        CS_TRY(cs_open(base, whole->base_name, &(cs_open_options){.allow_config = true},
                       &whole->context));
    if (whole->base && (*base)->contents.store)
        return CS_OK;
    return cs_fail(CS_INVALID,
                   "%s holds an adapter without its model; give {base} the model that it was "
                   "trained on, with its weights, or write the adapter alone with {adapter}",
                   whole->contents.path);
}

static cs_status merge_inner_adapter(cs_plan *plan) {
    const cs_checkpoint *whole = plan->source;
    if (plan->options.lora)
        return cs_fail(CS_INVALID, "%s holds an adapter of its own; merge it first, without {lora}",
                       whole->contents.path);
    CS_TRY(cs_holds_adapted_model(whole) ? cs_open_model_in(&plan->substitute, whole)
                                         : open_base(&plan->substitute, whole));
    plan->source = plan->substitute;
    return cs_adapter_open_inside(&plan->adapter, whole, plan->source);
}

/* Tensors that are asked for by their stored names, and a PEFT folder without a model to merge it
 * into, are written as they are. */
static bool wants_inner_adapter_merged(const cs_plan *plan) {
    const cs_checkpoint *source = plan->source;
    bool is_stored_form_wanted = cs_catalog_is_adapter(&source->contents.catalog) ||
                                 plan->options.select.count > 0 || plan->options.rename.count > 0;
    return plan->options.goal == CS_MERGE && cs_holds_adapter(source) &&
           (source->base || cs_recorded_base(source) || !is_stored_form_wanted);
}

cs_status cs_plan_adapter(cs_plan *plan) {
    const cs_plan_options *options = &plan->options;
    if ((options->lora || options->adapter) && options->goal != CS_MERGE)
        return cs_fail(CS_INVALID, "only a merge takes an adapter");
    if (options->adapter && (options->lora || options->mean.count > 0))
        return cs_fail(CS_INVALID, "{adapter} takes one source, and no {lora}");
    if (options->adapter)
        return take_adapter_alone(plan);
    if (wants_inner_adapter_merged(plan))
        return merge_inner_adapter(plan);
    return options->lora ? cs_adapter_open(&plan->adapter, options->lora, plan->source) : CS_OK;
}
