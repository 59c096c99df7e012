#include "train/planner/workload.h"

#include "base/context.h"
#include "base/machine.h"
#include "base/memory.h"
#include "models/inventory.h"
#include "plan/plan.h"

#include <string.h>

#define USUAL_GPUS_A_NODE 8

static bool has_sizes(const cs_model *model) {
    return model->family && !*model->problem.text && model->layers > 0 &&
           model->layers <= CS_MAX_TRAINED_LAYERS && model->hidden > 0 && model->vocab > 0 &&
           model->heads > 0 && model->head_size > 0;
}

/* Whether it has modules that its family's rules do not size, such as cross-attention. Outside the
 * layers, a classifier's head adds next to no activations. */
static bool has_other_modules(const cs_checkpoint *source) {
    const cs_catalog *catalog = &source->contents.catalog;
    for (size_t i = 0; i < catalog->count; i++) {
        const cs_tensor *tensor = &catalog->tensors[i];
        if (!tensor->is_buffer && strpbrk(tensor->name, "0123456789") &&
            !cs_inventory_match(&source->model, tensor->name).rule)
            return true;
    }
    return false;
}

/* A model that the trainer refuses still has its state, so it is estimated from its sizes. */
static void describe_roughly(cs_workload_model *self) {
    const cs_checkpoint *source = self->tenant.source;
    const cs_model least = {.vocab = 1, .heads = 1, .kv_heads = 1};
    self->certainty =
        has_sizes(&source->model) && !has_other_modules(source) ? CS_ESTIMATED : CS_UNKNOWN;
    self->described = (cs_network){
        .model = self->certainty == CS_ESTIMATED ? source->model : least,
        .architecture = {.rope.kind = CS_ROPE_PLAIN, .length = INT64_MAX},
    };
    cs_note(&source->context, "%s. Its state is counted, and its activations are %s",
            cs_last_error(), self->certainty == CS_ESTIMATED ? "estimated" : "not");
}

cs_status cs_workload_add(cs_workload *workload, cs_tenant tenant) {
    cs_workload_model *self = &workload->models[workload->count++];
    self->tenant = tenant;
    const cs_contents *contents = &tenant.source->contents;
    if (contents->store && cs_is_quantized(&tenant.source->model.quantization))
        return cs_fail(CS_UNSUPPORTED,
                       "%s: its weights are quantized, so their sizes do not tell what a run "
                       "takes; plan with the unquantized model",
                       contents->path);
    cs_status status = cs_network_read_model(&self->described, tenant.source);
    bool is_foreign = status == CS_UNSUPPORTED || !tenant.source->model.family;
    if (is_foreign)
        describe_roughly(self);
    self->described.is_frozen = tenant.is_frozen;
    return is_foreign ? CS_OK : status;
}

static void forget(cs_workload_model *self) {
    cs_network_free(&self->network);
    cs_plan_free(self->plan);
    self->network = self->described;
    self->plan = NULL;
}

void cs_workload_free(cs_workload *workload) {
    for (int i = 0; i < workload->count; i++)
        forget(&workload->models[i]);
}

void cs_workload_size_cluster(const cs_workload *workload, cs_cluster *cluster, int ranks) {
    int usual = cluster->kind == CS_CUDA ? USUAL_GPUS_A_NODE : ranks;
    cluster->local_ranks =
        CS_MIN(ranks, workload->ranks_per_node > 0 ? workload->ranks_per_node : usual);
    cluster->threads =
        workload->threads > 0 ? workload->threads : cs_machine_cores(cluster->local_ranks);
}

static cs_status build(cs_workload_model *self, const cs_strategy *strategy) {
    cs_checkpoint *source = self->tenant.source;
    const char *path = source->contents.path;
    if (self->certainty == CS_UNKNOWN && strategy->mesh.tp > 1)
        return cs_fail(CS_INVALID,
                       "%s: no tensor-parallel rules are known for this model; use {mesh} %d", path,
                       strategy->mesh.dp * strategy->mesh.tp);
    cs_plan_options options = {CS_DISTRIBUTE, strategy->mesh, .dtype = strategy->precision};
    cs_context context = source->context;
    source->context.note = NULL; /* most meshes are only tried */
    cs_status status = cs_plan_create_for(&self->plan, source, &options, CS_TRAIN_AFRESH);
    source->context = context;
    if (status == CS_OK)
        status = self->certainty == CS_EXACT
                     ? cs_network_build(&self->network, &self->plan->target, 0)
                     : cs_network_approximate(&self->network, &self->plan->target);
    return cs_blame(status, "%s", path);
}

