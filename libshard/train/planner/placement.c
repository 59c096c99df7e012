#include "train/planner/placement.h"

#include "base/memory.h"
#include "train/offload/swap.h"

#define MAX_CHUNK_SIZE (32 * CS_MIB)
#define MAX_CHUNKS 16384 /* of one part; more would cost more to keep track of than to move */
#define CHUNKS_A_LAYER 4
#define MOST_CHECKPOINTS 100000 /* that are counted, so that their bytes cannot overflow */
/* Enough for what is held at once, and for a load's streams not to evict each other. */
#define LEAST_DEVICE_CACHE 3
#define LEAST_HOST_CACHE 12

typedef struct {
    const cs_demand *demand;
    const cs_strategy *strategy;
    const cs_cluster *cluster;
    cs_policy policy;
    cs_placement placement;
} search;

static bool fits(search *self) {
    cs_placement_estimate(&self->placement, self->demand, self->strategy, self->cluster);
    return self->placement.footprint.fits;
}

static bool is_within(search *self, cs_tier tier) {
    fits(self);
    return self->placement.footprint.peak[tier] <= self->placement.footprint.budget[tier];
}

/* Whether the tier holds the paging, and so does the host if the tier is part of it. */
static bool holds(search *self, cs_tier tier) {
    bool shared = tier == CS_DEVICE_TIER && cs_device_is_host(self->strategy, self->cluster);
    return is_within(self, shared ? CS_HOST_TIER : tier);
}

static int sum_of(const int counts[CS_PART_COUNT]) {
    int sum = 0;
    for (cs_part part = 0; part < CS_PART_COUNT; part++)
        sum += counts[part];
    return sum;
}

/* Pins `count` chunks: the weights, which are used most; the gradients; and then masters and
 * moments side by side, whose update can then run on the device. */
static void pin(cs_paging *paging, int count) {
    const cs_part hot[] = {CS_WORKING, CS_GRADIENT};
    for (size_t i = 0; i < CS_LENGTH(hot); i++)
        count -= paging->pinned[hot[i]] = CS_MIN(count, paging->chunks[hot[i]]);
    int each = count / (paging->chunks[CS_MASTER] > 0 ? 3 : 2);
    for (cs_part part = CS_MASTER; part <= CS_EXP_AVG_SQ; part++)
        paging->pinned[part] = CS_MIN(each, paging->chunks[part]);
}

/* Sets the size of the tier's cache, or with `pins` the number of pinned chunks, to the largest
 * from `least` to `most` that the tier holds. */
static void grow(search *self, cs_tier tier, bool pins, int least, int most) {
    cs_paging *paging = &self->placement.paging;
    for (;;) {
        int count = least < most ? least + (most - least + 1) / 2 : least;
        if (pins)
            pin(paging, count);
        else
            paging->cache[tier] = count;
        if (least >= most)
            return;
        if (holds(self, tier))
            least = count;
        else
            most = count - 1;
    }
}

static size_t layer_bytes(const search *self, cs_part part) {
    const cs_state_size *state = &self->demand->state;
    bool of_factors = part != CS_WORKING && state->factors.shard > 0;
    return cs_dtype_bytes(self->policy.dtype[part],
                          of_factors ? state->factors.pair / 2 / state->sharers : state->layer);
}

/* Chunks of at most `limit` that leave the least padding, with the smallest caches. */
static void cut(search *self, size_t limit, cs_tier home) {
    size_t weights = self->policy.shards[CS_WORKING];
    size_t size = CS_CEIL_DIV(weights, CS_CEIL_DIV(weights, limit));
    size = CS_CEIL_DIV(size, CS_SWAP_ALIGNMENT) * CS_SWAP_ALIGNMENT;
    cs_paging *paging = &self->placement.paging;
    *paging = (cs_paging){size, .home = home, .cache = {LEAST_DEVICE_CACHE, LEAST_HOST_CACHE}};
    for (cs_part part = 0; part < CS_PART_COUNT; part++)
        paging->chunks[part] = (int)CS_CEIL_DIV(self->policy.shards[part], size);
    /* A layer's weights arrive while another's gradients leave. */
    paging->prefetch[CS_DEVICE_TIER] =
        (int)CS_CEIL_DIV(layer_bytes(self, CS_WORKING) + layer_bytes(self, CS_GRADIENT), size) + 2;
    paging->prefetch[CS_HOST_TIER] = CS_MAX(2 * paging->prefetch[CS_DEVICE_TIER], LEAST_HOST_CACHE);
}

/* Gemini's automatic placement: the device takes all that it can. A cache serves the weights and
 * gradients until they fit, but spares the tier below nothing, so it yields to pinning if that is
 * short of room. */
static void fill_device(search *self) {
    cs_paging *paging = &self->placement.paging;
    int hot = paging->chunks[CS_WORKING] + paging->chunks[CS_GRADIENT];
    int *cache = &paging->cache[CS_DEVICE_TIER], staging = *cache;
    pin(paging, hot);
    *cache = 0;
    if (holds(self, CS_DEVICE_TIER)) {
        grow(self, CS_DEVICE_TIER, true, hot, sum_of(paging->chunks));
        return;
    }
    pin(paging, 0);
    *cache = staging;
    if (paging->home == CS_HOST_TIER && !is_within(self, CS_HOST_TIER)) {
        *cache = LEAST_DEVICE_CACHE;
        grow(self, CS_DEVICE_TIER, true, 0, hot);
    }
    grow(self, CS_DEVICE_TIER, false, *cache, hot);
}

