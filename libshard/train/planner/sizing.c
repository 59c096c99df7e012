#include "train/planner/sizing.h"

#include "base/memory.h"
#include "plan/layout.h"

#include <math.h>
#include <string.h>

#define USUAL_IMBALANCE 1.5
#define MOST_BYTES 0x1p56  /* so that sums of what a wild config asks for cannot overflow */
#define LAST_UNIT SIZE_MAX /* until the units have been counted */

/* ---- Listing the tensors ---- */

static cs_status add_unit(cs_sizing *self, cs_location location) {
    CS_TRY(CS_GROW(self->units, self->unit_count));
    self->units[self->unit_count++] = (cs_sizing_unit){.location = location};
    return CS_OK;
}

static cs_status add_entry(cs_sizing *self, cs_sizing_entry entry) {
    CS_TRY(CS_GROW(self->entries, self->entry_count));
    self->entries[self->entry_count++] = entry;
    return CS_OK;
}

/* In name order a layer's tensors are together. `*previous` is the last name that had a number. */
static cs_status find_unit(size_t *unit, cs_sizing *self, const char *name, cs_location location,
                           const char **previous) {
    size_t length;
    *unit = location.part == CS_AFTER_LAYERS ? LAST_UNIT : 0;
    if (cs_layer_number(&length, name) < 0)
        return CS_OK;
    if (strncmp(name, *previous, length + strcspn(name + length, ".") + 1) != 0)
        CS_TRY(add_unit(self, location));
    *previous = name;
    *unit = self->unit_count - 1;
    return CS_OK;
}

static cs_status add_tensor(cs_sizing *self, const cs_tensor *tensor, const char **previous) {
    const cs_model *model = self->model;
    cs_location location = {CS_BEFORE_LAYERS, .layer = -1, .expert = -1};
    if (model->family)
        location = cs_model_locate(model, tensor->name, &tensor->shape);
    bool is_expert = location.expert >= 0 && location.expert < model->experts;
    if (is_expert && location.expert > 0)
        return CS_OK;
    const cs_rule *rule = cs_rule_match(model, tensor->name).rule;
    bool is_buffer = tensor->is_buffer || (rule && (rule->traits & CS_IS_BUFFER));
    cs_sizing_entry entry = {.shape = tensor->shape,
                             .slot = rule ? rule->slot : CS_NO_SLOT,
                             .rule = is_buffer ? NULL : rule,
                             .buffer_dtype = is_buffer ? tensor->dtype[CS_WORKING] : CS_NO_DTYPE,
                             .is_adapted =
                                 tensor->shape.ndim == 2 && cs_lora_adapts(self->lora, rule),
                             .experts = location.is_stack ? CS_EXPERT_STACK
                                        : is_expert       ? CS_EACH_EXPERT
                                                          : CS_NO_EXPERT};
    self->suits_rules &= cs_rule_split(&entry.split, rule, tensor->name, &entry.shape, 2) == CS_OK;
    CS_TRY(find_unit(&entry.unit, self, tensor->name, location, previous));
    return add_entry(self, entry);
}

/* A tied table is stored once, as the embedding or as the head, and is used as both. */
static cs_status add_tie(cs_sizing *self) {
    cs_sizing_entry table = {0};
    int count = 0;
    for (size_t i = 0; i < self->entry_count; i++) {
        const cs_sizing_entry *entry = &self->entries[i];
        if ((entry->slot == CS_TOKENS || entry->slot == CS_HEAD) && entry->shape.ndim == 2) {
            table = *entry;
            count++;
        }
    }
    if (count != 1 || !self->model->has_head)
        return CS_OK;
    table.is_tied = true;
    table.unit = table.slot == CS_HEAD ? 0 : LAST_UNIT;
    table.slot = table.slot == CS_HEAD ? CS_TOKENS : CS_HEAD;
    return add_entry(self, table);
}

