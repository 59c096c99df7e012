#include "ranks/shard/buffers.h"

#include "base/memory.h"
#include "ranks/shard/uploader.h"

/* A worker fills one slot while its last one waits for its turn. */
#define SLOTS_A_THREAD 2
/* A round has up to a message for each of its tiles and each rank. */
#define MOST_ROUND_MESSAGES 1024
/* One for each reader, two for a cast to a wider dtype, and one for what the device finds. */
#define INBOX_TILES (CS_MAX_PAGED_READERS + 3)

cs_load_buffers cs_load_buffers_of(cs_budget budget, cs_device_kind kind, int ranks,
                                   bool is_paged) {
    /* A CPU's upload is a copy that is over at once, and its outbox is host memory too. */
    bool on_host = kind == CS_CPU;
    int held = on_host ? 0 : CS_UPLOADS_AHEAD, halves = ranks > 1 ? 2 : 0;
    uint64_t memory = ((uint64_t)budget.threads * CS_TILE_BUFFERS + 1) * budget.tile_size;
    cs_budget own = cs_budget_divide(memory, budget.threads, CS_TILE_BUFFERS - 1 + SLOTS_A_THREAD,
                                     on_host ? halves : held);

    /* A round between GPUs costs an agreement and a launch, however little it sends. */
    int round_tiles = CS_MAX(CS_MIN(own.threads, MOST_ROUND_MESSAGES / ranks), 1);
    if (on_host || is_paged)
        round_tiles = 1;
    int slots = own.threads * SLOTS_A_THREAD + held;
    return (cs_load_buffers){
        .budget = own,
        .ring = {.slots = slots, .held = held},
        .round_tiles = round_tiles,
        .host_size = (size_t)(slots + own.threads * (CS_TILE_BUFFERS - 1)) * own.tile_size,
        .outbox_size = (size_t)(halves * round_tiles) * own.tile_size,
        .inbox_size = is_paged ? INBOX_TILES * own.tile_size : 0,
    };
}
