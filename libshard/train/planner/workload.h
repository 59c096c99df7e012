/* The models that share a cluster. Their memory is estimated under one strategy after another, by
 * the placement that the trainer itself uses. */
#ifndef CS_TRAIN_PLANNER_WORKLOAD_H
#define CS_TRAIN_PLANNER_WORKLOAD_H

#include "train/planner/placement.h"

typedef struct {
    cs_tenant tenant;
    cs_certainty certainty;
    cs_network described; /* its model and architecture alone */
    cs_plan *plan;        /* for the mesh and precision that were tried last, or NULL */
    cs_network network;   /* likewise */
} cs_workload_model;

typedef struct {
    cs_workload_model models[CS_MAX_TENANTS];
    int count;
    int ranks_per_node; /* as in cs_estimate_options */
    int threads;        /* of each rank; 0: its share of this machine's cores */
} cs_workload;

/* A strategy on a cluster, and the memory that cs_workload_estimate found it to take. */
typedef struct {
    cs_strategy strategy;
    cs_cluster cluster;
    cs_footprint footprint;
    uint64_t tenant_peaks[CS_MAX_TENANTS][CS_TIER_COUNT];
} cs_candidate;

/* `workload` starts zeroed. Free it even after a failure. */
cs_status cs_workload_add(cs_workload *workload, cs_tenant tenant);
void cs_workload_free(cs_workload *workload);

/* Completes the candidate's strategy, which has its mesh and precision, and estimates it. */
cs_status cs_workload_estimate(cs_workload *workload, cs_candidate *candidate);
/* Sets the ranks and the threads of a cluster that has its kind, for a mesh of that size. */
void cs_workload_size_cluster(const cs_workload *workload, cs_cluster *cluster, int ranks);

/* Whether a failure only rules one candidate out, as a tp that does not divide the heads does. */
static inline bool cs_is_ruled_out(cs_status status) {
    return status == CS_INVALID || status == CS_DAMAGED;
}

#endif
