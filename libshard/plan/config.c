/* What a plan's output claims to be, by the config that goes with it, and whether that is true. */
#include "plan/plan.h"

#include "models/check.h"

#include <string.h>

static cs_status check_target(const cs_plan *plan) {
    const char *path = plan->source->contents.path;
    cs_model model = plan->source->model;
    model.quantized &= !plan->config_edits.drops_quantization;
    CS_TRY(cs_plan_check_one_model(plan));
    CS_TRY(cs_model_check_prefix(&plan->target, &model, path));
    return cs_model_check(&plan->target, &model, path, NULL);
}

/* Whether the target is all that the source has under one prefix, less that prefix. Without rules,
 * that is the only change of names that is known to leave a model whole. */
static bool only_drops_prefix(const cs_plan *plan) {
    const cs_catalog *source = &plan->source->contents.catalog, *target = &plan->target;
    if (source->is_excerpt || target->count == 0)
        return false;
    const char *first = cs_plan_origin(plan, &target->tensors[0])->name;
    if (!cs_ends_with(first, target->tensors[0].name))
        return false;
    size_t length = strlen(first) - strlen(target->tensors[0].name), under_prefix = 0;
    for (size_t i = 0; i < target->count; i++) {
        const char *old = cs_plan_origin(plan, &target->tensors[i])->name;
        if (strncmp(old, first, length) != 0 || strcmp(old + length, target->tensors[i].name) != 0)
            return false;
    }
    for (size_t i = 0; i < source->count; i++)
        under_prefix += strncmp(source->tensors[i].name, first, length) == 0;
    return under_prefix == target->count;
}

void cs_plan_settle_config(cs_plan *plan) {
    const cs_checkpoint *source = plan->source;
    cs_catalog *target = &plan->target;
    plan->config_edits.unties |= source->has_broken_tie;
    /* A selection may drop only what the model does not need, and a renaming may mend its names. */
    if (target->is_excerpt && (source->model.family || only_drops_prefix(plan)))
        target->is_excerpt = check_target(plan) != CS_OK;
}

static cs_status check_rank_count(const cs_plan *plan) {
    const cs_contents *contents = &plan->source->contents;
    if (plan->saved_ranks > 0 && !contents->has_inferred_shapes)
        return cs_fail(CS_INVALID, "%s records its tensors' shapes; leave out {saved_ranks}",
                       contents->path);
    if (plan->saved_ranks > 0 && plan->saved_ranks != contents->ranks_found)
        return cs_fail(CS_DAMAGED, "%s has the files of %d ranks, not of %d; %s", contents->path,
                       contents->ranks_found, plan->saved_ranks,
                       contents->ranks_found < plan->saved_ranks
                           ? "copy the last ranks' files here"
                           : "check the count, and whether two saves went to this folder");
    if (plan->saved_ranks == 0 && !cs_shapes_are_confirmed(plan->source))
        return cs_fail(CS_REFUSED,
                       "%s does not record how many ranks saved it, and no config confirms its "
                       "shapes, which are cut short if the last rank's files are lost; name the "
                       "model with {base}, or give the job's number of ranks with {saved_ranks}",
                       contents->path);
    return CS_OK;
}

cs_status cs_plan_check_whole_source(const cs_plan *plan) {
    const char *path = plan->source->contents.path;
    if (plan->is_selected || !cs_is_model_part(path))
        return CS_OK;
    return cs_fail(
        CS_DAMAGED,
        "%s is only one of the files that make up a model; give the folder that has them "
        "all",
        path);
}

static const char *remedy(const cs_plan *plan) {
    if (plan->target.is_excerpt)
        return ". {select} or {rename} has made an excerpt; to write it as one, without a config, "
               "leave out {base}";
    if (!cs_side_files_config(&plan->source->side_files))
        return "";
    return ". Check that the config is this model's ({base} names another), and that the trainer "
           "saved every weight, frozen ones too";
}

cs_status cs_plan_check_model(const cs_plan *plan) {
    const cs_checkpoint *source = plan->source;
    const cs_catalog *target = &plan->target;
    CS_TRY(check_rank_count(plan));
    if (source->base && cs_catalog_is_adapter(target))
        return cs_fail(CS_INVALID,
                       "%s is an adapter, and {base} would only put a model's config beside it; to "
                       "merge it, run `coloshard merge BASE --lora ADAPTER`",
                       source->contents.path);
    /* --base asks for a folder that is that model, so there an excerpt is a mistake. */
    if (target->is_excerpt && !(source->base && target->layout == CS_UNSHARDED))
        return CS_OK;
    cs_status status = check_target(plan);
    if (status == CS_OK && target->is_excerpt)
        status = cs_fail(CS_DAMAGED, "%s: nothing confirms that the tensors make up the model",
                         source->contents.path);
    return status == CS_OK
               ? CS_OK
               : cs_fail(status, "%s%s", cs_last_error(), CS_NAME_OPTIONS(remedy(plan)));
}
