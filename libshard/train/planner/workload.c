#include "train/planner/workload.h"

#include "base/machine.h"
#include "base/memory.h"

#define USUAL_GPUS_A_NODE 8
#define MOST_STAGES 16 /* that a search tries */

cs_status cs_workload_add(cs_workload *workload, cs_tenant tenant, const cs_lora *lora) {
    return cs_tenant_describe(&workload->models[workload->count++], tenant, lora);
}

void cs_workload_free(cs_workload *workload) {
    for (int i = 0; i < workload->count; i++)
        cs_tenant_free(&workload->models[i]);
}

void cs_workload_size_cluster(const cs_workload *workload, cs_cluster *cluster, int ranks) {
    int usual = cluster->kind == CS_CUDA ? USUAL_GPUS_A_NODE : ranks;
    cluster->local_ranks =
        CS_MIN(ranks, workload->ranks_per_node > 0 ? workload->ranks_per_node : usual);
    cluster->threads =
        workload->threads > 0 ? workload->threads : cs_machine_cores(cluster->local_ranks);
}

/* ---- The meshes to try ---- */

bool cs_workload_is_trainable(const cs_workload *workload, cs_mesh mesh) {
    for (int i = 0; i < workload->count; i++)
        if (!workload->models[i].is_trainable && !workload->models[i].tenant.is_frozen)
            return false;
    return !cs_mesh_has_pp_or_ep(mesh);
}

/* Every stage must get a layer, and every index of ep as many experts as the others. */
static bool is_worth_trying(const cs_workload *workload, cs_mesh mesh) {
    bool has_experts = false;
    for (int i = 0; i < workload->count; i++) {
        const cs_workload_model *self = &workload->models[i];
        const cs_model *model = &self->tenant.source->model;
        has_experts |= model->experts > 0;
        if (self->certainty == CS_UNKNOWN && mesh.dp != cs_mesh_size(mesh))
            return false;
        if ((mesh.pp > 1 && mesh.pp > model->layers) || model->experts % mesh.ep != 0)
            return false;
        if (self->sizing.model && !cs_sizing_takes_tp(&self->sizing, mesh.tp))
            return false;
    }
    return has_experts || mesh.ep == 1;
}

/* Moves to the next divisor of `whole`, or back to 1 if that would be above `most`. */
static bool advance(int *size, int whole, int most) {
    while (++*size <= CS_MIN(whole, most))
        if (whole % *size == 0)
            return true;
    *size = 1;
    return false;
}

bool cs_mesh_walk_next(cs_mesh_walk *walk) {
    cs_mesh *mesh = &walk->mesh;
    int ranks = cs_mesh_size(walk->given);
    if (mesh->dp == 0) {
        *mesh = (cs_mesh){.pp = 1, .dp = ranks, .ep = 1, .tp = 1};
        return true;
    }
    bool is_plain = cs_workload_is_trainable(walk->workload, walk->given);
    while (advance(&mesh->ep, ranks / mesh->pp / mesh->tp, is_plain ? 1 : ranks) ||
           advance(&mesh->tp, ranks / mesh->pp, walk->most_tp) ||
           advance(&mesh->pp, ranks, is_plain ? 1 : MOST_STAGES)) {
        mesh->dp = ranks / mesh->pp / mesh->ep / mesh->tp;
        if (is_worth_trying(walk->workload, *mesh))
            return true;
    }
    return false;
}

/* ---- One model, on all its stages ---- */

typedef struct {
    cs_footprint footprint;
    uint64_t job_disk;
    int stage;
    int64_t shard; /* the largest stage's, in elements */
} usage;

/* Keeps, for one tier, the figures of whichever has the higher peak. */
static bool keep_worse(cs_footprint *worst, const cs_footprint *other, cs_tier tier) {
    if (other->peak[tier] <= worst->peak[tier])
        return false;
    worst->peak[tier] = other->peak[tier];
    for (cs_phase phase = 0; phase < CS_PHASE_COUNT; phase++)
        worst->items[phase][tier] = other->items[phase][tier];
    return true;
}

/* Adds to a machine `count` ranks of a stage, whose footprint is for a machine full of them. */
static void add_ranks(cs_footprint *machine, const cs_footprint *stage, int count, int full) {
    for (cs_tier tier = CS_HOST_TIER; tier < CS_TIER_COUNT; tier++) {
        for (cs_phase phase = 0; phase < CS_PHASE_COUNT; phase++) {
            cs_train_memory *items = &machine->items[phase][tier];
            cs_memory_add(items, cs_memory_share(stage->items[phase][tier], full), (uint64_t)count);
            machine->peak[tier] = CS_MAX(machine->peak[tier], cs_memory_total(items));
        }
    }
}

