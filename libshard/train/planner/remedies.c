/* Searching for a set-up that fits. The changes, from the least costly to the most, are: a higher
 * ZeRO stage, another micro-batch, recomputation, another mesh, 16 bits, host offload, disk
 * offload. Each try_ function varies one of them, and for each value calls the function for the
 * next cheaper change. The first candidate that fits with headroom ends the search, so a costlier
 * change is made only if no combination of the cheaper ones fits. The search runs up to three
 * times: on the same machines, on more ranks, and with larger budgets. */
#include "train/planner/advice.h"

#include "base/memory.h"

#define MOST_RANKS 1024
#define MOST_RAISES 8

typedef struct {
    cs_workload *workload;
    bool may_use_disk;
    bool is_found;
    cs_candidate found;
} search;

static cs_status try_one(search *self, cs_candidate candidate) {
    if (self->is_found)
        return CS_OK;
    cs_status status = cs_workload_estimate(self->workload, &candidate);
    self->is_found = status == CS_OK && cs_has_headroom(&candidate.footprint);
    self->found = candidate;
    return cs_is_ruled_out(status) ? CS_OK : status;
}

static cs_status try_stages(search *self, cs_candidate candidate) {
    for (; candidate.strategy.zero_stage <= 3; candidate.strategy.zero_stage++)
        CS_TRY(try_one(self, candidate));
    return CS_OK;
}

static int64_t least_factor(int64_t number) {
    for (int64_t factor = 2; factor * factor <= number; factor++)
        if (number % factor == 0)
            return factor;
    return number;
}

/* Tries smaller micro-batches, and last the largest: in a step of one pass, the gradients can
 * reuse the weights' memory. */
static cs_status try_micro_batches(search *self, cs_candidate candidate) {
    int64_t *micro = &candidate.strategy.micro_batch, first = *micro;
    CS_TRY(try_stages(self, candidate));
    while (*micro > 1) {
        *micro /= least_factor(*micro);
        CS_TRY(try_stages(self, candidate));
    }
    *micro = candidate.strategy.global_batch / cs_batch_ranks(candidate.strategy.mesh);
    return *micro > first ? try_stages(self, candidate) : CS_OK;
}

/* If these options do not fit, no others do with this mesh, precision and offload. */
static cs_status try_leanest(search *self, cs_candidate candidate) {
    candidate.strategy.zero_stage = 3;
    candidate.strategy.recompute = true;
    candidate.strategy.micro_batch = 1;
    return try_micro_batches(self, candidate);
}

static cs_status try_recomputing(search *self, cs_candidate candidate) {
    search probe = *self;
    CS_TRY(try_leanest(&probe, candidate));
    if (!probe.is_found)
        return CS_OK;
    if (!candidate.strategy.recompute)
        CS_TRY(try_micro_batches(self, candidate));
    candidate.strategy.recompute = true;
    return try_micro_batches(self, candidate);
}

/* Tensor parallelism stays within a machine. */
static cs_mesh_walk meshes_like(const search *self, const cs_candidate *candidate) {
    return (cs_mesh_walk){self->workload, candidate->strategy.mesh,
                          .most_tp = candidate->cluster.local_ranks};
}

static cs_status try_meshes(search *self, cs_candidate candidate) {
    CS_TRY(try_recomputing(self, candidate));
    for (cs_mesh_walk walk = meshes_like(self, &candidate);
         !self->is_found && cs_mesh_walk_next(&walk);) {
        candidate.strategy.mesh = walk.mesh;
        if (!cs_mesh_equal(walk.mesh, walk.given))
            CS_TRY(try_recomputing(self, candidate));
    }
    return CS_OK;
}

static cs_status try_precisions(search *self, cs_candidate candidate) {
    CS_TRY(try_meshes(self, candidate));
    if (candidate.strategy.precision != CS_F32)
        return CS_OK;
    candidate.strategy.precision = CS_BF16;
    return try_meshes(self, candidate);
}

/* Offload is tried at stage 3, which leaves the least on the device. */
static cs_status try_offloads(search *self, cs_candidate candidate) {
    cs_offload first = candidate.strategy.offload;
    CS_TRY(try_precisions(self, candidate));
    candidate.strategy.zero_stage = 3;
    candidate.strategy.offload = CS_OFFLOAD_AUTO;
    if (first != CS_OFFLOAD_AUTO)
        CS_TRY(try_precisions(self, candidate));
    /* Automatic offload moves nothing if the state only just fits the device. */
    candidate.strategy.offload = CS_OFFLOAD_CPU;
    if (first != CS_OFFLOAD_CPU && !cs_device_is_host(&candidate.strategy, &candidate.cluster))
        CS_TRY(try_precisions(self, candidate));
    candidate.strategy.offload = CS_OFFLOAD_DISK;
    if (first != CS_OFFLOAD_DISK && self->may_use_disk)
        CS_TRY(try_precisions(self, candidate));
    return CS_OK;
}

