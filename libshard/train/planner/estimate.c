/* Estimating a run: the cluster and strategy that a trainer would find, without the machines. */
#include "train/planner/advice.h"

#include "base/context.h"
#include "base/memory.h"
#include "layout/mesh.h"

#include <string.h>

static cs_cluster assume_cluster(const cs_train_options *train, cs_device_kind kind,
                                 const cs_context *context) {
    const cs_strategy *strategy = &train->strategy;
    return (cs_cluster){.kind = kind,
                        .device_budget =
                            strategy->device_memory ? strategy->device_memory : CS_UNLIMITED,
                        .host_budget = strategy->host_memory ? strategy->host_memory : CS_UNLIMITED,
                        .streaming = cs_context_resolve(context),
                        .checkpoints = cs_checkpoints_at_once(train),
                        .saves_in_background = train->save_every > 0 || train->keep_best};
}

/* Leaves the candidate at the first mesh that fits, or else at the first that can be run at all.
 * Where there is no pipeline to try instead, tp may span machines. */
static cs_status search_meshes(cs_workload *workload, cs_candidate *candidate) {
    const cs_candidate blank = *candidate;
    cs_mesh given = blank.strategy.mesh;
    int most_tp = cs_workload_is_trainable(workload, given) ? given.dp : blank.cluster.local_ranks;
    bool has_result = false;
    for (cs_mesh_walk walk = {workload, given, .most_tp = most_tp};
         !(has_result && candidate->footprint.fits) && cs_mesh_walk_next(&walk);) {
        cs_candidate next = blank;
        next.strategy.mesh = walk.mesh;
        cs_status status = cs_workload_estimate(workload, &next);
        if (status != CS_OK && !cs_is_ruled_out(status))
            return status;
        if (status == CS_OK && (!has_result || next.footprint.fits))
            *candidate = next;
        has_result |= status == CS_OK;
    }
    return has_result ? CS_OK : cs_workload_estimate(workload, candidate); /* to say why */
}

/* The checkpoint's. To a trainer, the ranks of the axes that it lacks are more dp. */
static cs_mesh default_mesh(const cs_workload *workload) {
    cs_mesh saved = workload->models[0].tenant.source->contents.catalog.mesh;
    cs_mesh plain = {.dp = cs_mesh_size(saved) / saved.tp, .tp = saved.tp};
    return cs_workload_is_trainable(workload, plain) ? plain : saved;
}

static void describe(cs_estimate *estimate, const cs_workload *workload,
                     const cs_candidate *candidate) {
    cs_mesh mesh = candidate->strategy.mesh;
    estimate->strategy = candidate->strategy;
    estimate->footprint = candidate->footprint;
    memcpy(estimate->tenant_peaks, candidate->tenant_peaks, sizeof candidate->tenant_peaks);
    estimate->job_disk = candidate->job_disk;
    estimate->checkpoints = candidate->cluster.checkpoints;
    estimate->stage = candidate->stage;
    estimate->in_flight = cs_in_flight(&candidate->strategy, candidate->stage);
    estimate->has_other_model = !cs_workload_is_trainable(workload, (cs_mesh){.dp = 1, .tp = 1});
    for (int i = 0; i < workload->count; i++) {
        const cs_workload_model *self = &workload->models[i];
        const cs_model *model = &self->tenant.source->model;
        estimate->certainty = CS_MAX(estimate->certainty, self->certainty);
        if (self->tenant.is_frozen || cs_mesh_has_pp_or_ep(mesh))
            estimate->certainty = CS_MAX(estimate->certainty, CS_ESTIMATED);
        if (estimate->experts == 0 && model->experts > 0) {
            estimate->experts = model->experts;
            estimate->active_experts = model->active_experts;
            estimate->imbalance = cs_routing_imbalance(model, cs_axis_size(mesh, CS_EP));
        }
    }
}

static cs_status add_tenants(cs_workload *workload, const cs_train_options *train,
                             const cs_estimate_options *options) {
    const cs_checkpoint *first = options->tenants[0].source;
    cs_path adapter;
    bool reads_adapter = train->lora && train->lora_rank == 0;
    if (reads_adapter)
        CS_TRY(cs_lora_locate(&adapter, train->lora, &first->context));
    cs_lora lora;
    CS_TRY(cs_lora_describe(&lora, &first->model, train, reads_adapter ? adapter.text : NULL,
                            &first->context));
    for (int i = 0; i < options->tenant_count; i++)
        CS_TRY(cs_workload_add(workload, options->tenants[i], i == 0 ? &lora : &(cs_lora){0}));
    return CS_OK;
}

cs_status cs_estimate_training(cs_estimate *estimate, const cs_train_options *train,
                               const cs_estimate_options *options, const cs_context *context) {
    *estimate = (cs_estimate){0};
    if (options->tenant_count < 1 || options->tenant_count > CS_MAX_TENANTS)
        return cs_fail(CS_INVALID, "an estimate takes 1 to %d models", CS_MAX_TENANTS);
    CS_SCOPED(cs_workload)
    workload = {.ranks_per_node = options->ranks_per_node,
                .threads = context ? context->threads : 0};
    CS_TRY(add_tenants(&workload, train, options));
    cs_candidate candidate = {.strategy = train->strategy};
    cs_strategy *strategy = &candidate.strategy;
    cs_mesh mesh = options->search_ranks ? (cs_mesh){.dp = options->search_ranks, .tp = 1}
                   : strategy->mesh.dp   ? strategy->mesh
                                         : default_mesh(&workload);
    CS_TRY(cs_mesh_check(mesh));
    strategy->mesh = mesh;
    if (train->resume)
        cs_strategy_yield_batch(strategy, &options->tenants[0].source->contents.catalog.train);
    if (strategy->precision == CS_NO_DTYPE)
        strategy->precision = options->device == CS_CUDA ? CS_BF16 : CS_F32;
    candidate.cluster = assume_cluster(train, options->device, context);
    cs_workload_size_cluster(&workload, &candidate.cluster, cs_mesh_size(mesh));
    estimate->ranks_per_node = candidate.cluster.local_ranks;
    CS_TRY(options->search_ranks ? search_meshes(&workload, &candidate)
                                 : cs_workload_estimate(&workload, &candidate));

    describe(estimate, &workload, &candidate);
    estimate->is_undecided = candidate.footprint.fits && estimate->certainty == CS_UNKNOWN;
    estimate->footprint.fits &= !estimate->is_undecided;
    if (candidate.footprint.fits)
        return CS_OK;
    CS_TRY(cs_find_remedies(estimate->remedies, &workload, &candidate));
    cs_remedies_write_flags(estimate->remedies, strategy, options->search_ranks > 1);
    return CS_OK;
}