static cs_status list_tensors(cs_sizing *self, const cs_catalog *catalog) {
    const char *previous = "";
    bool has_weights = false;
    self->tensor_count = catalog->count;
    CS_TRY(add_unit(self, (cs_location){.part = CS_BEFORE_LAYERS}));
    for (const cs_tensor *tensor = catalog->tensors; tensor < catalog->tensors + catalog->count;
         tensor++) {
        CS_TRY(add_tensor(self, tensor, &previous));
        has_weights |= !tensor->is_buffer && cs_shape_count(&tensor->shape) > 0;
    }
    CS_TRY(add_tie(self));
    CS_TRY(add_unit(self, (cs_location){.part = CS_AFTER_LAYERS}));
    for (size_t i = 0; i < self->entry_count; i++)
        self->entries[i].unit = CS_MIN(self->entries[i].unit, self->unit_count - 1);
    return has_weights ? CS_OK : cs_fail(CS_UNSUPPORTED, "it has no weights to train");
}

cs_status cs_plan_quietly(cs_plan **plan, cs_checkpoint *source, cs_mesh mesh, cs_dtype precision,
                          const cs_lora *lora) {
    cs_plan_options options = {CS_DISTRIBUTE, mesh, .dtype = precision};
    cs_context context = source->context;
    source->context.note = NULL;
    cs_status status = cs_plan_create_for(plan, source, &options,
                                          lora->rank > 0 ? CS_TRAIN_FROZEN : CS_TRAIN_AFRESH);
    source->context = context;
    return status;
}

cs_status cs_sizing_make(cs_sizing *sizing, cs_checkpoint *source, const cs_lora *lora,
                         bool has_activations) {
    *sizing = (cs_sizing){&source->model, lora, has_activations, .suits_rules = true};
    cs_plan *plan;
    CS_TRY(cs_plan_quietly(&plan, source, (cs_mesh){.dp = 1, .tp = 1}, CS_BF16, lora));
    cs_status status = list_tensors(sizing, &plan->target);
    cs_plan_free(plan);
    return status;
}

void cs_sizing_free(cs_sizing *sizing) {
    free(sizing->entries);
    free(sizing->units);
    free(sizing->stages);
}

/* ---- Dividing them over a mesh ---- */

bool cs_sizing_takes_tp(const cs_sizing *sizing, int tp) {
    for (size_t i = 0; i < sizing->entry_count; i++)
        if (cs_split_check_heads(&sizing->entries[i].split, (cs_mesh){.dp = 1, .tp = tp}) != CS_OK)
            return false;
    return tp == 1 || sizing->suits_rules;
}

static void divide_over_tp(cs_sizing *self, int tp) {
    for (size_t unit = 0; unit < self->unit_count; unit++)
        self->units[unit].saved = (cs_saved){0};
    for (cs_sizing_entry *entry = self->entries; entry < self->entries + self->entry_count;
         entry++) {
        cs_holding holding;
        entry->on_all_tps = 0;
        for (int rank = tp - 1; rank >= 0; rank--) {
            cs_split_holding(&holding, &entry->split, &entry->shape, (cs_mesh){.dp = 1, .tp = tp},
                             rank);
            entry->on_all_tps += cs_shape_count(&holding.local);
        }
        entry->local = holding.local;
        if (entry->rule && self->has_activations)
            cs_saved_add(&self->units[entry->unit].saved, self->model, entry->rule, entry->slot,
                         &entry->local, tp);
    }
}

static int stage_of(const cs_sizing *self, const cs_sizing_unit *unit) {
    int stages = cs_axis_size(self->mesh, CS_PP);
    return stages == 1 ? 0 : cs_stage_of(unit->location, self->model->layers, stages);
}

