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
                        .saves_in_background = train->save_every > 0};
}

/* Leaves the candidate at the first mesh that fits, or else at the first that can be run at all. */
static cs_status search_meshes(cs_workload *workload, cs_candidate *candidate) {
    const cs_candidate blank = *candidate;
    int ranks = cs_mesh_size(blank.strategy.mesh);
    bool has_result = false;
    for (int tp = 1; tp <= ranks && !(has_result && candidate->footprint.fits); tp++) {
        if (ranks % tp != 0)
            continue;
        cs_candidate next = blank;
        next.strategy.mesh = (cs_mesh){.dp = ranks / tp, .tp = tp};
        cs_status status = cs_workload_estimate(workload, &next);
        if (status != CS_OK && !cs_is_ruled_out(status))
            return status;
        if (status == CS_OK && (!has_result || next.footprint.fits))
            *candidate = next;
        has_result |= status == CS_OK;
    }
    return has_result ? CS_OK : cs_workload_estimate(workload, candidate); /* to say why */
}

cs_status cs_estimate_training(cs_estimate *estimate, const cs_train_options *train,
                               const cs_estimate_options *options, const cs_context *context) {
    *estimate = (cs_estimate){0};
    if (options->tenant_count < 1 || options->tenant_count > CS_MAX_TENANTS)
        return cs_fail(CS_INVALID, "an estimate takes 1 to %d models", CS_MAX_TENANTS);
    CS_SCOPED(cs_workload)
    workload = {.ranks_per_node = options->ranks_per_node,
                .threads = context ? context->threads : 0};
    for (int i = 0; i < options->tenant_count; i++) {
        CS_TRY(cs_workload_add(&workload, options->tenants[i]));
        estimate->certainty = CS_MAX(estimate->certainty, workload.models[i].certainty);
        if (options->tenants[i].is_frozen)
            estimate->certainty = CS_MAX(estimate->certainty, CS_ESTIMATED);
    }
    cs_candidate candidate = {.strategy = train->strategy};
    cs_strategy *strategy = &candidate.strategy;
    CS_TRY(cs_mesh_check_axes(strategy->mesh));
    cs_mesh mesh = options->search_ranks ? (cs_mesh){.dp = options->search_ranks, .tp = 1}
                   : strategy->mesh.dp   ? strategy->mesh
                                         : options->tenants[0].source->contents.catalog.mesh;
    CS_TRY(cs_mesh_make(&strategy->mesh, mesh.dp, mesh.tp));
    if (train->resume)
        cs_strategy_yield_batch(strategy, &options->tenants[0].source->contents.catalog.train);
    if (strategy->precision == CS_NO_DTYPE)
        strategy->precision = options->device == CS_CUDA ? CS_BF16 : CS_F32;
    candidate.cluster = assume_cluster(train, options->device, context);
    cs_workload_size_cluster(&workload, &candidate.cluster, cs_mesh_size(mesh));
    estimate->ranks_per_node = candidate.cluster.local_ranks;
    CS_TRY(options->search_ranks ? search_meshes(&workload, &candidate)
                                 : cs_workload_estimate(&workload, &candidate));

    estimate->strategy = *strategy;
    estimate->footprint = candidate.footprint;
    memcpy(estimate->tenant_peaks, candidate.tenant_peaks, sizeof candidate.tenant_peaks);
    estimate->is_undecided = candidate.footprint.fits && estimate->certainty == CS_UNKNOWN;
    estimate->footprint.fits &= !estimate->is_undecided;
    if (candidate.footprint.fits)
        return CS_OK;
    CS_TRY(cs_find_remedies(estimate->remedies, &workload, &candidate));
    cs_remedies_write_flags(estimate->remedies, strategy, options->search_ranks > 1);
    return CS_OK;
}
