/* Where a rank's state goes under the memory budgets, and what each tier then holds. `plan` and the
 * trainer both come here, so a run does what its plan said.
 *
 * The state stays on the device unless offload is asked for, or is automatic and needed. Then the
 * search cuts it into chunks, and grows each cache, and the number of chunks that are pinned to the
 * device, by bisection for as long as the tier's budget holds. If even the smallest caches do not
 * fit, it halves the chunk size and tries again. Automatic offload tries the host before the
 * disk. Where the same tier will do with a tenth of each budget left free, that is left free. */
#ifndef CS_TRAIN_PLANNER_PLACEMENT_H
#define CS_TRAIN_PLANNER_PLACEMENT_H

#include "stream/tiling.h"
#include "train/zero/strategy.h"

/* What the ranks run on, and what they do besides steps. */
typedef struct {
    cs_device_kind kind;
    int local_ranks; /* on one machine */
    int threads;     /* that compute, on each rank */
    /* For a rank and for a machine: the strategy's budgets, or else what there is. */
    uint64_t device_budget, host_budget;
    cs_context streaming; /* its threads and memory, resolved */
    int64_t checkpoints;  /* the most that are on disk at once */
    bool saves_in_background;
    bool spares_nothing; /* headroom has already been taken off the budgets */
} cs_cluster;

/* The most steps that the run's folder will hold at once, as far as the options tell. */
int64_t cs_checkpoints_at_once(const cs_train_options *options);

typedef struct {
    cs_paging paging;
    cs_budget streaming;
    bool has_room_for_copy; /* of the state in host memory, to save in the background */
    cs_footprint footprint;
} cs_placement;

/* What a rank has to hold, wherever that goes. */
typedef struct {
    cs_state_size state;
    cs_train_memory stored; /* its part of a checkpoint */
    uint64_t activations;
    uint64_t scratch; /* for backward, if the activations do not include that */
    size_t tensors, parameters;
    int kv_sharers;
} cs_demand;

/* For rank 0's network, since no rank has more. */
cs_demand cs_demand_of(const cs_network *network, const cs_catalog *catalog,
                       const cs_strategy *strategy, cs_device_kind kind);

/* If nothing fits, it is what comes closest. */
cs_placement cs_place(const cs_demand *demand, const cs_strategy *strategy,
                      const cs_cluster *cluster);
/* Fills in the placement's footprint from its paging. */
void cs_placement_estimate(cs_placement *placement, const cs_demand *demand,
                           const cs_strategy *strategy, const cs_cluster *cluster);

/* The runtime is only estimated and allocators fragment, so a run that only just fits its plan may
 * not fit its machine. One in so many bytes of a budget is therefore headroom. */
#define CS_HEADROOM_SHARE 10

static inline uint64_t cs_usable(uint64_t budget) {
    return budget == CS_UNLIMITED ? budget : budget - budget / CS_HEADROOM_SHARE;
}

cs_cluster cs_less_headroom(cs_cluster cluster);

void cs_memory_add(cs_train_memory *sum, cs_train_memory more, uint64_t times);
cs_train_memory cs_memory_share(cs_train_memory memory, int sharers);
/* Sets the budgets of a footprint that has its peaks, and whether it fits them. */
void cs_footprint_check_fit(cs_footprint *footprint, const cs_strategy *strategy,
                            const cs_cluster *cluster);

/* What a footprint allows for a GPU that has joined its group and started its math. */
uint64_t cs_started_gpu_bytes(int ranks);

/* On a CPU, the device's memory is the host's unless it has a budget of its own. */
static inline bool cs_device_is_host(const cs_strategy *strategy, const cs_cluster *cluster) {
    return cluster->kind == CS_CPU && strategy->device_memory == 0;
}

#endif