/* The stages fill the machines in order, so a machine may have several, or part of one. */
static usage place(const cs_workload_model *self, cs_strategy strategy, cs_cluster cluster) {
    if (self->tenant.is_frozen) {
        strategy.offload = CS_OFFLOAD_NONE;
        cluster.checkpoints = cluster.saves_in_background = false;
    }
    usage worst = {.job_disk = (uint64_t)cluster.checkpoints * self->checkpoint};
    int stages = cs_axis_size(strategy.mesh, CS_PP), each = cs_mesh_size(strategy.mesh) / stages;
    int full = cluster.local_ranks, room = full;
    cs_footprint machine = {0};
    for (int stage = 0; stage < stages; stage++) {
        cs_demand demand = cs_tenant_demand(self, stage, &strategy, cluster.kind);
        cs_footprint own = cs_place(&demand, &strategy, &cluster).footprint;
        if (keep_worse(&worst.footprint, &own, CS_DEVICE_TIER))
            worst.stage = stage;
        worst.shard = CS_MAX(worst.shard, demand.state.shard);
        worst.footprint.offload = CS_MAX(worst.footprint.offload, own.offload);
        worst.footprint.chunk_size = CS_MAX(worst.footprint.chunk_size, own.chunk_size);
        uint64_t offloaded = cs_memory_total(&own.items[CS_STEPPING][CS_DISK_TIER]);
        worst.job_disk += offloaded / (uint64_t)full * (uint64_t)each;
        for (int left = each; left > 0;) {
            int count = CS_MIN(left, room);
            add_ranks(&machine, &own, count, full);
            keep_worse(&worst.footprint, &machine, CS_HOST_TIER);
            keep_worse(&worst.footprint, &machine, CS_DISK_TIER);
            left = count == full ? left % full : left - count; /* further full ones are alike */
            room -= count;
            if (room == 0) {
                machine = (cs_footprint){0};
                room = full;
            }
        }
    }
    return worst;
}

/* ---- Several models ---- */

/* Each model gets the least that it needs, and the trained ones divide the rest by their size. */
static uint64_t share_of(const cs_workload *self, const usage *least, int index, cs_tier tier,
                         uint64_t budget) {
    double needed = 0, sizes = 0, need = (double)least[index].footprint.peak[tier];
    for (int i = 0; i < self->count; i++) {
        uint64_t peak = least[i].footprint.peak[tier];
        if (self->models[i].tenant.is_frozen) {
            budget -= budget == CS_UNLIMITED ? 0 : CS_MIN(budget, peak);
        } else {
            needed += (double)peak;
            sizes += (double)least[i].shard;
        }
    }
    if (budget == CS_UNLIMITED || self->models[index].tenant.is_frozen)
        return budget == CS_UNLIMITED ? budget : least[index].footprint.peak[tier];
    double spare = (double)budget - needed, size = (double)least[index].shard;
    return (uint64_t)CS_MAX(need + spare * (spare > 0 ? size / sizes : need / needed), 1);
}

static void add_model(cs_candidate *candidate, int index, const usage *used) {
    const cs_footprint *own = &used->footprint;
    cs_footprint *sum = &candidate->footprint;
    if (index == 0) {
        *sum = (cs_footprint){0};
        candidate->job_disk = 0;
        candidate->stage = used->stage;
    }
    candidate->job_disk += used->job_disk;
    sum->offload = CS_MAX(sum->offload, own->offload);
    sum->chunk_size = CS_MAX(sum->chunk_size, own->chunk_size);
    for (cs_tier tier = 0; tier < CS_TIER_COUNT; tier++) {
        for (cs_phase phase = 0; phase < CS_PHASE_COUNT; phase++)
            cs_memory_add(&sum->items[phase][tier], own->items[phase][tier], 1);
        sum->peak[tier] += candidate->tenant_peaks[index][tier] = own->peak[tier];
    }
    cs_footprint_check_fit(sum, &candidate->strategy, &candidate->cluster);
}

static void estimate_together(const cs_workload *self, cs_candidate *candidate, cs_offload offload,
                              bool spares_headroom) {
    cs_strategy strategy = candidate->strategy;
    strategy.offload = offload;
    cs_cluster cluster = candidate->cluster;
    cs_cluster shared = spares_headroom ? cs_less_headroom(cluster) : cluster;
    cluster.device_budget = cluster.host_budget = 1;
    cluster.spares_nothing = true;
    usage least[CS_MAX_TENANTS];
    for (int i = 0; i < self->count; i++)
        least[i] = place(&self->models[i], strategy, cluster);
    for (int i = 0; i < self->count; i++) {
        cluster.device_budget = share_of(self, least, i, CS_DEVICE_TIER, shared.device_budget);
        cluster.host_budget = share_of(self, least, i, CS_HOST_TIER, shared.host_budget);
        usage own = place(&self->models[i], strategy, cluster);
        add_model(candidate, i, &own);
    }
}

cs_status cs_workload_estimate(cs_workload *workload, cs_candidate *candidate) {
    for (int i = 0; i < workload->count; i++)
        CS_TRY(cs_tenant_prepare(&workload->models[i], &candidate->strategy));
    if (workload->count == 1) {
        usage own = place(&workload->models[0], candidate->strategy, candidate->cluster);
        add_model(candidate, 0, &own);
        return CS_OK;
    }
    cs_offload offload = candidate->strategy.offload;
    estimate_together(workload, candidate, offload == CS_OFFLOAD_AUTO ? CS_OFFLOAD_NONE : offload,
                      true);
    if (offload == CS_OFFLOAD_AUTO && !candidate->footprint.fits)
        estimate_together(workload, candidate, offload, true);
    if (offload != CS_OFFLOAD_NONE && !candidate->footprint.fits)
        estimate_together(workload, candidate, offload, false);
    return CS_OK;
}
