#include "train/offload/pager.h"

#include "base/clock.h"
#include "base/memory.h"

#include <string.h>

/* In place of a status, when fetching ahead would wait or do harm. What is done so far stands. */
#define NOT_NOW CS_CANCELLED
/* In place of a distance, for a chunk that is needed this moment. */
#define NOW (-1)
#define MAX_LOOK_AHEAD 4096

static cs_status bring(cs_chunks *self, int number, cs_tier tier, int32_t distance);

void cs_pager_drop(cs_chunk *chunk, cs_tier tier) {
    chunk->is_valid[tier] = false;
    if (tier == chunk->home || tier == CS_DISK_TIER || !chunk->slots[tier])
        return;
    chunk->slots[tier]->chunk = CS_NO_CHUNK;
    chunk->slots[tier] = NULL;
}

/* ---- Transfers ---- */

static bool is_idle(const cs_chunks *self, const cs_chunk_slot *slot) {
    return slot->request == 0 || cs_swap_is_done(self->swap, slot->request);
}

static cs_status await_disk(cs_chunks *self, const cs_chunk_slot *slot, int32_t distance) {
    if (is_idle(self, slot))
        return CS_OK;
    if (distance != NOW)
        return NOT_NOW;
    double start = cs_now();
    cs_status status = cs_swap_wait(self->swap, slot->request);
    self->disk_wait += cs_now() - start;
    return status;
}

static cs_status copy_across(cs_chunks *self, const cs_chunk *chunk, cs_tier to, int32_t distance) {
    const cs_chunk_slot *device = chunk->slots[CS_DEVICE_TIER], *host = chunk->slots[CS_HOST_TIER];
    cs_device *queue = self->queues[to];
    const cs_kernels *kernels = queue->kernels;
    CS_TRY(await_disk(self, host, distance));
    CS_TRY(kernels->wait_event(queue, device->event));
    CS_TRY(kernels->wait_event(queue, host->event));
    CS_TRY(to == CS_DEVICE_TIER ? kernels->upload(queue, device->data, host->data, self->size)
                                : kernels->download(queue, host->data, device->data, self->size));
    CS_TRY(kernels->record(queue, device->event));
    return kernels->record(queue, host->event);
}

/* A slot may have a write and then a read outstanding, since the disk keeps their order. */
static cs_status use_disk(cs_chunks *self, cs_chunk *chunk, cs_tier to, int32_t distance) {
    cs_chunk_slot *slot = chunk->slots[CS_HOST_TIER];
    if (to == CS_DISK_TIER)
        CS_TRY(await_disk(self, slot, distance));
    else
        CS_TRY(await_disk(self, &(cs_chunk_slot){.request = slot->last_read}, distance));
    CS_TRY(self->device->kernels->finish_event(self->device, slot->event));
    if (to == CS_DISK_TIER)
        slot->request = cs_swap_write(self->swap, slot->data, chunk->place);
    else
        slot->request = slot->last_read = cs_swap_read(self->swap, slot->data, chunk->place);
    chunk->is_valid[to] = true;
    return CS_OK;
}

static cs_status fill_with_zeros(cs_chunks *self, const cs_chunk_slot *slot, cs_tier tier,
                                 int32_t distance) {
    const cs_kernels *kernels = self->device->kernels;
    if (tier == CS_HOST_TIER) {
        CS_TRY(await_disk(self, slot, distance));
        CS_TRY(kernels->finish_event(self->device, slot->event));
        memset(slot->data, 0, self->size);
        return CS_OK;
    }
    cs_device *queue = self->queues[tier];
    CS_TRY(kernels->wait_event(queue, slot->event));
    CS_TRY(kernels->zero(queue, slot->data, self->size));
    return kernels->record(queue, slot->event);
}

/* ---- Making room ---- */

static bool is_only_copy(const cs_chunk *chunk, cs_tier tier) {
    int copies = 0;
    for (cs_tier other = 0; other < CS_TIER_COUNT; other++)
        copies += chunk->is_valid[other];
    return chunk->is_valid[tier] && copies == 1;
}

/* How many uses from now the slot's chunk is needed on this tier; the largest is the best victim. A
 * chunk whose next use can do without this copy ranks above all that are needed. */
