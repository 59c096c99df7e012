/* Sizing a job that the trainer does not run: another family, or a mesh with pp or ep.
 *
 * The model's tensors are listed once, with one expert standing for all of its layer's. Each mesh
 * that a search tries then costs a pass over that list, and not a plan of 45,000 tensors. */
#ifndef CS_TRAIN_PLANNER_SIZING_H
#define CS_TRAIN_PLANNER_SIZING_H

#include "train/planner/placement.h"
#include "train/planner/saved.h"

typedef struct {
    cs_shape shape;
    cs_split split; /* over tp alone */
    cs_slot slot;
    const cs_rule *rule; /* NULL if the model does not compute with it */
    size_t unit;
    cs_dtype buffer_dtype; /* CS_NO_DTYPE for a parameter */
    enum { CS_NO_EXPERT, CS_EACH_EXPERT, CS_EXPERT_STACK } experts;
    bool is_adapted; /* by LoRA */
    bool is_tied;    /* the second use of a table, which only another stage has to hold again */

    cs_shape local;     /* on the first rank of tp, and no other has more */
    int64_t on_all_tps; /* its elements on all ranks of tp, with what they repeat */
} cs_sizing_entry;

/* What is gathered together: a layer, a block of a tower, or all before or after the layers. */
typedef struct {
    cs_location location;
    cs_saved saved;
    int64_t shard, whole; /* elements, on the mesh that was last divided over */
    int64_t factors;      /* LoRA's part of `whole` */
} cs_sizing_unit;

typedef struct {
    const cs_model *model;
    const cs_lora *lora;
    bool has_activations; /* whether the rules tell all that the layers compute */
    bool suits_rules;     /* every tensor has the shape that its rule splits */
    cs_sizing_entry *entries;
    cs_sizing_unit *units;
    size_t entry_count, unit_count, tensor_count;

    cs_mesh mesh;
    cs_demand *stages;                   /* the parts that only the mesh decides */
    uint64_t stored_parameters, buffers; /* elements and bytes, in all ranks' files together */
} cs_sizing;

/* The plan that a trainer would load by. It makes no notes, since most meshes are only tried. */
cs_status cs_plan_quietly(cs_plan **plan, cs_checkpoint *source, cs_mesh mesh, cs_dtype precision,
                          const cs_lora *lora);

/* `sizing` starts zeroed. Free it even after a failure. */
cs_status cs_sizing_make(cs_sizing *sizing, cs_checkpoint *source, const cs_lora *lora,
                         bool has_activations);
void cs_sizing_free(cs_sizing *sizing);

bool cs_sizing_takes_tp(const cs_sizing *sizing, int tp);
/* For a mesh whose tp it takes, with no more stages than layers. The next two are about that mesh.
 */
cs_status cs_sizing_divide(cs_sizing *sizing, cs_mesh mesh);
/* Of the stage's busiest rank. */
cs_demand cs_sizing_demand(const cs_sizing *sizing, int stage, const cs_strategy *strategy,
                           bool is_frozen);
uint64_t cs_sizing_checkpoint_bytes(const cs_sizing *sizing, cs_dtype precision);

/* The micro-batches whose activations a stage holds at once. A pipeline alternates one forward with
 * one backward, so each stage is one micro-batch further ahead than the next. */
static inline int64_t cs_in_flight(const cs_strategy *strategy, int stage) {
    return CS_MIN(cs_axis_size(strategy->mesh, CS_PP) - stage, cs_passes_per_step(strategy));
}

/* The tokens that the busiest rank's experts get, for each that they would with even routing. */
double cs_routing_imbalance(const cs_model *model, int ep);

#endif
