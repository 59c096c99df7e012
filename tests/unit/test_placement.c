#include "base/text.h"
#include "support.h"
#include "train/planner/workload.h"

#include <string.h>

static cs_checkpoint *open_random_model(uint64_t *seed) {
    int heads = 2 << random_below(seed, 4);
    cs_label config = cs_label_printf(
        "{\"model_type\":\"gpt2\",\"n_head\":%d,\"n_embd\":%d,\"n_layer\":%d,\"vocab_size\":%d,"
        "\"n_positions\":64}",
        heads, 64 * heads, 1 + (int)random_below(seed, 48), 100 << random_below(seed, 8));
    write_file(scratch_path("config.json").text, config.text, strlen(config.text));
    cs_checkpoint *source;
    assert_ok(cs_open(&source, scratch_folder(), &(cs_open_options){.init.enabled = true}, NULL));
    return source;
}

static cs_candidate random_candidate(uint64_t *seed) {
    cs_mesh mesh = {.dp = 1 + (int)random_below(seed, 3), .tp = 1 + (int)random_below(seed, 2)};
    int64_t offload = 1 + random_below(seed, 4);
    return (cs_candidate){.strategy = {.mesh = mesh,
                                       .zero_stage = 1 + (int)random_below(seed, 3),
                                       .precision = random_below(seed, 2) ? CS_F32 : CS_BF16,
                                       .micro_batch = 1,
                                       .global_batch = mesh.dp * (1 + random_below(seed, 2)),
                                       .seq_len = 4,
                                       .offload = (cs_offload)CS_MIN(offload, CS_OFFLOAD_AUTO),
                                       .offload_dir = random_below(seed, 2) ? "disk" : NULL},
                          .cluster = {.kind = random_below(seed, 2) ? CS_CPU : CS_CUDA,
                                      .local_ranks = mesh.dp * mesh.tp,
                                      .threads = 2,
                                      .streaming = {.threads = 2, .max_memory = 128 * CS_MIB},
                                      .checkpoints = true,
                                      .saves_in_background = random_below(seed, 2)}};
}

static bool fits(cs_workload *workload, cs_candidate *candidate, uint64_t device, uint64_t host) {
    candidate->cluster.device_budget = candidate->strategy.device_memory = device;
    candidate->cluster.host_budget = candidate->strategy.host_memory = host;
    assert_ok(cs_workload_estimate(workload, candidate));
    return candidate->footprint.fits;
}

/* Starts from budgets that leave nothing to spare, where a careless choice would show. */
static void check_more_budget(cs_workload *workload, cs_candidate candidate, uint64_t *seed) {
    bool shares_host = candidate.cluster.kind == CS_CPU && random_below(seed, 2);
    fits(workload, &candidate, !shares_host, 1);
    uint64_t *peak = candidate.footprint.peak;
    uint64_t device = shares_host ? 0 : peak[CS_DEVICE_TIER], host = peak[CS_HOST_TIER];
    cr_assert(fits(workload, &candidate, device, host), "what a refusal asks for is not enough");
    for (int i = 0; i < 8; i++) {
        if (!shares_host && random_below(seed, 2))
            device += (uint64_t)1 << (12 + random_below(seed, 20));
        else
            host += (uint64_t)1 << (12 + random_below(seed, 22));
        cr_assert(fits(workload, &candidate, device, host));
        device = shares_host ? 0 : peak[CS_DEVICE_TIER];
        host = peak[CS_HOST_TIER];
        cr_assert(fits(workload, &candidate, device, host), "the planned peaks are not enough");
    }
}

Test(placement, that_fits_also_fits_more_budget) {
    uint64_t seed = 0;
    for (int model = 0; model < 8; model++) {
        cs_checkpoint *source = open_random_model(&seed);
        cs_workload workload = {0};
        assert_ok(cs_workload_add(&workload, (cs_tenant){.source = source}, &(cs_lora){0}));
        for (int i = 0; i < 8; i++)
            check_more_budget(&workload, random_candidate(&seed), &seed);
        cs_workload_free(&workload);
        cs_close(source);
    }
}
