/* The bytes of a placement, by phase, tier and item. Every item but `runtime` is what the trainer
 * allocates, from the functions that it allocates by. */
#include "train/planner/placement.h"

#include "base/memory.h"
#include "cpu/footprint.h"
#include "ranks/comm/group.h"
#include "ranks/shard/shard.h"
#include "ranks/shard/upload.h"
#include "train/model/batch.h"
#include "train/offload/trace.h"
#include "workspace.h"

/* Estimates of what is not ours to count, for each rank. */
#define PROCESS_BYTES (3584 * CS_KIB)
#define MPI_BYTES (11 * CS_MIB)
#define CUDA_HOST_BYTES (1536 * CS_MIB)
#define CUDA_CONTEXT_BYTES (768 * CS_MIB) /* with cuBLAS's kernels */
#define NCCL_RING_BYTES (CS_COLLECTIVE_CHANNELS * CS_CHANNEL_BYTES)
#define HOST_BYTES_A_TENSOR (2 * CS_KIB)
#define HOST_BYTES_A_CHUNK 256
#define DEVICE_BYTES_A_TENSOR 96 /* its checksums, counts of casts, and squared gradient */

/* Loading and saving stream through this share of the state, so that small models stay small, and
 * through no more than so many chunks, which are small where memory is short. */
#define STREAMED_SHARE 64
#define STREAMED_CHUNKS 4
#define LEAST_STREAMED CS_MIB

typedef cs_train_memory by_tier[CS_TIER_COUNT];

uint64_t cs_memory_total(const cs_train_memory *memory) {
    return memory->working + memory->master + memory->moments + memory->gradients +
           memory->activations + memory->buffers + memory->runtime;
}

void cs_memory_add(cs_train_memory *sum, cs_train_memory more, uint64_t times) {
    sum->working += times * more.working;
    sum->master += times * more.master;
    sum->moments += times * more.moments;
    sum->gradients += times * more.gradients;
    sum->activations += times * more.activations;
    sum->buffers += times * more.buffers;
    sum->runtime += times * more.runtime;
}

cs_train_memory cs_memory_share(cs_train_memory memory, int sharers) {
    uint64_t count = (uint64_t)sharers;
    return (cs_train_memory){memory.working / count,     memory.master / count,
                             memory.moments / count,     memory.gradients / count,
                             memory.activations / count, memory.buffers / count,
                             memory.runtime / count};
}

static uint64_t *item_of(cs_train_memory *memory, cs_part part) {
    return part == CS_WORKING    ? &memory->working
           : part == CS_MASTER   ? &memory->master
           : part == CS_GRADIENT ? &memory->gradients
                                 : &memory->moments;
}

/* Of rank 0's shard in a checkpoint: its parameters by role, and its other tensors as buffers. */
static cs_train_memory stored_bytes(const cs_catalog *catalog) {
    cs_train_memory stored = {0};
    for (size_t i = 0; i < catalog->count; i++) {
        const cs_tensor *tensor = &catalog->tensors[i];
        cs_holding holding;
        cs_catalog_holding(&holding, catalog, i, 0);
        CS_FOR_EACH_ROLE (role) {
            uint64_t size = cs_dtype_bytes(tensor->dtype[role], cs_shape_count(&holding.local));
            if (tensor->is_buffer)
                stored.buffers += CS_CEIL_DIV(size, CS_SHARD_ALIGNMENT) * CS_SHARD_ALIGNMENT;
            else
                *item_of(&stored, role) += size;
        }
    }
    return stored;
}

cs_demand cs_demand_of(const cs_network *network, const cs_catalog *catalog,
                       const cs_strategy *strategy, cs_device_kind kind) {
    cs_activations unused;
    cs_train_memory stored = stored_bytes(catalog);
    if (network->lora.rank > 0) {
        stored = (cs_train_memory){.buffers = stored.buffers};
        cs_memory_add(&stored, stored_bytes(&network->factors), 1);
    }
    return (cs_demand){.state = cs_state_size_of(network),
                       .stored = stored,
                       .activations =
                           cs_activations_lay_out(&unused, NULL, NULL, network, strategy, kind),
                       .tensors = catalog->count + network->factors.count,
                       .parameters = network->parameter_count,
                       .kv_sharers = network->kv_sharers};
}

static void add_state(by_tier memory, const cs_policy *policy, const cs_paging *paging) {
    uint64_t size = paging->chunk_size;
    for (cs_part part = 0; part < CS_PART_COUNT; part++) {
        uint64_t pinned = size * (uint64_t)paging->pinned[part];
        *item_of(&memory[CS_DEVICE_TIER], part) +=
            policy->whole[part] + (size > 0 ? pinned : policy->shards[part]);
        *item_of(&memory[paging->home], part) += size * (uint64_t)paging->chunks[part] - pinned;
        memory[CS_HOST_TIER].runtime += HOST_BYTES_A_CHUNK * (uint64_t)paging->chunks[part];
    }
    memory[CS_DEVICE_TIER].buffers += size * (uint64_t)cs_warm_up_cache(paging);
    memory[CS_HOST_TIER].buffers += size * (uint64_t)paging->cache[CS_HOST_TIER];
}

