/* The start of a LoRA run. The base is loaded first, as working weights alone. The factors are then
 * drawn, or come from a second checkpoint: the step to resume, or a PEFT adapter. From there on the
 * trainer's shard has only the factors, so a step is a sharded PEFT adapter with its optimizer. */
#include "train/trainer.h"

#include "base/crc32c.h"
#include "base/memory.h"
#include "models/initialiser.h"
#include "source/lineage.h"
#include "source/peft.h"
#include "train/identity.h"

#include <math.h>
#include <string.h>

/* Keeps the factors' stream apart from the others of the same seed. */
#define FACTOR_STREAM 0x6c6f7261
#define DRAWN_AT_A_TIME 65536

static cs_status find_on_root(cs_trainer *self) {
    cs_adapter_origin *origin = &self->adapter;
    const cs_context *context = &self->group->context;
    CS_TRY(cs_origin_open_adapter(&self->adapter_step, &origin->base, &self->origin, &self->options,
                                  context));
    if (self->adapter_step)
        origin->factors = self->origin.path;
    else if (!self->origin.resumes && self->options.lora)
        return cs_lora_locate(&origin->factors, self->options.lora, context);
    else if (self->origin.resumes && cs_train_uses_lora(&self->options))
        return cs_fail(CS_INVALID,
                       "%s was trained without LoRA, which a resume cannot change; to add an "
                       "adapter, pass it to {model}, with another {out} and without {resume}",
                       self->origin.path.text);
    return CS_OK;
}

cs_status cs_trainer_find_adapter(cs_trainer *trainer) {
    cs_group *group = trainer->group;
    CS_TRY(cs_group_agree_with_root(group, group->rank == 0 ? find_on_root(trainer) : CS_OK));
    return cs_group_broadcast(group, &trainer->adapter, sizeof trainer->adapter, 0);
}

cs_status cs_trainer_describe_lora(cs_trainer *trainer, const cs_checkpoint *base) {
    const char *factors = trainer->adapter.factors.text;
    if (trainer->adapter_step)
        CS_TRY(cs_identity_check_base(trainer->adapter_step, base));
    return cs_lora_describe(&trainer->network.lora, &base->model, &trainer->options,
                            *factors ? factors : NULL, &trainer->group->context);
}

/* ---- New factors ---- */

/* Fills as much of the start of `*left` as is contiguous, and takes that off it. */
static cs_status draw_span(cs_state *state, const cs_parameter *parameter, cs_range *left,
                           const cs_initialiser *initialiser, float *values) {
    cs_device *device = state->device;
    cs_span spans[CS_MASTER + 1];
    int64_t count = DRAWN_AT_A_TIME;
    for (cs_part part = CS_WORKING; part <= CS_MASTER; part++) {
        CS_TRY(cs_state_acquire(&spans[part], state, (cs_access){part, CS_DEVICE_TIER, true},
                                parameter, *left));
        count = CS_MIN(count, spans[part].count);
    }
    cs_initialiser_fill(values, initialiser, (cs_range){left->begin, left->begin + count});
    CS_TRY(device->kernels->upload(device, spans[CS_MASTER].data, values,
                                   cs_dtype_bytes(CS_F32, count)));
    if (state->policy.storage[CS_MASTER] == CS_MASTER)
        CS_TRY(device->math->accumulate(device, spans[CS_WORKING].data,
                                        state->policy.dtype[CS_WORKING], spans[CS_MASTER].data,
                                        count, false));
    for (cs_part part = CS_WORKING; part <= CS_MASTER; part++)
        CS_TRY(cs_state_release(state, &spans[part]));
    left->begin += count;
    return device->kernels->finish(device);
}

