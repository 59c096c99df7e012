#include "train/planner/tenant.h"

#include "base/context.h"
#include "base/memory.h"
#include "plan/plan.h"

#include <inttypes.h>
#include <string.h>

static bool has_sizes(const cs_model *model) {
    return model->family && !*model->problem.text && model->layers > 0 &&
           model->layers <= CS_MAX_TRAINED_LAYERS && model->hidden > 0 && model->vocab > 0 &&
           model->heads > 0 && model->head_size > 0 &&
           (model->experts == 0 || model->active_experts > 0);
}

/* Whether it has modules that its family's rules do not size, such as cross-attention. Outside the
 * layers, a classifier's head adds next to no activations. Prediction layers are not trained. */
static bool has_other_modules(const cs_checkpoint *source) {
    const cs_catalog *catalog = &source->contents.catalog;
    for (size_t i = 0; i < catalog->count; i++) {
        const char *name = catalog->tensors[i].name;
        if (catalog->tensors[i].is_buffer || !strpbrk(name, "0123456789"))
            continue;
        cs_name_match match = cs_rule_match(&source->model, name);
        if (!(match.rule && match.is_in_range && !(match.rule->traits & CS_IS_ABSENT)) &&
            !cs_model_is_prediction(&source->model, name))
            return true;
    }
    return false;
}

/* A model that the trainer refuses still has its state, so it is estimated from its sizes. */
static cs_status describe_roughly(cs_workload_model *self) {
    cs_checkpoint *source = self->tenant.source;
    self->certainty =
        has_sizes(&source->model) && !has_other_modules(source) ? CS_ESTIMATED : CS_UNKNOWN;
    self->described =
        (cs_network){.lora = self->described.lora,
                     .architecture = {.rope.kind = CS_ROPE_PLAIN, .length = INT64_MAX}};
    cs_note(&source->context, "%s. Its state is counted, and its activations are %s",
            cs_last_error(), self->certainty == CS_ESTIMATED ? "estimated" : "not");
    return cs_blame(cs_sizing_make(&self->sizing, source, &self->described.lora,
                                   self->certainty == CS_ESTIMATED),
                    "%s", source->contents.path);
}

cs_status cs_tenant_describe(cs_workload_model *model, cs_tenant tenant, const cs_lora *lora) {
    model->described.lora = *lora;
    model->tenant = tenant;
    cs_checkpoint *source = tenant.source;
    bool is_quantized = cs_is_quantized(&source->model.quantization);
    if (is_quantized && source->contents.store)
        return cs_fail(CS_UNSUPPORTED,
                       "%s: its weights are quantized, so their sizes do not tell what a run "
                       "takes; plan with the unquantized model, or with its config.json alone",
                       source->contents.path);
    if (is_quantized) { /* a config alone lists the tensors of the unquantized model */
        cs_note(&source->context, "%s declares quantization; sizing the unquantized model",
                source->contents.path);
        source->model.quantization = (cs_quantization){0};
        source->model.quantized = false;
    }
    cs_status status = cs_network_read_model(&model->described, source);
    model->is_trainable = status == CS_OK && !is_quantized;
    return status == CS_UNSUPPORTED || !source->model.family ? describe_roughly(model) : status;
}

static void forget_network(cs_workload_model *self) {
    cs_network_free(&self->network);
    cs_plan_free(self->plan);
    self->network = self->described;
    self->plan = NULL;
}

void cs_tenant_free(cs_workload_model *model) {
    forget_network(model);
    cs_sizing_free(&model->sizing);
}

static cs_status build_network(cs_workload_model *self, const cs_strategy *strategy) {
    CS_TRY(cs_plan_quietly(&self->plan, self->tenant.source, strategy->mesh, strategy->precision,
                           &self->network.lora));
    CS_TRY(cs_network_build(&self->network, &self->plan->target, 0));
    return cs_catalog_bytes_of(&self->checkpoint,
                               self->network.lora.rank > 0 ? &self->network.factors
                                                           : &self->plan->target,
                               (cs_ranks){0, cs_mesh_size(strategy->mesh)});
}

static cs_status prepare_network(cs_workload_model *self, const cs_strategy *strategy) {
    if (self->plan && self->plan->options.dtype == strategy->precision &&
        cs_mesh_equal(self->network.mesh, strategy->mesh))
        return CS_OK;
    forget_network(self);
    cs_status status = build_network(self, strategy);
    if (status != CS_OK)
        forget_network(self);
    return status;
}

static cs_status prepare_sizing(cs_workload_model *self, const cs_strategy *strategy) {
    cs_checkpoint *source = self->tenant.source;
    cs_mesh mesh = strategy->mesh;
    forget_network(self);
    if (self->certainty == CS_UNKNOWN && mesh.dp != cs_mesh_size(mesh))
        return cs_fail(CS_INVALID, "no rules are known for sizing this model on %s; use {mesh} %d",
                       cs_mesh_label(mesh).text, cs_mesh_size(mesh));
    if (mesh.pp > 1 && mesh.pp > source->model.layers)
        return cs_fail(CS_INVALID, "pp=%d is more stages than the model's %" PRId64 " layers",
                       mesh.pp, source->model.layers);
    if (!self->sizing.model)
        CS_TRY(cs_sizing_make(&self->sizing, source, &self->described.lora, true));
    if (mesh.tp != self->sizing.mesh.tp && !cs_sizing_takes_tp(&self->sizing, mesh.tp)) {
        cs_plan *plan; /* only for its refusal, which names the tensor and the meshes that work */
        CS_TRY(cs_plan_quietly(&plan, source, mesh, strategy->precision, &self->described.lora));
        cs_plan_free(plan);
    }
    CS_TRY(cs_sizing_divide(&self->sizing, mesh));
    self->checkpoint = cs_sizing_checkpoint_bytes(&self->sizing, strategy->precision);
    return CS_OK;
}

cs_status cs_tenant_prepare(cs_workload_model *model, cs_strategy *strategy) {
    CS_TRY(cs_strategy_settle(strategy, &model->described));
    bool is_exact = model->certainty == CS_EXACT && !cs_mesh_has_pp_or_ep(strategy->mesh);
    return cs_blame((is_exact ? prepare_network : prepare_sizing)(model, strategy), "%s",
                    model->tenant.source->contents.path);
}

cs_demand cs_tenant_demand(const cs_workload_model *model, int stage, const cs_strategy *strategy,
                           cs_device_kind kind) {
    bool is_frozen = model->tenant.is_frozen;
    if (!model->plan)
        return cs_sizing_demand(&model->sizing, stage, strategy, is_frozen);
    cs_network network = model->network;
    if (is_frozen) /* a forward pass keeps one layer's activations at a time */
        network.model.layers = CS_MIN(network.model.layers, 1);
    cs_demand demand = cs_demand_of(&network, &model->plan->target, strategy, kind);
    demand.state.is_frozen = is_frozen;
    return demand;
}