/* Doubles the ranks, without offload. The global batch grows only as far as dp must divide it. */
static cs_status try_more_ranks(search *self, cs_candidate candidate) {
    cs_strategy *strategy = &candidate.strategy;
    if (cs_device_is_host(strategy, &candidate.cluster) && self->workload->ranks_per_node == 0)
        return CS_OK; /* they would all share one machine's memory */
    strategy->offload = CS_OFFLOAD_NONE;
    while (!self->is_found && 2 * cs_mesh_size(strategy->mesh) <= MOST_RANKS) {
        strategy->mesh.dp *= 2;
        int dp = cs_batch_ranks(strategy->mesh);
        strategy->global_batch = CS_CEIL_DIV(strategy->global_batch, dp) * dp;
        cs_workload_size_cluster(self->workload, &candidate.cluster, cs_mesh_size(strategy->mesh));
        CS_TRY(try_precisions(self, candidate));
    }
    return CS_OK;
}

/* The next size of three significant digits that holds `peak` with headroom. */
static uint64_t budget_for(uint64_t peak) {
    uint64_t bytes = peak + peak / (CS_HEADROOM_SHARE - 1), unit = 1000;
    while (bytes / unit >= 1000)
        unit *= 10;
    return (bytes / unit + 1) * unit;
}

/* Lowers the lifted budgets to what the set-up that was found needs. The budgets shape the
 * placement, so it is estimated again under them. */
static cs_status name_budgets(search *self, const cs_candidate *asked) {
    cs_candidate candidate = self->found;
    candidate.cluster = asked->cluster;
    candidate.strategy.host_memory = asked->strategy.host_memory;
    self->is_found = false;
    for (int raises = 0; raises < MOST_RAISES && !self->is_found; raises++) {
        const uint64_t *peak = self->found.footprint.peak;
        if (!cs_device_is_host(&candidate.strategy, &candidate.cluster) &&
            peak[CS_DEVICE_TIER] > cs_usable(candidate.cluster.device_budget))
            candidate.cluster.device_budget = candidate.strategy.device_memory =
                budget_for(peak[CS_DEVICE_TIER]);
        if (peak[CS_HOST_TIER] > cs_usable(candidate.cluster.host_budget))
            candidate.cluster.host_budget = candidate.strategy.host_memory =
                budget_for(peak[CS_HOST_TIER]);
        CS_TRY(try_one(self, candidate));
    }
    return CS_OK;
}

/* Without a limit every set-up fits, so this takes the one that asks least of the device. */
static cs_status find_leanest_mesh(search *self, cs_candidate candidate) {
    CS_TRY(try_one(self, candidate));
    for (cs_mesh_walk walk = meshes_like(self, &candidate); cs_mesh_walk_next(&walk);) {
        search probe = {.workload = self->workload};
        candidate.strategy.mesh = walk.mesh;
        CS_TRY(try_leanest(&probe, candidate));
        if (probe.is_found &&
            probe.found.footprint.peak[CS_DEVICE_TIER] < self->found.footprint.peak[CS_DEVICE_TIER])
            *self = probe;
    }
    return CS_OK;
}

/* Host memory is the cheaper, so the device's grows only if that is not enough. */
static cs_status try_more_memory(search *self, const cs_candidate *asked) {
    cs_candidate candidate = *asked;
    candidate.cluster.host_budget = CS_UNLIMITED;
    candidate.cluster.saves_in_background = false;
    candidate.strategy.host_memory = 0;
    CS_TRY(try_offloads(self, candidate));
    candidate.cluster.device_budget = CS_UNLIMITED;
    if (!self->is_found)
        CS_TRY(find_leanest_mesh(self, candidate));
    return self->is_found ? name_budgets(self, asked) : CS_OK;
}

static void record(cs_remedy *remedy, const search *self) {
    *remedy = (cs_remedy){0};
    if (!self->is_found)
        return;
    remedy->strategy = self->found.strategy;
    remedy->job_disk = self->found.job_disk;
    for (cs_tier tier = 0; tier < CS_TIER_COUNT; tier++)
        remedy->peak[tier] = self->found.footprint.peak[tier];
}

cs_status cs_find_remedies(cs_remedy remedies[CS_REMEDY_COUNT], cs_workload *workload,
                           const cs_candidate *asked) {
    search same = {workload, .may_use_disk = true}, ranks = {.workload = workload}, memory = ranks;
    CS_TRY(try_offloads(&same, *asked));
    cs_offload offload = same.found.footprint.offload;
    if (!same.is_found || offload != CS_OFFLOAD_NONE)
        CS_TRY(try_more_ranks(&ranks, *asked));
    if (!same.is_found || offload == CS_OFFLOAD_DISK)
        CS_TRY(try_more_memory(&memory, asked));
    record(&remedies[CS_OTHER_OPTIONS], &same);
    record(&remedies[CS_MORE_RANKS], &ranks);
    record(&remedies[CS_MORE_MEMORY], &memory);
    return CS_OK;
}