/* The job's own ring is connected by the ranks' first agreement, so before memory is measured. */
uint64_t cs_started_gpu_bytes(int ranks) {
    return CUDA_CONTEXT_BYTES + (ranks > 1 ? NCCL_RING_BYTES : 0) + CS_CUDA_MATH_SCRATCH +
           CS_GROUP_SCRATCH_SIZE;
}

/* Each communicator has a ring, and a subgroup of all ranks uses the job's. Those of tp and of the
 * ranks that share a KV head also sum in place, for which NCCL may add a tree of the same size. */
static uint64_t nccl_collective_bytes(cs_mesh mesh, int kv_sharers) {
    int ranks = cs_mesh_size(mesh), kv_groups = kv_sharers > 1 && kv_sharers < mesh.tp;
    int rings = (ranks > 1) + kv_groups;
    CS_FOR_EACH_AXIS (axis)
        rings += cs_axis_size(mesh, axis) > 1 && cs_axis_size(mesh, axis) < ranks;
    rings += mesh.dp > 1 && mesh.ep > 1 && cs_batch_ranks(mesh) < ranks;
    int trees = (mesh.tp > 1) + kv_groups;
    return NCCL_RING_BYTES * (uint64_t)(rings + trees);
}

/* Loading connects a rank to each other on its machine, as sending tokens to their experts does.
 * Those elsewhere share their buffers. */
static uint64_t nccl_exchange_bytes(cs_mesh mesh, const cs_cluster *cluster) {
    int peers = cluster->local_ranks - 1 + (cs_mesh_size(mesh) > cluster->local_ranks);
    return cluster->kind == CS_CUDA ? CS_EXCHANGE_CHANNELS * CS_CHANNEL_BYTES * (uint64_t)peers : 0;
}

static void add_back_ends(by_tier memory, const cs_demand *demand, const cs_strategy *strategy,
                          const cs_cluster *cluster, bool is_paged) {
    cs_mesh mesh = strategy->mesh;
    cs_train_memory *device = &memory[CS_DEVICE_TIER], *host = &memory[CS_HOST_TIER];
    bool has_peers = cs_mesh_size(mesh) > 1;
    device->buffers += CS_GROUP_SCRATCH_SIZE;
    host->runtime += PROCESS_BYTES;
    if (cluster->kind == CS_CPU) {
        host->runtime +=
            cs_cpu_math_bytes(cluster->threads, strategy->micro_batch * strategy->seq_len);
        device->buffers += has_peers ? CS_COMM_SCRATCH_SIZE : 0;
        host->runtime += has_peers ? MPI_BYTES : 0;
        return;
    }
    device->buffers += CS_CUDA_MATH_SCRATCH;
    device->runtime += CUDA_CONTEXT_BYTES + nccl_collective_bytes(mesh, demand->kv_sharers);
    host->runtime += CUDA_HOST_BYTES + (is_paged ? cs_cpu_math_bytes(cluster->threads, 0) : 0);
}

static void add_passes(by_tier memory, const cs_demand *demand, const cs_strategy *strategy,
                       const cs_cluster *cluster, const cs_policy *policy,
                       const cs_paging *paging) {
    cs_train_memory *device = &memory[CS_DEVICE_TIER], *host = &memory[CS_HOST_TIER];
    device->activations += demand->activations;
    device->runtime += strategy->mesh.ep > 1 ? nccl_exchange_bytes(strategy->mesh, cluster) : 0;
    device->buffers +=
        demand->scratch + policy->weight_buffer + policy->gradient_buffer +
        paging->chunk_size * (uint64_t)(paging->cache[CS_DEVICE_TIER] - cs_warm_up_cache(paging));
    host->buffers += cs_batch_bytes(strategy);
    if (paging->chunk_size > 0) { /* the trace: three uses a pass, and five in the update */
        uint64_t spans = demand->parameters + (uint64_t)paging->chunks[CS_EXP_AVG];
        host->runtime += (3 * (uint64_t)cs_passes_per_step(strategy) + 5) * spans * sizeof(cs_use);
    }
}

void cs_footprint_check_fit(cs_footprint *footprint, const cs_strategy *strategy,
                            const cs_cluster *cluster) {
    footprint->budget[CS_DEVICE_TIER] =
        cs_device_is_host(strategy, cluster) ? CS_UNLIMITED : cluster->device_budget;
    footprint->budget[CS_HOST_TIER] = cluster->host_budget;
    footprint->budget[CS_DISK_TIER] = CS_UNLIMITED;
    footprint->fits = true;
    for (cs_tier tier = 0; tier < CS_TIER_COUNT; tier++)
        footprint->fits &= footprint->peak[tier] <= footprint->budget[tier];
}

