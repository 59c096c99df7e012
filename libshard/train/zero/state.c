#include "train/zero/state.h"

#include "base/memory.h"

#include <assert.h>

/* Left to the libraries, which may take more in later steps. */
#define DEVICE_MARGIN (256 * CS_MIB)

static cs_status allocate_zeroed(cs_device *device, void **memory, size_t size) {
    if (size == 0)
        return CS_OK;
    CS_TRY(device->kernels->alloc(device, memory, size));
    return device->kernels->zero(device, *memory, size);
}

static cs_status create_chunks(cs_state *state, const char *folder, double timeout) {
    const cs_paging *paging = &state->paging;
    cs_chunk_layout layout = {
        .size = paging->chunk_size,
        .cache = {cs_warm_up_cache(paging), paging->cache[CS_HOST_TIER]},
        .prefetch = {paging->prefetch[CS_DEVICE_TIER], paging->prefetch[CS_HOST_TIER]},
        .folder = folder,
        .timeout = timeout};
    for (cs_part part = 0; part < CS_PART_COUNT; part++) {
        state->first_chunk[part] = layout.count;
        layout.count += paging->chunks[part];
    }
    cs_tier *homes;
    CS_TRY(CS_NEW(homes, layout.count));
    for (cs_part part = 0; part < CS_PART_COUNT; part++)
        for (int i = 0; i < paging->chunks[part]; i++)
            homes[state->first_chunk[part] + i] =
                i < paging->pinned[part] ? CS_DEVICE_TIER : paging->home;
    layout.homes = homes;
    cs_status status = cs_chunks_create(&state->chunks, state->device, &layout);
    free(homes);
    return status;
}

cs_status cs_state_allocate(cs_state *state, cs_device *device, const cs_network *network,
                            const cs_strategy *strategy, const cs_paging *paging, double timeout) {
    bool offloads = paging->chunk_size > 0;
    *state =
        (cs_state){device, network, cs_policy_choose(cs_state_size_of(network), strategy, offloads),
                   .paging = *paging};
    for (cs_part part = 0; part < CS_PART_COUNT; part++) {
        CS_TRY(allocate_zeroed(device, &state->whole[part], state->policy.whole[part]));
        if (!offloads)
            CS_TRY(allocate_zeroed(device, &state->shards[part], state->policy.shards[part]));
    }
    return offloads ? create_chunks(state, strategy->offload_dir, timeout) : CS_OK;
}

void cs_state_free(cs_state *state) {
    cs_chunks_free(state->chunks);
    for (cs_part part = 0; state->device && part < CS_PART_COUNT; part++) {
        state->device->kernels->free(state->device, state->whole[part]);
        state->device->kernels->free(state->device, state->shards[part]);
    }
}

void *cs_state_whole(const cs_state *state, cs_part part, const cs_parameter *parameter) {
    return (char *)state->whole[state->policy.storage[part]] +
           cs_dtype_bytes(state->policy.dtype[part], parameter->offset * state->network->mesh.dp);
}

/* In bytes, among the part's shards. */
static size_t offset_of(const cs_state *state, cs_part part, const cs_parameter *parameter,
                        int64_t element) {
    return cs_dtype_bytes(state->policy.dtype[part],
                          parameter->offset + element - parameter->own.begin);
}

cs_status cs_state_acquire(cs_span *span, cs_state *state, cs_access access,
                           const cs_parameter *parameter, cs_range range) {
    assert(access.tier == CS_DEVICE_TIER || state->chunks);
    cs_part part = access.part, storage = state->policy.storage[part];
    size_t width = cs_dtype_bytes(state->policy.dtype[part], 1);
    *span = (cs_span){.count = cs_range_length(range), .tier = access.tier};
    if (state->policy.shards[storage] == 0) {
        span->data = (char *)cs_state_whole(state, part, parameter) + (size_t)range.begin * width;
        return CS_OK;
    }
    assert(parameter->own.begin <= range.begin && range.end <= parameter->own.end);
    size_t offset = offset_of(state, part, parameter, range.begin), size = state->paging.chunk_size;
    void *start = state->shards[storage];
    if (state->chunks) {
        span->chunk = state->first_chunk[storage] + (int)(offset / size);
        offset %= size;
        span->count = CS_MIN(span->count, (int64_t)((size - offset) / width));
        CS_TRY(cs_chunks_acquire(&start, state->chunks, span->chunk, access.tier, access.modifies));
    }
    span->data = (char *)start + offset;
    return CS_OK;
}

cs_status cs_state_release(cs_state *state, const cs_span *span) {
    return state->chunks ? cs_chunks_release(state->chunks, span->chunk, span->tier) : CS_OK;
}

cs_tier cs_state_update_tier(const cs_state *state, const cs_parameter *parameter,
                             int64_t element) {
    size_t pinned = (size_t)state->paging.pinned[CS_EXP_AVG] * state->paging.chunk_size;
    return state->chunks && offset_of(state, CS_EXP_AVG, parameter, element) >= pinned
               ? CS_HOST_TIER
               : CS_DEVICE_TIER;
}

void cs_state_discard(cs_state *state, int *discarded, cs_part part, const cs_parameter *parameter,
                      int64_t element) {
    if (!state->chunks)
        return;
    int end = state->paging.chunks[part];
    if (parameter && end > 0)
        end = (int)(offset_of(state, part, parameter, element) / state->paging.chunk_size);
    for (; *discarded < end; ++*discarded)
        cs_chunks_discard(state->chunks, state->first_chunk[part] + *discarded);
}

cs_status cs_state_begin_step(cs_state *state) {
    return state->chunks ? cs_chunks_begin_step(state->chunks) : CS_OK;
}

cs_status cs_state_end_step(cs_state *state, bool updated) {
    if (!state->chunks)
        return CS_OK;
    CS_TRY(cs_chunks_end_step(state->chunks, updated));
    const cs_paging *paging = &state->paging;
    uint64_t planned = (uint64_t)(paging->cache[CS_DEVICE_TIER] - cs_warm_up_cache(paging));
    if (!updated || planned == 0 || state->has_grown)
        return CS_OK;
    state->has_grown = true;
    cs_device_usage usage;
    CS_TRY(state->device->kernels->measure(state->device, &usage));
    uint64_t room = (usage.free - CS_MIN(usage.free, DEVICE_MARGIN)) / paging->chunk_size;
    return cs_chunks_grow(state->chunks, (int)CS_MIN(planned, room));
}