/* As in the trainer, every rank of tp has LoRA's factors whole. */
static void divide_factors(cs_sizing *self, const cs_sizing_entry *entry) {
    int sharers = cs_batch_ranks(self->mesh);
    bool inputs_first = self->model->family->stores_inputs_first;
    int64_t rank = self->lora->rank, inputs = entry->shape.dims[!inputs_first],
            outputs = entry->shape.dims[inputs_first];
    int64_t shard = CS_CEIL_DIV(rank, sharers) * inputs + CS_CEIL_DIV(outputs, sharers) * rank;
    cs_sizing_unit *unit = &self->units[entry->unit];
    cs_state_size *state = &self->stages[stage_of(self, unit)].state;
    unit->shard += shard;
    unit->whole += shard * sharers;
    unit->factors += shard * sharers;
    state->shard += shard;
    state->whole += shard * sharers;
    state->factors.shard += shard;
    state->factors.whole += shard * sharers;
    self->stored_parameters += (uint64_t)(rank * (inputs + outputs) * self->mesh.tp);
}

/* ep gives a rank whole experts, which dp alone divides. It is more dp to any other tensor. */
static void divide_entry(cs_sizing *self, const cs_sizing_entry *entry) {
    cs_mesh mesh = self->mesh;
    int64_t experts = self->model->experts, own = CS_CEIL_DIV(experts, cs_axis_size(mesh, CS_EP));
    int64_t rows = entry->local.ndim > 0 ? entry->local.dims[0] : 1;
    int64_t columns = cs_shape_count(&entry->local) / CS_MAX(rows, 1);
    int64_t copies = entry->experts == CS_EACH_EXPERT ? own : 1;
    rows = entry->experts == CS_EXPERT_STACK ? own : rows;
    int sharers = entry->experts == CS_NO_EXPERT ? cs_batch_ranks(mesh) : mesh.dp;
    int64_t shard = copies * CS_CEIL_DIV(rows, sharers) * columns, whole = copies * rows * columns;
    int64_t in_all = entry->on_all_tps * (entry->experts == CS_EACH_EXPERT ? experts : 1);

    cs_sizing_unit *unit = &self->units[entry->unit];
    cs_demand *stage = &self->stages[stage_of(self, unit)];
    stage->tensors += (size_t)copies;
    if (entry->buffer_dtype != CS_NO_DTYPE) {
        stage->stored.buffers += cs_dtype_bytes(entry->buffer_dtype, shard);
        self->buffers += cs_dtype_bytes(entry->buffer_dtype, in_all);
        return;
    }
    unit->shard += shard;
    unit->whole += whole;
    if (entry->is_tied && cs_axis_size(mesh, CS_PP) == 1)
        return;
    stage->parameters += (size_t)copies;
    stage->state.shard += shard;
    stage->state.whole += whole;
    if (self->lora->rank == 0)
        self->stored_parameters += (uint64_t)in_all;
    if (entry->is_adapted)
        divide_factors(self, entry);
}

cs_status cs_sizing_divide(cs_sizing *sizing, cs_mesh mesh) {
    if (sizing->stages && cs_mesh_equal(mesh, sizing->mesh))
        return CS_OK;
    free(sizing->stages);
    CS_TRY(CS_NEW(sizing->stages, cs_axis_size(mesh, CS_PP)));
    if (mesh.tp != sizing->mesh.tp)
        divide_over_tp(sizing, mesh.tp);
    sizing->mesh = mesh;
    sizing->stored_parameters = sizing->buffers = 0;
    cs_sizing_unit *units = sizing->units;
    for (size_t i = 0; i < sizing->unit_count; i++)
        units[i].shard = units[i].whole = units[i].factors = 0;
    for (size_t i = 0; i < sizing->entry_count; i++)
        divide_entry(sizing, &sizing->entries[i]);

    const cs_sizing_unit *last = NULL;
    for (const cs_sizing_unit *unit = units; unit < units + sizing->unit_count; unit++) {
        if (unit->whole == 0)
            continue;
        cs_state_size *state = &sizing->stages[stage_of(sizing, unit)].state;
        bool follows = last && stage_of(sizing, last) == stage_of(sizing, unit);
        state->pair = CS_MAX(state->pair, unit->whole + (follows ? last->whole : 0));
        state->factors.pair =
            CS_MAX(state->factors.pair, unit->factors + (follows ? last->factors : 0));
        if (unit > units && unit < units + sizing->unit_count - 1)
            state->layer = CS_MAX(state->layer, unit->shard);
        last = unit;
    }
    return CS_OK;
}