/* As in PEFT, A starts as a new nn.Linear does and B as zeros, so the model starts as its base. */
static cs_status draw_all(cs_trainer *self, float *values) {
    const cs_network *network = &self->network;
    uint64_t stream = cs_random(self->options.seed, FACTOR_STREAM);
    for (const cs_unit *unit = network->units; unit < network->units + network->unit_count; unit++)
        CS_FOR_EACH_MEMBER(member, unit) {
            const cs_parameter *factor = member->parameter;
            if (member->kind != CS_FACTOR_A)
                continue;
            const char *name = network->factors.tensors[factor->tensor].name;
            cs_initialiser initialiser = {
                cs_random(stream, cs_crc32c(name, strlen(name))),
                .start = {CS_UNIFORM, {(float)(1 / sqrt((double)factor->columns))}}};
            for (cs_range left = factor->own; left.begin < left.end;)
                CS_TRY(draw_span(&self->state, factor, &left, &initialiser, values));
        }
    return CS_OK;
}

static cs_status draw_factors(cs_trainer *self) {
    cs_device *device = self->group->device;
    void *values;
    CS_TRY(device->kernels->alloc_pinned(device, &values, DRAWN_AT_A_TIME * sizeof(float)));
    cs_status status = draw_all(self, values);
    device->kernels->free_pinned(device, values);
    return status;
}

/* ---- Saved factors ---- */

static cs_status check_factors(const cs_catalog *found, const cs_catalog *wanted, bool resumes) {
    size_t index;
    for (const cs_tensor *own = found->tensors; own < found->tensors + found->count; own++) {
        if (!cs_catalog_find(wanted, own->name, &index))
            return cs_fail(CS_UNSUPPORTED,
                           "%s is no factor of a linear layer that this model can train; check "
                           "{model}, or merge the adapter into it first",
                           own->name);
        const cs_shape *shape = &wanted->tensors[index].shape;
        if (!cs_shape_equal(&own->shape, shape) || !cs_dtype_is_castable(own->dtype[CS_WORKING]))
            return cs_fail(CS_REFUSED,
                           "%s is %s %s, but this model needs floats in the shape %s; give {model} "
                           "the one that the adapter was trained on",
                           own->name, cs_dtype_name(own->dtype[CS_WORKING]),
                           cs_shape_label(&own->shape).text, cs_shape_label(shape).text);
        if (resumes && own->dtype[CS_EXP_AVG] == CS_NO_DTYPE)
            return cs_fail(CS_DAMAGED, "%s has no optimizer state", own->name);
    }
    for (size_t i = 0; i < wanted->count; i++)
        if (!cs_catalog_find(found, wanted->tensors[i].name, &index))
            return cs_fail(CS_REFUSED,
                           "it lacks %s; every layer of {model} must have the same factors",
                           wanted->tensors[i].name);
    return CS_OK;
}

cs_status cs_trainer_check_adapter(const cs_trainer *trainer) {
    const char *path = trainer->adapter.factors.text;
    if (!*path)
        return CS_OK;
    cs_context quiet = trainer->group->context;
    quiet.note = NULL;
    cs_checkpoint *adapter;
    CS_TRY(cs_open(&adapter, path, NULL, &quiet));
    cs_status status = check_factors(&adapter->contents.catalog, &trainer->network.factors,
                                     trainer->origin.resumes);
    cs_close(adapter);
    return cs_blame(status, "%s", path);
}

/* The factors are loaded by their index, so this checks again what is really read. */
static cs_status configure(cs_shard_hooks *hooks, cs_plan_options *plan,
                           const cs_checkpoint *source) {
    cs_trainer *self = (cs_trainer *)hooks;
    plan->dtype = self->setup.strategy.precision;
    return cs_blame(
        check_factors(&source->contents.catalog, &self->network.factors, self->origin.resumes),
        "%s", source->contents.path);
}

static cs_status reserve(cs_shard_hooks *hooks, cs_shard *shard) {
    shard->budget = ((cs_trainer *)hooks)->placement.streaming;
    return CS_OK;
}

static cs_status load_factors(cs_shard **loaded, cs_trainer *self) {
    bool resumes = self->origin.resumes;
    self->hooks.training = resumes ? CS_TRAIN_ON : CS_TRAIN_AFRESH;
    self->hooks.configure = configure;
    self->hooks.reserve = reserve;
    /* Only rank 0 has looked for an adapter on the Hub. */
    cs_load_options loading = {.plan = {.goal = CS_DISTRIBUTE, .mesh = self->network.mesh},
                               .root_reads = !resumes};
    cs_report report;
    return cs_origin_advise(cs_shard_load_for(&self->hooks, loaded, &report, self->group,
                                              self->adapter.factors.text, &loading),
                            &self->origin);
}

