/* Writing a large mesh in several passes, each for the files of some ranks.
 *
 * Every file that is being written to an object store has a part waiting in memory, and one pass
 * fills all ranks' files side by side. So it may have only as many ranks as there is room for. The
 * first pass reads and checks the whole source, and each later one reads again what its ranks hold.
 * Their checksums must then equal those that the first pass worked out for them. */
#ifndef CS_JOBS_PASSES_H
#define CS_JOBS_PASSES_H

#include "plan/plan.h"
#include "stream/engine.h"

typedef struct {
    const cs_plan *plan;
    const cs_store *input;
    cs_store *output;
    cs_ranks ranks;
    /* For waiting parts; 0 for one pass. Otherwise the output's files are in order of their ranks.
     */
    uint64_t memory;

    /* The rest starts zeroed. */
    cs_ranks current;
    _Atomic uint32_t *balances; /* by rank: the XOR of its values' remainders, from both passes */
} cs_passes;

cs_status cs_passes_begin(cs_passes *passes);
/* Writes a slab of the first pass. `scratch` is as large. */
cs_status cs_passes_write(const cs_passes *passes, const cs_slab *slab, size_t tensor, cs_role role,
                          void *scratch);
/* Makes the later passes, and syncs all files. */
cs_status cs_passes_finish(cs_passes *passes, cs_budget budget);
void cs_passes_free(cs_passes *passes);

/* An empty `in_turn`, between reading and writing. Without it, the other threads would run ahead of
 * a slow read, and leave ever more parts waiting for it. */
cs_status cs_keep_tiles_in_order(void *state, cs_tile *tile);

/* Adds a range of a flow, as the item with the flow's number. */
cs_status cs_tiling_add_flow(cs_tiling *tiling, const cs_plan *plan, size_t flow, cs_range range);

#endif