static int64_t reuse_distance(const cs_chunks *self, const cs_chunk_slot *slot, cs_tier tier) {
    if (slot->chunk == CS_NO_CHUNK)
        return INT64_MAX;
    const cs_chunk *chunk = &self->chunks[slot->chunk];
    if (chunk->references > 0)
        return NOW;
    if (!self->trace.is_following)
        return (int64_t)(self->clock - chunk->last_use);
    int32_t distance = cs_trace_distance(&self->trace, slot->chunk);
    if (distance == CS_NEVER)
        return CS_NEVER;
    cs_tier wanted = cs_trace_ahead(&self->trace, distance)->tier;
    bool is_spare = wanted != tier && (tier == CS_DEVICE_TIER || chunk->is_valid[CS_DEVICE_TIER]);
    return is_spare ? (int64_t)CS_NEVER + distance : distance;
}

typedef bool slot_filter(const cs_chunks *self, const cs_chunk_slot *slot);

/* Counts the cache's slots that pass the filter and whose reuse distance is above `least`, and
 * returns the one with the largest. */
static cs_chunk_slot *scan_cache(int *count, const cs_chunks *self, cs_tier tier,
                                 slot_filter *filter, int64_t least) {
    cs_chunk_slot *best = NULL;
    int64_t longest = least;
    *count = 0;
    for (size_t p = 0; p < CS_LENGTH(self->pools[tier]); p++) {
        const cs_slot_pool *pool = &self->pools[tier][p];
        for (int i = pool->homes; i < pool->count; i++) {
            int64_t time = reuse_distance(self, &pool->slots[i], tier);
            if (time <= least || (filter && !filter(self, &pool->slots[i])))
                continue;
            ++*count;
            if (time > longest) {
                longest = time;
                best = &pool->slots[i];
            }
        }
    }
    return best;
}

static bool needs_writing(const cs_chunks *self, const cs_chunk_slot *slot) {
    return slot->chunk != CS_NO_CHUNK && is_only_copy(&self->chunks[slot->chunk], CS_HOST_TIER);
}

static bool is_ready_for_reuse(const cs_chunks *self, const cs_chunk_slot *slot) {
    return !needs_writing(self, slot) && is_idle(self, slot);
}

/* From the device to the host, or from the host to the chunk's home. */
static cs_status write_back(cs_chunks *self, int number, cs_tier from, int32_t distance) {
    cs_chunk *chunk = &self->chunks[number];
    if (from == CS_HOST_TIER && chunk->home == CS_DISK_TIER)
        return use_disk(self, chunk, CS_DISK_TIER, distance);
    return bring(self, number, from == CS_HOST_TIER ? CS_DEVICE_TIER : CS_HOST_TIER, distance);
}

/* On the host, a clean and idle slot is preferred to a better one that the disk still has to write,
 * unless many are better. So a slow write holds nothing up. */
static cs_chunk_slot *choose_victim(const cs_chunks *self, cs_tier tier, int32_t distance) {
    int count, better;
    cs_chunk_slot *ready =
        tier == CS_HOST_TIER ? scan_cache(&count, self, tier, is_ready_for_reuse, distance) : NULL;
    cs_chunk_slot *best =
        scan_cache(&better, self, tier, NULL, ready ? reuse_distance(self, ready, tier) : distance);
    return ready && (!best || better <= self->prefetch[tier] / 2) ? ready : best;
}

static cs_status claim_slot(cs_chunks *self, int number, cs_tier tier, int32_t distance) {
    cs_chunk_slot *slot = choose_victim(self, tier, distance);
    if (!slot)
        return distance != NOW ? NOT_NOW : cs_fail(CS_INVALID, "every slot for chunks is held");
    if (slot->chunk != CS_NO_CHUNK) {
        cs_chunk *evicted = &self->chunks[slot->chunk];
        if (is_only_copy(evicted, tier))
            CS_TRY(write_back(self, slot->chunk, tier, distance));
        cs_pager_drop(evicted, tier);
    }
    slot->chunk = number;
    self->chunks[number].slots[tier] = slot;
    return CS_OK;
}