static bool page(search *self, size_t limit, cs_tier home) {
    cs_paging *paging = &self->placement.paging;
    bool is_auto = self->strategy->offload == CS_OFFLOAD_AUTO;
    cut(self, limit, home);
    grow(self, CS_DEVICE_TIER, false, LEAST_DEVICE_CACHE, paging->prefetch[CS_DEVICE_TIER] + 1);
    if (is_auto && !cs_device_is_host(self->strategy, self->cluster))
        fill_device(self);

    int pinned = sum_of(paging->pinned), others = sum_of(paging->chunks) - pinned;
    int *cache = &paging->cache[CS_HOST_TIER], *prefetch = &paging->prefetch[CS_HOST_TIER];
    if (home == CS_HOST_TIER) {
        *cache = CS_MIN(pinned, LEAST_HOST_CACHE); /* only the pinned ones ever visit */
    } else {
        bool takes_all = is_auto || self->strategy->host_memory > 0;
        grow(self, CS_HOST_TIER, false, *cache, takes_all ? others : CS_MIN(2 * *prefetch, others));
        *prefetch = CS_MIN(*prefetch, *cache / 2); /* the rest is in use, or on its way back */
    }
    return fits(self);
}

static uint64_t shortfall(const cs_footprint *footprint) {
    uint64_t sum = 0;
    for (cs_tier tier = 0; tier < CS_TIER_COUNT; tier++)
        sum += footprint->peak[tier] - CS_MIN(footprint->peak[tier], footprint->budget[tier]);
    return sum;
}

/* Large chunks move fastest, but a layer should be a few of them, and the caches must fit. */
static bool search_size(search *self, cs_tier home) {
    size_t largest = CS_MAX(self->policy.shards[CS_WORKING], self->policy.shards[CS_EXP_AVG]);
    size_t least = CS_MAX(largest / MAX_CHUNKS, CS_SWAP_ALIGNMENT);
    size_t limit = CS_MIN(layer_bytes(self, CS_WORKING) / CHUNKS_A_LAYER, MAX_CHUNK_SIZE);
    cs_placement closest = {.footprint.peak[CS_HOST_TIER] = UINT64_MAX};
    for (; !page(self, CS_MAX(limit, least), home); limit /= 2) {
        if (shortfall(&self->placement.footprint) < shortfall(&closest.footprint))
            closest = self->placement;
        if (limit <= least) {
            self->placement = closest;
            return false;
        }
    }
    return true;
}

static cs_placement fill_budgets(const cs_demand *demand, const cs_strategy *strategy,
                                 const cs_cluster *cluster) {
    search self = {demand, strategy, cluster,
                   .policy = cs_policy_choose(demand->state, strategy, true)};
    cs_offload offload = strategy->offload;
    bool resident_fits = fits(&self);
    if (offload == CS_OFFLOAD_CPU || offload == CS_OFFLOAD_DISK) {
        search_size(&self, offload == CS_OFFLOAD_CPU ? CS_HOST_TIER : CS_DISK_TIER);
    } else if (offload == CS_OFFLOAD_AUTO && !resident_fits) {
        bool has_host = !cs_device_is_host(strategy, cluster);
        if (!(has_host && search_size(&self, CS_HOST_TIER)) && strategy->offload_dir)
            search_size(&self, CS_DISK_TIER);
    }
    return self.placement;
}

cs_cluster cs_less_headroom(cs_cluster cluster) {
    cluster.device_budget = cs_usable(cluster.device_budget);
    cluster.host_budget = cs_usable(cluster.host_budget);
    cluster.spares_nothing = true;
    return cluster;
}

cs_placement cs_place(const cs_demand *demand, const cs_strategy *strategy,
                      const cs_cluster *cluster) {
    cs_placement full = fill_budgets(demand, strategy, cluster);
    const cs_footprint *footprint = &full.footprint;
    if (cluster->spares_nothing || !footprint->fits || footprint->offload == CS_OFFLOAD_NONE ||
        cs_has_headroom(footprint))
        return full;
    cs_cluster smaller = cs_less_headroom(*cluster);
    cs_placement roomy = fill_budgets(demand, strategy, &smaller);
    if (!roomy.footprint.fits || roomy.footprint.offload != footprint->offload)
        return full;
    cs_footprint_check_fit(&roomy.footprint, strategy, cluster);
    return roomy;
}

static int64_t saves_before_last(int64_t steps, int64_t every) {
    return every > 0 ? (steps - 1) / every : 0;
}

int64_t cs_checkpoints_at_once(const cs_train_options *options) {
    int64_t best_every = options->keep_best ? options->eval_every : 0; /* each may be the best */
    if (options->no_save || (options->save_every <= 0 && best_every <= 0))
        return !options->no_save;
    int64_t saves = 1 + saves_before_last(options->steps, options->save_every) +
                    saves_before_last(options->steps, best_every);
    int64_t before_pruning = (int64_t)options->keep_last + 1 + options->keep_best;
    if (options->steps <= 0)
        return before_pruning;
    return CS_MIN(options->keep_last > 0 ? CS_MIN(saves, before_pruning) : saves, MOST_CHECKPOINTS);
}