/* ---- The shard that is saved ---- */

static cs_status take_side_file(cs_plan *plan, const cs_plan *from, const char *name) {
    const char *path = cs_side_files_find(&from->side_files, name); /* only rank 0 knows it */
    CS_TRY(cs_names_add(&plan->target.side_files, name));
    return path ? cs_side_files_put(&plan->side_files, name, path) : CS_OK;
}

/* The adapter that a run starts from, if there is one, brings its tokenizer and template. Beside
 * an adapter, a model's config makes loaders look for the model's weights, and its card would be
 * untrue. */
static cs_status take_side_files(cs_trainer *self, cs_plan *plan, const cs_plan *from,
                                 const cs_plan *start) {
    for (size_t i = 0; start && i < start->target.side_files.count; i++)
        if (cs_adapter_may_replace(start->target.side_files.items[i]))
            CS_TRY(take_side_file(plan, start, start->target.side_files.items[i]));
    bool has_tokenizer = plan->target.side_files.count > 0;
    for (size_t i = 0; i < from->target.side_files.count; i++) {
        const char *name = from->target.side_files.items[i];
        if (!cs_is_among(name, CS_WORDS(CS_CONFIG_NAME, CS_LORA_CONFIG_NAME, "README.md")) &&
            !(has_tokenizer && cs_adapter_may_replace(name)))
            CS_TRY(take_side_file(plan, from, name));
    }
    CS_TRY(cs_names_add(&plan->target.side_files, CS_LORA_CONFIG_NAME));
    CS_SCOPED(cs_text) config = {0};
    CS_TRY(cs_lora_write_config(&config, &self->network.lora, &self->network.model,
                                cs_run_record_get(&self->progress.run, CS_RUN_BASE)));
    self->adapter_config.mode = DEFFILEMODE;
    CS_TRY(cs_unpacked_add(&self->adapter_config, CS_LORA_CONFIG_NAME, config.length));
    CS_TRY(cs_unpacked_append(&self->adapter_config, config.data, config.length));
    return cs_unpacked_list(&plan->side_files, &self->adapter_config);
}

/* It takes its side files from `loaded`, which may hold them open, and so must outlive it. */
static cs_status make_shard(cs_trainer *self, const cs_shard *loaded, const cs_plan *start) {
    const cs_catalog *factors = &self->network.factors;
    CS_TRY(CS_NEW(self->shard, 1));
    *self->shard = (cs_shard){self->group, .budget = loaded->budget, .hooks = &self->hooks};
    CS_TRY(CS_NEW(self->shard->plan, 1));
    cs_plan *plan = self->shard->plan;
    plan->access = loaded->plan->access;
    if (start) {
        plan->access.folder &= start->access.folder;
        plan->access.weights &= start->access.weights;
    }
    plan->target = (cs_catalog){.mesh = factors->mesh,
                                .layout = factors->layout,
                                .family = factors->family,
                                .stem = factors->stem};
    for (size_t i = 0; i < factors->count; i++)
        CS_TRY(cs_catalog_add(&plan->target, factors->tensors[i].name, &factors->tensors[i]));
    CS_TRY(cs_pairs_add(&plan->target.metadata, "format", "pt"));
    return take_side_files(self, plan, loaded->plan, start);
}

cs_status cs_trainer_start_adapter(cs_trainer *trainer) {
    cs_group *group = trainer->group;
    trainer->loaded = trainer->shard;
    trainer->shard = NULL;
    trainer->by_tensor = trainer->network.by_factor;
    cs_shard *factors = NULL;
    CS_TRY(*trainer->adapter.factors.text ? load_factors(&factors, trainer)
                                          : cs_group_agree(group, draw_factors(trainer)));
    if (factors && trainer->origin.resumes) { /* and so keeps its step's files */
        cs_shard_free(trainer->loaded);
        trainer->loaded = factors;
        factors = NULL;
    }
    cs_status status = make_shard(trainer, trainer->loaded, factors ? factors->plan : NULL);
    cs_shard_free(factors);
    return cs_group_agree(group, status);
}
