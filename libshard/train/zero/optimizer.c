#include "train/zero/optimizer.h"

#include "base/memory.h"
#include "cpu/paths.h"

#include <math.h>

#define GROWTH_INTERVAL 2000
#define MAX_LOSS_SCALE 0x1p64
#define CLIP_EPSILON 1e-6

int64_t cs_warmup_steps(const cs_optimizer_options *options, int64_t steps) {
    return options->warmup > 0 ? options->warmup
                               : (int64_t)ceil((double)steps * options->warmup_share);
}

double cs_learning_rate(const cs_optimizer_options *options, int64_t updates, int64_t steps) {
    int64_t warmup = cs_warmup_steps(options, steps);
    if (updates < warmup)
        return options->lr * (double)updates / (double)warmup;
    double done = (double)(updates - warmup) / (double)CS_MAX(steps - warmup, 1);
    double fall = options->lr - options->min_lr;
    switch (options->schedule) {
    case CS_LINEAR: return options->min_lr + fall * fmax(1 - done, 0);
    case CS_COSINE: return options->min_lr + fall * 0.5 * (1 + cos(M_PI * done));
    default: return options->lr;
    }
}

bool cs_rescale_loss(cs_train_state *progress, bool overflowed) {
    if (overflowed && progress->loss_scale <= 1)
        return false;
    progress->clean_steps = overflowed ? 0 : (progress->clean_steps + 1) % GROWTH_INTERVAL;
    if (progress->clean_steps == 0)
        progress->loss_scale = fmin(progress->loss_scale * (overflowed ? 0.5 : 2), MAX_LOSS_SCALE);
    return true;
}

static cs_range updated_range(const cs_state *state, const cs_parameter *parameter) {
    bool sharded = state->policy.shards[CS_EXP_AVG] > 0;
    return sharded ? parameter->own : (cs_range){0, parameter->rows * parameter->columns};
}

/* Updates as much of the start of `*left` as is contiguous in every part, on the tier where its
 * moments live, and takes that off `*left`. Without `step`, only casts the weights from the
 * masters. */
static cs_status update_span(cs_state *state, const cs_parameter *parameter, cs_range *left,
                             cs_adamw *step) {
    const cs_policy *policy = &state->policy;
    cs_tier tier = cs_state_update_tier(state, parameter, left->begin);
    cs_device *device = tier == CS_DEVICE_TIER ? state->device : cs_cpu_device();
    cs_span spans[CS_PART_COUNT];
    cs_part parts = step ? CS_PART_COUNT : CS_MASTER + 1;
    int64_t count = cs_range_length(*left);
    for (cs_part part = 0; part < parts; part++) {
        cs_access access = {part, tier, step ? part != CS_GRADIENT : part == CS_WORKING};
        CS_TRY(cs_state_acquire(&spans[part], state, access, parameter, *left));
        count = CS_MIN(count, spans[part].count);
    }
    if (step) {
        step->count = count;
        step->master = spans[CS_MASTER].data;
        step->exp_avg = spans[CS_EXP_AVG].data;
        step->exp_avg_sq = spans[CS_EXP_AVG_SQ].data;
        step->gradient = spans[CS_GRADIENT].data;
        step->working = policy->storage[CS_MASTER] == CS_MASTER ? spans[CS_WORKING].data : NULL;
        CS_TRY(device->math->adamw(device, step));
    } else {
        CS_TRY(device->math->accumulate(device, spans[CS_WORKING].data, policy->dtype[CS_WORKING],
                                        spans[CS_MASTER].data, count, false));
    }
    for (cs_part part = 0; part < parts; part++)
        CS_TRY(cs_state_release(state, &spans[part]));
    left->begin += count;
    return CS_OK;
}

/* With offload, chunks whose values are about to be overwritten, or have been used up, are
 * discarded so that they are never moved. */
static cs_status update_all(cs_state *state, cs_adamw *step, float shrink) {
    const cs_network *network = state->network;
    const cs_policy *policy = &state->policy;
    int weights_discarded = 0, gradients_discarded = 0;
    if (policy->storage[CS_MASTER] != CS_WORKING && network->lora.rank == 0 &&
        (!step || policy->storage[CS_GRADIENT] != CS_WORKING))
        cs_state_discard(state, &weights_discarded, CS_WORKING, NULL, 0);
    for (size_t i = 0; i < network->parameter_count; i++) {
        const cs_parameter *parameter = &network->parameters[i];
        if (parameter->is_base ||
            (parameter->is_frozen && policy->storage[CS_MASTER] == CS_WORKING))
            continue; /* there are no other working weights to cast anew */
        if (step)
            step->shrink = parameter->decays ? shrink : 1;
        for (cs_range left = updated_range(state, parameter); left.begin < left.end;) {
            cs_state_discard(state, &gradients_discarded, CS_GRADIENT, parameter, left.begin);
            CS_TRY(update_span(state, parameter, &left, parameter->is_frozen ? NULL : step));
        }
    }
    cs_state_discard(state, &gradients_discarded, CS_GRADIENT, NULL, 0);
    return CS_OK;
}

cs_status cs_optimizer_update(cs_state *state, const cs_optimizer_options *options,
                              const cs_update *update) {
    double clipped = options->clip > 0 ? fmin(options->clip / (update->norm + CLIP_EPSILON), 1) : 1;
    double number = (double)update->number;
    cs_adamw step = {
        .gradient_dtype = state->policy.dtype[CS_GRADIENT],
        .working_dtype = state->policy.dtype[CS_WORKING],
        .gradient_scale = (float)(clipped / update->loss_scale),
        .rate1 = (float)(1 - options->betas[0]),
        .beta2 = (float)options->betas[1],
        .rate2 = (float)(1 - options->betas[1]),
        .step_size = (float)(update->lr / (1 - pow(options->betas[0], number))),
        .root_correction2 = (float)sqrt(1 - pow(options->betas[1], number)),
        .epsilon = (float)options->eps,
    };
    return update_all(state, &step, (float)(1 - update->lr * options->weight_decay));
}

cs_status cs_optimizer_skip(cs_state *state) {
    cs_state_discard(state, &(int){0}, CS_GRADIENT, NULL, 0);
    return state->policy.storage[CS_GRADIENT] == CS_WORKING ? update_all(state, NULL, 1) : CS_OK;
}
