/* Before it trains on a GPU, the trainer compares the kernels with the CPU's at its own model's
 * shape. A driver, a compiler or a GPU that gets one wrong would otherwise spoil a run unseen. */
#include "train/trainer.h"

#include "ranks/check/kernels.h"

static cs_model_shape shape_of(const cs_network *network, const cs_strategy *strategy) {
    const cs_architecture *architecture = &network->architecture;
    const cs_unit *layer = &network->units[1];
    bool windowed = false;
    for (int64_t number = 0; number < network->model.layers; number++)
        windowed |= architecture->windowed[number];
    return (cs_model_shape){.dtype = strategy->precision,
                            .length = strategy->seq_len,
                            .hidden = network->model.hidden,
                            .mlp = network->mlp,
                            .vocab = network->vocab,
                            .head_size = network->model.head_size,
                            .group = network->heads / network->kv_heads,
                            .window = windowed ? architecture->window : 0,
                            .nonlinearity = architecture->nonlinearity,
                            .gated = cs_unit_weight(layer, CS_GATE) != NULL,
                            .rms_norm = architecture->rms_norm,
                            .norms_heads = cs_unit_weight(layer, CS_QUERY_NORM) != NULL,
                            .rope = architecture->rope.kind != CS_NO_ROPE};
}

static cs_status stop_on_difference(void *user, const cs_comparison *comparison) {
    (void)user;
    if (cs_comparison_passes(comparison))
        return CS_OK;
    char finding[CS_MESSAGE_SIZE / 2];
    cs_comparison_describe(finding, sizeof finding, comparison);
    return cs_fail(CS_SYSTEM,
                   "the GPU computes wrongly, so no step was taken: %s; run `coloshard doctor` for "
                   "a full report, and train on another GPU or with --device cpu",
                   finding);
}

cs_status cs_trainer_check_gpu(const cs_trainer *trainer) {
    cs_device *device = trainer->group->device;
    cs_model_shape shape = shape_of(&trainer->network, &trainer->setup.strategy);
    CS_TRY(cs_compare_loading(device, stop_on_difference, NULL));
    return cs_compare_math(device, &shape, stop_on_difference, NULL);
}