static cs_status prepare(cs_workload_model *self, cs_strategy *strategy) {
    CS_TRY(cs_strategy_settle(strategy, &self->described));
    cs_mesh mesh = self->network.mesh;
    if (self->plan && self->plan->options.dtype == strategy->precision &&
        mesh.dp == strategy->mesh.dp && mesh.tp == strategy->mesh.tp)
        return CS_OK;
    forget(self);
    cs_status status = build(self, strategy);
    if (status != CS_OK)
        forget(self);
    return status;
}

static cs_footprint place(const cs_workload_model *self, cs_strategy strategy, cs_cluster cluster) {
    cs_network network = self->network;
    if (network.is_frozen) { /* a forward pass keeps one layer's activations at a time */
        network.model.layers = CS_MIN(network.model.layers, 1);
        strategy.offload = CS_OFFLOAD_NONE;
        cluster.checkpoints = cluster.saves_in_background = false;
    }
    return cs_place(&network, &self->plan->target, &strategy, &cluster).footprint;
}

/* Each model gets the least that it needs, and the trained ones divide the rest by their size. */
static uint64_t share_of(const cs_workload *self, const cs_footprint *least, int index,
                         cs_tier tier, uint64_t budget) {
    double needed = 0, sizes = 0, need = (double)least[index].peak[tier];
    for (int i = 0; i < self->count; i++) {
        const cs_network *network = &self->models[i].network;
        if (network->is_frozen) {
            budget -= budget == CS_UNLIMITED ? 0 : CS_MIN(budget, least[i].peak[tier]);
        } else {
            needed += (double)least[i].peak[tier];
            sizes += (double)network->shard_size;
        }
    }
    if (budget == CS_UNLIMITED || self->models[index].network.is_frozen)
        return budget == CS_UNLIMITED ? budget : least[index].peak[tier];
    double spare = (double)budget - needed, size = (double)self->models[index].network.shard_size;
    return (uint64_t)CS_MAX(need + spare * (spare > 0 ? size / sizes : need / needed), 1);
}

static void add_model(cs_candidate *candidate, int index, const cs_footprint *own) {
    cs_footprint *sum = &candidate->footprint;
    if (index == 0)
        *sum = (cs_footprint){0};
    sum->offload = CS_MAX(sum->offload, own->offload);
    sum->chunk_size = CS_MAX(sum->chunk_size, own->chunk_size);
    for (cs_tier tier = 0; tier < CS_TIER_COUNT; tier++) {
        for (cs_phase phase = 0; phase < CS_PHASE_COUNT; phase++)
            cs_memory_add(&sum->items[phase][tier], own->items[phase][tier], 1);
        sum->peak[tier] += candidate->tenant_peaks[index][tier] = own->peak[tier];
    }
    cs_footprint_check_fit(sum, &candidate->strategy, &candidate->cluster);
}

static void estimate_together(const cs_workload *self, cs_candidate *candidate,
                              cs_offload offload) {
    cs_strategy strategy = candidate->strategy;
    strategy.offload = offload;
    cs_cluster cluster = candidate->cluster;
    cluster.device_budget = cluster.host_budget = 1;
    cs_footprint least[CS_MAX_TENANTS];
    for (int i = 0; i < self->count; i++)
        least[i] = place(&self->models[i], strategy, cluster);
    for (int i = 0; i < self->count; i++) {
        cluster.device_budget =
            share_of(self, least, i, CS_DEVICE_TIER, candidate->cluster.device_budget);
        cluster.host_budget =
            share_of(self, least, i, CS_HOST_TIER, candidate->cluster.host_budget);
        cs_footprint own = place(&self->models[i], strategy, cluster);
        add_model(candidate, i, &own);
    }
}

cs_status cs_workload_estimate(cs_workload *workload, cs_candidate *candidate) {
    for (int i = 0; i < workload->count; i++)
        CS_TRY(prepare(&workload->models[i], &candidate->strategy));
    if (workload->count == 1) {
        cs_footprint own = place(&workload->models[0], candidate->strategy, candidate->cluster);
        add_model(candidate, 0, &own);
        return CS_OK;
    }
    bool is_auto = candidate->strategy.offload == CS_OFFLOAD_AUTO;
    estimate_together(workload, candidate, is_auto ? CS_OFFLOAD_NONE : candidate->strategy.offload);
    if (is_auto && !candidate->footprint.fits)
        estimate_together(workload, candidate, CS_OFFLOAD_AUTO);
    return CS_OK;
}
