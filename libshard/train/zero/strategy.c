#include "train/zero/strategy.h"

#include <inttypes.h>

#define USUAL_LENGTH 512
#define MAX_BATCH_TOKENS ((int64_t)1 << 30)

cs_status cs_strategy_check(const cs_strategy *strategy) {
    cs_dtype precision = strategy->precision;
    if (strategy->zero_stage < 0 || strategy->zero_stage > 3)
        return cs_fail(CS_INVALID, "{zero_stage} is 0 to 3");
    if (precision != CS_NO_DTYPE && precision != CS_F32 && precision != CS_BF16 &&
        precision != CS_F16)
        return cs_fail(CS_INVALID, "{precision} is fp32, bf16 or fp16");
    if (strategy->zero_stage == 0 && strategy->offload != CS_OFFLOAD_NONE)
        return cs_fail(CS_INVALID,
                       "{offload} moves shards, and {zero_stage} 0 has none; use stage 1, 2 or 3");
    if (strategy->micro_batch < 1 || strategy->global_batch < 0 || strategy->seq_len < 0)
        return cs_fail(CS_INVALID, "{global_batch}, {micro_batch} and {seq_len} are at least 1");
    return CS_OK;
}

bool cs_strategy_yield_batch(cs_strategy *strategy, const cs_train_state *saved) {
    int64_t batch = strategy->global_batch, dp = cs_batch_ranks(strategy->mesh);
    if (!saved || batch != saved->global_batch || !cs_run_record_get(&saved->run, CS_DEFAULT_BATCH))
        return batch == 0;
    if (batch % dp != 0 || batch / dp % CS_MAX(strategy->micro_batch, 1) != 0)
        strategy->global_batch = 0;
    return true;
}

cs_status cs_strategy_settle(cs_strategy *strategy, const cs_network *network) {
    const cs_architecture *architecture = &network->architecture;
    CS_TRY(cs_strategy_check(strategy));
    if (strategy->seq_len == 0)
        strategy->seq_len = CS_MIN(architecture->length, USUAL_LENGTH);
    if (architecture->rope.kind == CS_NO_ROPE && strategy->seq_len > architecture->length)
        return cs_fail(CS_INVALID,
                       "{seq_len} %" PRId64 " is more than the model's %" PRId64 " positions",
                       strategy->seq_len, architecture->length);
    int64_t most = MAX_BATCH_TOKENS / strategy->seq_len;
    int ranks = cs_batch_ranks(strategy->mesh), stages = cs_axis_size(strategy->mesh, CS_PP);
    if (strategy->global_batch > most || strategy->micro_batch > most / ranks / stages)
        return cs_fail(CS_INVALID, "a batch can have at most %s tokens",
                       cs_count_label(MAX_BATCH_TOKENS).text);
    int64_t grain = strategy->micro_batch * ranks;
    if (strategy->global_batch == 0)
        strategy->global_batch = grain * stages; /* enough to fill a pipeline */
    if (strategy->global_batch % grain != 0)
        return cs_fail(CS_INVALID,
                       "{global_batch} %" PRId64 " does not divide over the mesh %s with "
                       "{micro_batch} %" PRId64 "; use a multiple of %" PRId64 ", such as %" PRId64,
                       strategy->global_batch, cs_mesh_label(strategy->mesh).text,
                       strategy->micro_batch, grain,
                       CS_CEIL_DIV(strategy->global_batch, grain) * grain);
    return CS_OK;
}

/* The first stage that shards each part. */
static int sharding_stage(cs_part part) {
    return part == CS_WORKING ? 3 : part == CS_GRADIENT ? 2 : 1;
}

cs_state_size cs_state_size_of(const cs_network *network) {
    int dp = network->mesh.dp;
    return (cs_state_size){.shard = network->shard_size,
                           .whole = network->shard_size * dp,
                           .layer = network->units[1].size / dp,
                           .pair = cs_network_largest_pair(network, false),
                           .sharers = dp,
                           .factors = {network->factor_size, network->factor_size * dp,
                                       cs_network_largest_pair(network, true)}};
}

cs_policy cs_policy_choose(cs_state_size size, const cs_strategy *strategy, bool offloads) {
    cs_policy policy = {0};
    for (cs_part part = 0; part < CS_PART_COUNT; part++) {
        policy.dtype[part] = part == CS_WORKING ? strategy->precision : CS_F32;
        policy.storage[part] = part;
        policy.is_whole[part] =
            strategy->zero_stage < sharding_stage(part) || (size.sharers == 1 && !offloads);
    }
    if (strategy->precision == CS_F32) {
        policy.storage[CS_MASTER] = CS_WORKING;
    } else if (!policy.is_whole[CS_WORKING] && cs_passes_per_step(strategy) == 1) {
        /* A shard of a weight is not read again between its backward and the update, which casts it
         * anew. bf16 has fp32's range, so the same steps overflow as with gradients of their own.
         */
        policy.storage[CS_GRADIENT] = CS_WORKING;
        policy.dtype[CS_GRADIENT] = CS_BF16;
    }

    bool has_factors = size.factors.shard > 0;
    for (cs_part part = 0; part < CS_PART_COUNT; part++) {
        bool of_all = part == CS_WORKING || !has_factors;
        size_t shard = cs_dtype_bytes(policy.dtype[part], of_all ? size.shard : size.factors.shard);
        size_t whole = cs_dtype_bytes(policy.dtype[part], of_all ? size.whole : size.factors.whole);
        if (policy.storage[part] != part || (size.is_frozen && part != CS_WORKING))
            continue;
        policy.whole[part] = policy.is_whole[part] ? whole : 0;
        policy.shards[part] = policy.is_whole[part] && !offloads ? 0 : shard;
    }
    if (!policy.is_whole[CS_WORKING])
        policy.weight_buffer = cs_dtype_bytes(strategy->precision, size.pair);
    if (!policy.is_whole[CS_GRADIENT] && !size.is_frozen)
        policy.gradient_buffer =
            cs_dtype_bytes(CS_F32, has_factors ? size.factors.pair : size.pair);
    return policy;
}
