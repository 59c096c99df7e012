/* Finding what the ranks' machines have, and placing the state within that. */
#include "train/trainer.h"

#include "base/machine.h"
#include "base/memory.h"
#include "train/advice.h"
#include "train/options.h"

/* Of what is free, this share is left to the rest of the machine. */
#define SPARED_SHARE 32

/* What the ranks hold already is part of their footprint, and so of their budgets. */
static cs_status measure_room(cs_trainer *self, uint64_t room[CS_DISK_TIER]) {
    cs_group *group = self->group;
    cs_device_usage usage;
    CS_TRY(cs_group_agree(group, group->device->kernels->measure(group->device, &usage)));
    uint64_t held = cs_process_peak_memory(), host = cs_machine_free_memory();
    CS_TRY(cs_group_sum_local(group, &held));
    /* A GPU's peak includes what other processes hold. */
    room[CS_DEVICE_TIER] =
        usage.free + (group->kind == CS_CPU
                          ? usage.peak
                          : CS_MIN(usage.peak, cs_started_gpu_bytes(group->size)));
    room[CS_HOST_TIER] = host > 0 ? host - host / SPARED_SHARE + held : CS_UNLIMITED;
    return CS_OK;
}

cs_status cs_trainer_survey(cs_trainer *trainer) {
    cs_group *group = trainer->group;
    const cs_strategy *strategy = &trainer->setup.strategy;
    uint64_t ranks = 1, room[CS_DISK_TIER];
    CS_TRY(cs_group_sum_local(group, &ranks));
    int threads = group->threads > 0 ? group->threads : cs_machine_cores((int)ranks);
    cs_device *device = group->device, *host = cs_cpu_device();
    cs_status status = device->kernels->start_math(device, threads);
    if (status == CS_OK && strategy->offload != CS_OFFLOAD_NONE)
        status = host->kernels->start_math(host, threads);
    CS_TRY(cs_group_agree(group, status));
    CS_TRY(measure_room(trainer, room));

    /* All ranks get one placement, so it is made for the worst that any has. */
    enum { RANKS, THREADS, DEVICE_LACK, HOST_LACK, COUNT };
    uint64_t worst[COUNT] = {ranks, (uint64_t)threads, ~room[CS_DEVICE_TIER], ~room[CS_HOST_TIER]};
    CS_TRY(cs_group_max(group, worst, COUNT));
    trainer->site = (cs_site){
        .kind = group->kind,
        .local_ranks = (int)worst[RANKS],
        .threads = (int)worst[THREADS],
        .device_budget = strategy->device_memory ? strategy->device_memory : ~worst[DEVICE_LACK],
        .host_budget = strategy->host_memory ? strategy->host_memory : ~worst[HOST_LACK],
        .streaming = group->caller,
        .checkpoints = cs_checkpoints_at_once(&trainer->options),
        .saves_in_background = trainer->options.save_every > 0};
    return CS_OK;
}

cs_status cs_trainer_place(cs_trainer *trainer, const cs_shard *shard) {
    cs_group *group = trainer->group;
    const cs_strategy *strategy = &trainer->setup.strategy;
    cs_placement *placement = &trainer->placement;
    cs_status status = CS_OK;
    if (group->rank == 0) {
        *placement = cs_place(&trainer->network, cs_shard_catalog(shard), strategy, &trainer->site);
        if (!placement->footprint.fits)
            status =
                cs_refuse_footprint(&placement->footprint, shard->source, strategy, &trainer->site);
    }
    CS_TRY(cs_group_agree_with_root(group, status));
    CS_TRY(cs_group_broadcast(group, placement, sizeof *placement, 0));
    trainer->setup.footprint = placement->footprint;
    return CS_OK;
}
