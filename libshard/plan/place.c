/* Giving each tensor to its stage of the pipeline, and each expert to its index of ep. That needs
 * no rule for the tensor, so scales and packed values go wherever their weights do. */
#include "plan/layout.h"

#include "base/context.h"
#include "base/memory.h"

#include <inttypes.h>
#include <string.h>

/* Of L layers, the first L mod pp stages get one more than the rest. */
static int64_t first_layer_of(int stage, int64_t layers, int stages) {
    return stage * (layers / stages) + CS_MIN(stage, layers % stages);
}

int cs_stage_of(cs_location location, int64_t layers, int stages) {
    if (location.part != CS_IN_LAYER)
        return location.part == CS_BEFORE_LAYERS ? 0 : stages - 1;
    int64_t each = layers / stages, longer = layers % stages;
    int64_t layer = CS_MIN(location.layer, layers - 1);
    return (int)(layer < longer * (each + 1) ? layer / (each + 1) : (layer - longer) / each);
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

/* After a rename, the family may know a tensor by either of its names. */
static cs_location locate(const cs_model *model, const char *name, const char *source_name,
                          const cs_shape *shape) {
    cs_location location = cs_model_locate(model, name, shape);
    bool is_known = location.part == CS_IN_LAYER || strcmp(name, source_name) == 0 ||
                    cs_rule_match(model, name).rule;
    return is_known ? location : cs_model_locate(model, source_name, shape);
}

/* The source's name for an alias of the tensor; or `alias`, the target's name for it. */
static const char *source_alias(const cs_plan *plan, const cs_tensor *tensor, const char *alias) {
    const cs_pairs *ties = &plan->input->ties;
    for (size_t i = 0; i < ties->keys.count; i++)
        if (strcmp(ties->values.items[i], cs_plan_origin(plan, tensor)->name) == 0)
            return ties->keys.items[i];
    return alias;
}

/* A tensor that is stored once for several names is on the stage of each. If those are more than
 * two, it is on every stage. */
static void confine_to_stages(const cs_plan *plan, cs_tensor *tensor, cs_location location) {
    const cs_model *model = &plan->source->model;
    const cs_pairs *ties = &plan->target.ties;
    int stages = plan->target.mesh.pp;
    int first = cs_stage_of(location, model->layers, stages), last = first;
    for (size_t i = 0; i < ties->keys.count; i++) {
        if (strcmp(ties->values.items[i], tensor->name) != 0)
            continue;
        const char *alias = ties->keys.items[i];
        location = locate(model, alias, source_alias(plan, tensor, alias), &tensor->shape);
        int stage = cs_stage_of(location, model->layers, stages);
        if (first != last && stage != first && stage != last)
            return;
        first = CS_MIN(first, stage);
        last = CS_MAX(last, stage);
    }
    cs_split_confine(&tensor->split, CS_PP, first, last);
}

/* What a stack's experts have in common, such as one scale, is no expert's. */
static cs_status place_experts(const cs_plan *plan, cs_tensor *tensor, cs_location location) {
    const cs_model *model = &plan->source->model;
    if (location.is_stack && tensor->shape.ndim > 0 && tensor->shape.dims[0] == model->experts) {
        cs_split_add_outermost(&tensor->split, CS_EP, 0);
        return cs_split_check_shape(&tensor->split, &tensor->shape);
    }
    if (location.expert < 0)
        return CS_OK;
    if (location.expert >= model->experts)
        return cs_fail(CS_DAMAGED,
                       "config.json gives a layer %" PRId64
                       " experts; name the model's own config with {base}",
                       model->experts);
    int index = (int)(location.expert / experts_per_index(model, plan->target.mesh.ep));
    cs_split_confine(&tensor->split, CS_EP, index, index);
    return CS_OK;
}

cs_status cs_plan_place(const cs_plan *plan, cs_tensor *tensor) {
    cs_mesh mesh = plan->target.mesh;
    if (!cs_mesh_has_pp_or_ep(mesh) || cs_split_placement(&tensor->split, CS_PP))
        return CS_OK;
    cs_location location = locate(&plan->source->model, tensor->name,
                                  cs_plan_origin(plan, tensor)->name, &tensor->shape);
    if (mesh.pp > 1)
        confine_to_stages(plan, tensor, location);
    if (mesh.ep == 1 || cs_split_placement(&tensor->split, CS_EP))
        return CS_OK;
    return cs_blame(place_experts(plan, tensor, location), "%s: %s", plan->source->contents.path,
                    tensor->name);
}

cs_status cs_plan_check_places(const cs_plan *plan) {
    const cs_model *model = &plan->source->model;
    const cs_context *context = &plan->source->context;
    cs_mesh mesh = plan->target.mesh;
    if (mesh.pp > 1 && model->layers == 0)
        return cs_fail(
            CS_INVALID,
            "%s: config.json does not give the number of layers, which pp=%d needs; name "
            "the model's own config with {base}, or split for storage only with "
            "{layout} storage",
            plan->source->contents.path, mesh.pp);
    if (mesh.pp > 1 && mesh.pp > model->layers)
        cs_note(context,
                "the model has %" PRId64 " layers, so %" PRId64 " of the %d stages get none",
                model->layers, mesh.pp - model->layers, mesh.pp);
    if (mesh.ep > 1 && model->experts == 0)
        cs_note(context, "the model has no experts, so ep=%d is only more dp", mesh.ep);
    if (model->experts == 0)
        return CS_OK;
    int64_t used = CS_CEIL_DIV(model->experts, experts_per_index(model, mesh.ep));
    if (used < mesh.ep)
        cs_note(context,
                "a layer has %" PRId64 " experts, so %" PRId64 " of the %d indices of ep get none",
                model->experts, mesh.ep - used, mesh.ep);
    return CS_OK;
}
