/* Giving each tensor to its stage of the pipeline, and each expert to its index of ep. Only a
 * tensor's name decides, so scales and packed values go wherever their weights do. */
#include "plan/plan.h"

#include "base/context.h"
#include "base/memory.h"

#include <inttypes.h>
#include <string.h>

/* Of L layers, the first L mod pp stages get one more than the rest. */
static int64_t first_layer_of(int stage, int64_t layers, int stages) {
    return stage * (layers / stages) + CS_MIN(stage, layers % stages);
}

/* Experts go in DTensor's shares: equal ones, with the last ones short or empty. */
static int64_t experts_per_index(const cs_model *model, int ep) {
    return CS_CEIL_DIV(model->experts, ep);
}

cs_model_share cs_plan_share(const cs_plan *plan, int rank) {
    cs_model_share share = {.layers = -1, .experts = -1};
    const cs_model *model = &plan->source->model;
    if (plan->target.layout != CS_BY_RULES || model->layers == 0)
        return share;
    cs_mesh mesh = plan->target.mesh;
    cs_coordinate at = cs_mesh_coordinate(mesh, rank);
    int stage = at.index[CS_PP], stages = cs_axis_size(mesh, CS_PP);
    share.first_layer = first_layer_of(stage, model->layers, stages);
    share.layers = first_layer_of(stage + 1, model->layers, stages) - share.first_layer;
    if (model->experts > 0) {
        int64_t each = experts_per_index(model, cs_axis_size(mesh, CS_EP));
        share.first_expert = CS_MIN(at.index[CS_EP] * each, model->experts);
        share.experts = CS_MIN(each, model->experts - share.first_expert);
    }
    return share;
}
