/* How many bytes a plan moves. */
#include "plan/plan.h"

#include "base/memory.h"

/* The bytes of all ranks' shards, and of rank 0's, with `bits[i]` for each element of tensor i. */
static cs_status weigh(uint64_t *total, uint64_t *first, const cs_catalog *catalog,
                       const int *bits) {
    uint64_t *bytes;
    CS_TRY(CS_NEW(bytes, cs_mesh_size(catalog->mesh)));
    cs_catalog_weigh_ranks(bytes, catalog, bits);
    *total = 0;
    *first = bytes[0];
    for (int rank = 0; rank < cs_mesh_size(catalog->mesh); rank++)
        *total += bytes[rank];
    free(bytes);
    return CS_OK;
}

static cs_status estimate(cs_traffic *traffic, const cs_plan *plan, int *read_bits,
                          int *sent_bits) {
    cs_catalog stored = plan->source->contents.catalog;
    for (const cs_flow *flow = plan->flows; flow < plan->flows + plan->flow_count; flow++) {
        size_t index = cs_plan_stored_index(plan, flow);
        read_bits[index] += cs_dtype_bits(stored.tensors[index].dtype[flow->source_role]);
        sent_bits[flow->tensor] +=
            cs_dtype_bits(plan->target.tensors[flow->tensor].dtype[flow->roles[0]]);
    }
    uint64_t landed, at_root, ranks = (uint64_t)cs_mesh_size(plan->target.mesh);
    if (!plan->source->contents.has_rank_files)
        stored.mesh = (cs_mesh){.dp = 1, .tp = 1};
    CS_TRY(weigh(&traffic->read, &at_root, &stored, read_bits));
    CS_TRY(weigh(&landed, &at_root, &plan->target, sent_bits));
    traffic->root_read = landed - at_root;
    traffic->shared_read = cs_plan_keeps_layout(plan) ? 0 : landed - landed / ranks;
    return CS_OK;
}

cs_status cs_plan_traffic(cs_traffic *traffic, const cs_plan *plan) {
    size_t source_count = plan->source->contents.catalog.count;
    int *bits;
    CS_TRY(CS_NEW(bits, source_count + plan->target.count));
    cs_status status = estimate(traffic, plan, bits, bits + source_count);
    free(bits);
    return status;
}