/* ---- What a stage holds ---- */

/* The share of a layer's experts that the first index of ep has, times ep: 1 if they divide. */
static double expert_share(const cs_model *model, int ep) {
    int64_t own = CS_CEIL_DIV(model->experts, ep);
    return model->experts > 0 ? (double)own * ep / (double)model->experts : 0;
}

/* At worst, every token visits as many of one rank's experts as it can. */
double cs_routing_imbalance(const cs_model *model, int ep) {
    if (model->experts == 0 || model->active_experts == 0)
        return 1;
    int64_t visits = CS_MIN(model->active_experts, CS_CEIL_DIV(model->experts, ep));
    double even = (double)model->active_experts * expert_share(model, ep) / ep;
    return fmin(USUAL_IMBALANCE, (double)visits / even);
}

static void add_activations(cs_demand *demand, const cs_sizing *self, int stage,
                            const cs_strategy *strategy) {
    const cs_model *model = self->model;
    int ep = cs_axis_size(self->mesh, CS_EP);
    double visits =
        (double)model->active_experts * expert_share(model, ep) * cs_routing_imbalance(model, ep);
    double input = (double)cs_dtype_bytes(strategy->precision, model->hidden);
    double kept = 0, largest = 0, logits = 0; /* bytes a token */
    for (const cs_sizing_unit *unit = self->units; unit < self->units + self->unit_count; unit++) {
        if (stage_of(self, unit) != stage)
            continue;
        double bytes = cs_saved_bytes(&unit->saved, model, strategy->precision, visits);
        bool is_layer = unit->location.part == CS_IN_LAYER;
        kept += !is_layer                 ? bytes
                : demand->state.is_frozen ? 0
                : strategy->recompute     ? input
                                          : bytes;
        largest = fmax(largest, is_layer ? bytes : 0);
        logits += unit->saved.logits;
    }
    double tokens = (double)(strategy->micro_batch * strategy->seq_len);
    if (demand->state.is_frozen) {
        demand->activations = (uint64_t)fmin(tokens * fmax(kept, largest), MOST_BYTES);
        return;
    }
    kept = kept * (double)cs_in_flight(strategy, stage) + (strategy->recompute ? largest : 0);
    demand->activations = (uint64_t)fmin(tokens * kept, MOST_BYTES);
    /* The loss's backward has two gradients of the logits in fp32. A layer's frees its activations
     * as it goes, so that their gradients add about half. */
    demand->scratch =
        (uint64_t)fmin(tokens * fmax(2 * sizeof(float) * logits, largest / 2), MOST_BYTES);
}

static cs_train_memory stored_as(uint64_t parameters, uint64_t buffers, cs_dtype precision) {
    return (cs_train_memory){.working = cs_dtype_bytes(precision, (int64_t)parameters),
                             .master = precision == CS_F32 ? 0 : parameters * sizeof(float),
                             .moments = 2 * parameters * sizeof(float),
                             .buffers = buffers};
}

cs_demand cs_sizing_demand(const cs_sizing *sizing, int stage, const cs_strategy *strategy,
                           bool is_frozen) {
    cs_demand demand = sizing->stages[stage];
    demand.state.sharers = cs_batch_ranks(sizing->mesh);
    demand.state.is_frozen = is_frozen;
    demand.kv_sharers = (int)CS_MAX(sizing->mesh.tp / CS_MAX(sizing->model->kv_heads, 1), 1);
    int64_t trained = sizing->lora->rank > 0 ? demand.state.factors.shard : demand.state.shard;
    demand.stored = stored_as((uint64_t)trained, demand.stored.buffers, strategy->precision);
    if (sizing->has_activations)
        add_activations(&demand, sizing, stage, strategy);
    return demand;
}

uint64_t cs_sizing_checkpoint_bytes(const cs_sizing *sizing, cs_dtype precision) {
    cs_train_memory stored = stored_as(sizing->stored_parameters, sizing->buffers, precision);
    return cs_memory_total(&stored);
}
