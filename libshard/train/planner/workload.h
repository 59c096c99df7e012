/* The models that share a cluster. Their memory is estimated under one strategy after another, by
 * the placement that the trainer itself uses. */
#ifndef CS_TRAIN_PLANNER_WORKLOAD_H
#define CS_TRAIN_PLANNER_WORKLOAD_H

#include "train/planner/tenant.h"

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
    uint64_t job_disk;
    int stage; /* that takes the most of a device, in the first model */
} cs_candidate;

/* `workload` starts zeroed. Free it even after a failure. */
cs_status cs_workload_add(cs_workload *workload, cs_tenant tenant, const cs_lora *lora);
void cs_workload_free(cs_workload *workload);

/* Completes the candidate's strategy, which has its mesh and precision, and estimates it. */
cs_status cs_workload_estimate(cs_workload *workload, cs_candidate *candidate);
/* Sets the ranks and the threads of a cluster that has its kind, for a mesh of that size. */
void cs_workload_size_cluster(const cs_workload *workload, cs_cluster *cluster, int ranks);

/* Whether the trainer would run every model on this mesh. */
bool cs_workload_is_trainable(const cs_workload *workload, cs_mesh mesh);

/* The meshes of as many ranks as `given` that a search should try, from the least costly on: ep
 * grows first, then tp, and then pp. It leaves out pp and ep if the trainer would run `given`. */
typedef struct {
    const cs_workload *workload;
    cs_mesh given;
    int most_tp;
    cs_mesh mesh; /* starts zeroed */
} cs_mesh_walk;

bool cs_mesh_walk_next(cs_mesh_walk *walk);

/* Whether a failure only rules one candidate out, as a tp that does not divide the heads does. */
static inline bool cs_is_ruled_out(cs_status status) {
    return status == CS_INVALID || status == CS_DAMAGED;
}

#endif
