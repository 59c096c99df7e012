/* From the command line to an estimate of the run. */
#include "plan.h"

#include "common/isolate.h"

#include <string.h>

static cs_status check_flags(const arguments *parsed) {
    const cs_plan_options *layout = &parsed->plan;
    const training_arguments *given = &parsed->training;
    if (layout->layout || layout->select.count || layout->rename.count || layout->keep_dtype.count)
        return cs_fail(CS_INVALID, "colotrain takes no --layout, --select, --rename or "
                                   "--keep-dtype, so they do not go with its flags");
    if (given->mesh_is_auto && given->gpus == 0)
        return cs_fail(CS_INVALID, "--mesh auto needs --gpus N");
    if (given->gpus > 0 && layout->mesh.dp > 0 && cs_mesh_size(layout->mesh) != given->gpus)
        return cs_fail(CS_INVALID, "--gpus is %d, but --mesh %s has %d ranks", given->gpus,
                       cs_mesh_label(layout->mesh).text, cs_mesh_size(layout->mesh));
    if (1 + given->trained.count + given->frozen.count > CS_MAX_TENANTS)
        return cs_fail(CS_INVALID, "--with and --frozen add at most %d models", CS_MAX_TENANTS - 1);
    return CS_OK;
}

static cs_device_kind choose_device(const arguments *parsed) {
    const training_arguments *given = &parsed->training;
    if (given->device.is_named)
        return given->device.kind;
    if (given->gpus > 0 || probe_gpus(1, parsed->common.context.timeout) == CS_OK)
        return CS_CUDA;
    print_note(
        "this machine has no GPU, so this is a plan for CPUs; pass --device cuda to plan for "
        "GPUs");
    return CS_CPU;
}

static cs_status add_tenant(training_plan *plan, const char *path, bool is_frozen, cs_init init,
                            const arguments *parsed) {
    int index = plan->options.tenant_count++;
    plan->paths[index] = path;
    plan->options.tenants[index].is_frozen = is_frozen;
    return open_for_plan(&plan->options.tenants[index].source, path, init, parsed);
}

static cs_status open_tenants(training_plan *plan, const cs_train_options *train,
                              const arguments *parsed) {
    const training_arguments *given = &parsed->training;
    cs_init init;
    CS_TRY(cs_train_source(plan->origin, sizeof plan->origin, &init, train));
    CS_TRY(add_tenant(plan, plan->origin, false, init, parsed));
    for (size_t i = 0; i < given->trained.count; i++)
        CS_TRY(add_tenant(plan, given->trained.items[i], false, (cs_init){0}, parsed));
    for (size_t i = 0; i < given->frozen.count; i++)
        CS_TRY(add_tenant(plan, given->frozen.items[i], true, (cs_init){0}, parsed));
    return CS_OK;
}

cs_status plan_training(training_plan *plan, const arguments *parsed) {
    const training_arguments *given = &parsed->training;
    CS_TRY(check_flags(parsed));
    cs_train_options train = given->train;
    if (train.model && parsed->sources[0])
        return cs_fail(CS_INVALID, "give the model once: as SRC, or with --model");
    train.model = train.model ? train.model : parsed->sources[0];
    train.strategy.mesh = parsed->plan.mesh;
    if (train.strategy.precision == CS_NO_DTYPE)
        train.strategy.precision = parsed->plan.dtype;
    if (train.resume && strcmp(train.resume, CS_RESUME_AUTO) == 0 && !train.out)
        train.resume = NULL;
    if (!train.model && !train.resume)
        return cs_fail(CS_INVALID, "give a checkpoint");
    CS_TRY(open_tenants(plan, &train, parsed));
    plan->options.device = choose_device(parsed);
    plan->options.ranks_per_node = given->ranks_per_node;
    plan->options.search_ranks = parsed->plan.mesh.dp == 0 ? given->gpus : 0;
    return cs_estimate_training(&plan->estimate, &train, &plan->options, &parsed->common.context);
}

void close_training_plan(training_plan *plan) {
    for (int i = 0; i < plan->options.tenant_count; i++)
        cs_close(plan->options.tenants[i].source);
}
