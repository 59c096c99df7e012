/* One model of an estimate. Where the trainer would run it, its demand is that of the trainer's own
 * network, and else it is estimated from the shapes of its tensors. */
#ifndef CS_TRAIN_PLANNER_TENANT_H
#define CS_TRAIN_PLANNER_TENANT_H

#include "train/planner/sizing.h"

typedef struct {
    cs_tenant tenant;
    cs_certainty certainty; /* on a mesh of dp and tp */
    bool is_trainable;      /* likewise */
    cs_network described;   /* its model, architecture and LoRA alone */
    cs_sizing sizing;       /* zeroed until it is needed */
    cs_plan *plan;          /* for the mesh and precision that were tried last, or NULL */
    cs_network network;     /* likewise */
    uint64_t checkpoint;    /* likewise: the bytes of all ranks' shards */
} cs_workload_model;

/* `model` starts zeroed. Free it even after a failure. */
cs_status cs_tenant_describe(cs_workload_model *model, cs_tenant tenant, const cs_lora *lora);
void cs_tenant_free(cs_workload_model *model);

/* Completes a strategy that has its mesh and precision, and divides the model over that mesh. */
cs_status cs_tenant_prepare(cs_workload_model *model, cs_strategy *strategy);
/* Under the strategy that it was last prepared for. */
cs_demand cs_tenant_demand(const cs_workload_model *model, int stage, const cs_strategy *strategy,
                           cs_device_kind kind);

#endif
