#include "train/model/batch.h"

enum { ID_ARRAYS = 3 }; /* inputs, targets and positions */

static size_t token_count(const cs_strategy *strategy) {
    return (size_t)(strategy->global_batch * strategy->seq_len);
}

size_t cs_batch_bytes(const cs_strategy *strategy) {
    size_t tokens = token_count(strategy);
    return ID_ARRAYS * tokens * sizeof(int32_t) +
           tokens / (size_t)strategy->mesh.dp * sizeof(float);
}

cs_status cs_batch_create(cs_batch *batch, cs_group *group, const cs_strategy *strategy) {
    void *memory;
    CS_TRY(group->device->kernels->alloc_pinned(group->device, &memory, cs_batch_bytes(strategy)));
    *batch = (cs_batch){group, strategy, .inputs = memory};
    batch->targets = batch->inputs + token_count(strategy);
    batch->positions = batch->targets + token_count(strategy);
    batch->losses = (float *)(batch->positions + token_count(strategy));
    return CS_OK;
}

void cs_batch_free(cs_batch *batch) {
    if (batch->group)
        batch->group->device->kernels->free_pinned(batch->group->device, batch->inputs);
}

static cs_status read_samples(cs_batch *batch, cs_dataset *dataset, int64_t position,
                              int64_t count) {
    int64_t length = batch->strategy->seq_len;
    batch->real = 0;
    for (int64_t i = 0; i < count; i++) {
        cs_sample sample = {batch->inputs + i * length, batch->targets + i * length,
                            batch->positions + i * length, 0};
        CS_TRY(cs_dataset_read(&sample, dataset, position + i));
        batch->real += sample.length;
    }
    for (size_t i = (size_t)(count * length); i < token_count(batch->strategy); i++) {
        batch->inputs[i] = batch->positions[i] = 0;
        batch->targets[i] = CS_NO_TARGET;
    }
    return CS_OK;
}

cs_status cs_batch_fill(cs_batch *batch, cs_dataset *dataset, int64_t position, int64_t count) {
    cs_group *group = batch->group;
    size_t tokens = token_count(batch->strategy);
    CS_TRY(cs_group_agree_with_root(
        group, group->rank == 0 ? read_samples(batch, dataset, position, count) : CS_OK));
    CS_TRY(cs_group_broadcast(group, batch->inputs, ID_ARRAYS * tokens * sizeof *batch->inputs, 0));
    CS_TRY(cs_group_broadcast(group, &batch->real, sizeof batch->real, 0));
    batch->counted = 0;
    for (size_t i = 0; i < tokens; i++)
        batch->counted += batch->targets[i] != CS_NO_TARGET;
    return CS_OK;
}

int64_t cs_batch_offset(const cs_batch *batch, int64_t pass) {
    const cs_strategy *strategy = batch->strategy;
    int64_t number = pass * strategy->mesh.dp + batch->group->rank / strategy->mesh.tp;
    return number * strategy->micro_batch * strategy->seq_len;
}

cs_status cs_batch_upload(const cs_batch *batch, const cs_activations *memory, int64_t pass) {
    cs_device *device = batch->group->device;
    int64_t offset = cs_batch_offset(batch, pass);
    size_t size = (size_t)memory->tokens * sizeof *batch->inputs;
    CS_TRY(device->kernels->upload(device, memory->inputs, batch->inputs + offset, size));
    CS_TRY(device->kernels->upload(device, memory->positions, batch->positions + offset, size));
    return device->kernels->upload(device, memory->targets, batch->targets + offset, size);
}

cs_status cs_batch_download_losses(cs_batch *batch, const cs_activations *memory, int64_t pass) {
    cs_device *device = batch->group->device;
    return device->kernels->download(device, batch->losses + pass * memory->tokens, memory->losses,
                                     (size_t)memory->tokens * sizeof *batch->losses);
}

double cs_batch_loss(const cs_batch *batch, int64_t passes) {
    const cs_strategy *strategy = batch->strategy;
    double sum = 0;
    if (batch->group->rank % strategy->mesh.tp == 0)
        for (int64_t i = 0; i < passes * strategy->micro_batch * strategy->seq_len; i++)
            sum += batch->losses[i];
    return sum;
}