/* ---- Fetching ---- */

static bool is_zeros(const cs_chunk *chunk) {
    return !chunk->is_valid[CS_DEVICE_TIER] && !chunk->is_valid[CS_HOST_TIER] &&
           !chunk->is_valid[CS_DISK_TIER];
}

static cs_status bring_held(cs_chunks *self, int number, cs_tier tier, int32_t distance) {
    cs_chunk *chunk = &self->chunks[number];
    if (tier == CS_DEVICE_TIER && !is_zeros(chunk)) {
        CS_TRY(bring(self, number, CS_HOST_TIER, distance));
        CS_TRY(await_disk(self, chunk->slots[CS_HOST_TIER], distance));
    }
    if (!chunk->slots[tier])
        CS_TRY(claim_slot(self, number, tier, distance));
    if (is_zeros(chunk))
        return fill_with_zeros(self, chunk->slots[tier], tier, distance);
    if (tier == CS_DEVICE_TIER || chunk->is_valid[CS_DEVICE_TIER])
        return copy_across(self, chunk, tier, distance);
    return use_disk(self, chunk, tier, distance);
}

static cs_status bring(cs_chunks *self, int number, cs_tier tier, int32_t distance) {
    cs_chunk *chunk = &self->chunks[number];
    if (chunk->is_valid[tier])
        return CS_OK;
    chunk->references++; /* making room on one tier must not evict it from the other */
    cs_status status = bring_held(self, number, tier, distance);
    chunk->references--;
    chunk->is_valid[tier] = status == CS_OK;
    return status;
}

cs_status cs_pager_fetch(cs_chunks *self, int chunk, cs_tier tier) {
    CS_TRY(bring(self, chunk, tier, NOW));
    const cs_chunk_slot *slot = self->chunks[chunk].slots[tier];
    if (tier == CS_DEVICE_TIER)
        return self->device->kernels->wait_event(self->device, slot->event);
    CS_TRY(await_disk(self, slot, NOW));
    return self->device->kernels->finish_event(self->device, slot->event);
}

/* Starts writing the host's next victims, so that they are clean when their turn comes. */
static cs_status write_behind(cs_chunks *self) {
    int count, better;
    int32_t distance = self->prefetch[CS_HOST_TIER];
    cs_chunk_slot *dirty = scan_cache(&count, self, CS_HOST_TIER, needs_writing, distance);
    if (!dirty)
        return CS_OK;
    scan_cache(&better, self, CS_HOST_TIER, NULL, reuse_distance(self, dirty, CS_HOST_TIER));
    bool is_due = better < self->prefetch[CS_HOST_TIER] / 2;
    return is_due ? write_back(self, dirty->chunk, CS_HOST_TIER, distance) : CS_OK;
}

static cs_status as_far_as_possible(cs_status status) {
    return status == NOT_NOW ? CS_OK : status;
}

cs_status cs_pager_prefetch(cs_chunks *self) {
    const cs_trace *trace = &self->trace;
    if (!trace->is_following)
        return CS_OK;
    int32_t end = (int32_t)CS_MIN(trace->count, MAX_LOOK_AHEAD);
    int seen = 0, seen_for_device = 0;
    for (int32_t distance = 0; distance < end && seen < self->prefetch[CS_HOST_TIER]; distance++) {
        const cs_use *use = cs_trace_ahead(trace, distance);
        const cs_chunk *chunk = &self->chunks[use->chunk];
        if (cs_trace_distance(trace, use->chunk) != distance || chunk->references > 0 ||
            (chunk->home == use->tier && chunk->is_valid[use->tier]))
            continue;
        seen++;
        bool all_the_way =
            use->tier == CS_HOST_TIER || seen_for_device++ < self->prefetch[CS_DEVICE_TIER];
        if (all_the_way)
            CS_TRY(as_far_as_possible(bring(self, use->chunk, use->tier, distance)));
        else if (!chunk->is_valid[CS_DEVICE_TIER] && !is_zeros(chunk))
            CS_TRY(as_far_as_possible(bring(self, use->chunk, CS_HOST_TIER, distance)));
    }
    return as_far_as_possible(write_behind(self));
}