bool cs_has_headroom(const cs_footprint *footprint) {
    for (cs_tier tier = 0; tier < CS_TIER_COUNT; tier++)
        if (footprint->peak[tier] > cs_usable(footprint->budget[tier]))
            return false;
    return true;
}

static void sum_up(cs_footprint *footprint, by_tier *by_rank, const cs_strategy *strategy,
                   const cs_cluster *cluster) {
    uint64_t ranks = (uint64_t)cluster->local_ranks;
    for (cs_tier tier = 0; tier < CS_TIER_COUNT; tier++) {
        footprint->peak[tier] = 0;
        for (cs_phase phase = 0; phase < CS_PHASE_COUNT; phase++) {
            cs_train_memory *items = &footprint->items[phase][tier];
            *items = (cs_train_memory){0};
            cs_memory_add(items, by_rank[phase][tier], tier == CS_DEVICE_TIER ? 1 : ranks);
            if (tier == CS_HOST_TIER && cs_device_is_host(strategy, cluster))
                cs_memory_add(items, by_rank[phase][CS_DEVICE_TIER], ranks);
            footprint->peak[tier] = CS_MAX(footprint->peak[tier], cs_memory_total(items));
        }
    }
    cs_footprint_check_fit(footprint, strategy, cluster);
}

void cs_placement_estimate(cs_placement *placement, const cs_demand *demand,
                           const cs_strategy *strategy, const cs_cluster *cluster) {
    const cs_paging *paging = &placement->paging;
    bool is_paged = paging->chunk_size > 0;
    cs_policy policy = cs_policy_choose(demand->state, strategy, is_paged);
    cs_train_memory stored = demand->stored;
    uint64_t shard = cs_memory_total(&stored);
    cs_context streaming = cluster->streaming;
    uint64_t loaded = shard;
    if (demand->state.factors.shard > 0) /* the base too, which is not saved */
        loaded += cs_dtype_bytes(strategy->precision, demand->state.shard);
    uint64_t wanted = loaded / STREAMED_SHARE;
    if (is_paged)
        wanted = CS_MIN(wanted, STREAMED_CHUNKS * paging->chunk_size);
    streaming.max_memory = CS_MIN(streaming.max_memory, CS_MAX(wanted, LEAST_STREAMED));
    cs_budget tiles = placement->streaming = cs_budget_make(&streaming, 1);
    uint64_t streamed = (uint64_t)tiles.threads * CS_TILE_BUFFERS * tiles.tile_size;

    by_tier always = {[CS_DEVICE_TIER].buffers = stored.buffers + CS_SHARD_ALIGNMENT +
                                                 DEVICE_BYTES_A_TENSOR * demand->tensors,
                      [CS_HOST_TIER].runtime = HOST_BYTES_A_TENSOR * demand->tensors};
    add_state(always, &policy, paging);
    add_back_ends(always, demand, strategy, cluster, is_paged);
    by_tier by_rank[CS_PHASE_COUNT];
    for (cs_phase phase = 0; phase < CS_PHASE_COUNT; phase++) {
        for (cs_tier tier = 0; tier < CS_TIER_COUNT; tier++)
            by_rank[phase][tier] = always[tier];
        if (phase != CS_LOADING)
            add_passes(by_rank[phase], demand, strategy, cluster, &policy, paging);
    }
    cs_load_buffers load =
        cs_load_buffers_of(tiles, cluster->kind, cs_mesh_size(strategy->mesh), is_paged);
    by_rank[CS_LOADING][CS_DEVICE_TIER].buffers += load.outbox_size + load.inbox_size;
    by_rank[CS_LOADING][CS_DEVICE_TIER].runtime += nccl_exchange_bytes(strategy->mesh, cluster);
    by_rank[CS_LOADING][CS_HOST_TIER].buffers += load.host_size;
    if (cluster->checkpoints > 0) {
        by_rank[CS_SAVING][CS_HOST_TIER].buffers += streamed;
        cs_memory_add(&by_rank[CS_SAVING][CS_DISK_TIER], stored, (uint64_t)cluster->checkpoints);
    }

    cs_footprint *footprint = &placement->footprint;
    footprint->chunk_size = paging->chunk_size;
    footprint->offload = !is_paged                      ? CS_OFFLOAD_NONE
                         : paging->home == CS_HOST_TIER ? CS_OFFLOAD_CPU
                                                        : CS_OFFLOAD_DISK;
    by_rank[CS_SAVING][CS_HOST_TIER].buffers += shard;
    sum_up(footprint, by_rank, strategy, cluster);
    uint64_t room =
        cluster->spares_nothing ? cluster->host_budget : cs_usable(cluster->host_budget);
    placement->has_room_for_copy = footprint->fits && footprint->peak[CS_HOST_TIER] <= room &&
                                   footprint->offload != CS_OFFLOAD_DISK;
    if (cluster->saves_in_background && placement->has_room_for_copy)
        return;
    by_rank[CS_SAVING][CS_HOST_TIER].buffers -= shard;
    sum_up(footprint, by_rank, strategy, cluster);
}
