/* A strategy's defaults and limits, and what follows from it: which parts of the model's state a
 * rank holds whole and which in shards. The trainer allocates by these figures, and the planner
 * adds them up. */
#ifndef CS_TRAIN_ZERO_STRATEGY_H
#define CS_TRAIN_ZERO_STRATEGY_H

#include "base/memory.h"
#include "colotrain.h"
#include "train/model/network.h"

/* The key in a run's record that says that it was never given a --global-batch. */
#define CS_DEFAULT_BATCH "default_batch"

/* Checks what can be told without the model. */
cs_status cs_strategy_check(const cs_strategy *strategy);
/* Returns whether the global batch is a default: it was not given, or `saved`, which may be NULL,
 * had it by default. A resume keeps such a batch if the mesh and the micro-batch divide it, and
 * otherwise this unsets it. */
bool cs_strategy_yield_batch(cs_strategy *strategy, const cs_train_state *saved);
/* For a strategy that has its mesh and precision: fills in the rest, and checks it. */
cs_status cs_strategy_settle(cs_strategy *strategy, const cs_network *network);

/* A part of the model's state: a cs_role (weights, masters or moments), or the gradient. */
typedef unsigned cs_part;
#define CS_GRADIENT ((cs_part)CS_ROLE_COUNT)
#define CS_PART_COUNT (CS_ROLE_COUNT + 1)

typedef struct {
    cs_dtype dtype[CS_PART_COUNT];
    /* The part whose storage each uses: fp32 weights are their own masters, and a gradient may take
     * the place of its weight. */
    cs_part storage[CS_PART_COUNT];
    /* Bytes, by storage. A part without shards has this rank's within its whole. With offload
     * every part has shards, and a whole is a copy on the device. */
    size_t whole[CS_PART_COUNT], shards[CS_PART_COUNT];
    /* For units of weights and of gradients that are not held whole. */
    size_t weight_buffer, gradient_buffer;
    bool is_whole[CS_PART_COUNT];
} cs_policy;

/* How many parameters a rank has. */
typedef struct {
    int64_t shard, whole; /* its own shards, and all that it computes with */
    int64_t layer;        /* its shards of one layer */
    int64_t pair;         /* the most that two neighbouring units have when they are gathered */
    int sharers;          /* the ranks that divide a parameter */
    bool is_frozen;       /* in an estimate: it has no state but its working weights */
    struct {
        int64_t shard, whole, pair;
    } factors; /* LoRA's, among those above. If there are any, the rest have only working weights.
                */
} cs_state_size;

cs_state_size cs_state_size_of(const cs_network *network);
/* `strategy` has its defaults filled in. */
cs_policy cs_policy_choose(cs_state_size size, const cs_strategy *strategy, bool offloads);

/* The ranks that divide a batch. Each index of ep has samples of its own, as those of dp have. */
static inline int cs_batch_ranks(cs_mesh mesh) {
    return mesh.dp * cs_axis_size(mesh, CS_EP);
}

static inline int64_t cs_passes_per_step(const cs_strategy *strategy) {
    return strategy->global_batch / strategy->micro_batch / cs_batch_ranks(strategy->mesh);
}

/* The shards of each part, cut into chunks. The first `pinned` of them live on the device. */
typedef struct {
    size_t chunk_size; /* 0 without offload */
    int chunks[CS_PART_COUNT], pinned[CS_PART_COUNT];
    cs_tier home;               /* of the others */
    int cache[CS_DISK_TIER];    /* slots on the device and on the host */
    int prefetch[CS_DISK_TIER]; /* how many chunks each fetches ahead */
} cs_paging;

/* The slots of the device's cache that it has before a step is measured. */
static inline int cs_warm_up_cache(const cs_paging *paging) {
    return CS_MIN(paging->cache[CS_DEVICE_TIER], paging->prefetch[CS_DEVICE_TIER] + 1);
}

#endif
