#include "jobs/passes.h"

#include "base/crc32c.h"
#include "base/memory.h"
#include "storage/staging.h"
#include "stream/reader.h"
#include "tensor/compress/blocks.h"

cs_status cs_tiling_add_flow(cs_tiling *tiling, const cs_plan *plan, size_t flow, cs_range range) {
    const cs_flow *its = &plan->flows[flow];
    const cs_tensor *tensor = &plan->target.tensors[its->tensor];
    size_t room = 0;
    for (int r = 0; r < its->role_count; r++)
        room = CS_MAX(room, cs_room_for(its->source_dtype, tensor->dtype[its->roles[r]]));
    return cs_tiling_add(tiling, flow, range, its->source_dtype, room);
}

cs_status cs_keep_tiles_in_order(void *state, cs_tile *tile) {
    (void)state, (void)tile;
    return CS_OK;
}

/* ---- Which ranks go together ---- */

static int end_of(cs_ranks ranks) {
    return ranks.first + ranks.count;
}

static cs_range files_of(const cs_passes *self, cs_ranks ranks) {
    int64_t count = (int64_t)self->output->file_count, all = self->ranks.count;
    return (cs_range){(ranks.first - self->ranks.first) * count / all,
                      (end_of(ranks) - self->ranks.first) * count / all};
}

/* A compressed file's first part waits too, for the index, and its size is not known yet. */
static uint64_t waiting_bytes(const cs_passes *self, int rank) {
    cs_range files = files_of(self, (cs_ranks){rank, 1});
    uint64_t bytes = 0;
    for (int64_t i = files.begin; i < files.end; i++) {
        const cs_file *file = &self->output->files[i].file;
        bytes += file->grows ? 2 * CS_PART_SIZE : CS_MIN(file->size, CS_PART_SIZE);
    }
    return bytes;
}

/* The passes are about equal, so that eight ranks are not seven and one. */
static cs_ranks ranks_from(const cs_passes *self, int first) {
    uint64_t most = 0;
    int left = end_of(self->ranks) - first;
    for (int rank = first; self->memory > 0 && rank < first + left; rank++)
        most = CS_MAX(most, waiting_bytes(self, rank));
    uint64_t fitting = most > 0 ? CS_MAX(self->memory / most, 1) : UINT32_MAX;
    int passes = (int)CS_CEIL_DIV((uint64_t)left, fitting);
    return (cs_ranks){first, CS_CEIL_DIV(left, passes)};
}

cs_status cs_passes_begin(cs_passes *passes) {
    passes->current = ranks_from(passes, passes->ranks.first);
    return passes->current.count < passes->ranks.count
               ? CS_NEW(passes->balances, passes->ranks.count)
               : CS_OK;
}

void cs_passes_free(cs_passes *passes) {
    free(passes->balances);
}

/* ---- Writing a slab ---- */

typedef struct {
    const cs_passes *passes;
    const cs_slab *slab;
    void *scratch;
} scattering;

static bool is_first_pass(const cs_passes *self) {
    return self->current.first == self->ranks.first;
}

static cs_status write_piece(void *user, const cs_piece *piece) {
    const scattering *self = user;
    const cs_passes *passes = self->passes;
    const cs_slab *slab = self->slab;
    bool is_current = !passes->balances || cs_ranks_contain(passes->current, piece->rank);
    cs_slice slice;
    bool is_read_twice = passes->balances && !(is_current && is_first_pass(passes));
    if (is_read_twice && cs_slab_slice(&slice, slab, &piece->box)) {
        uint64_t after = cs_dtype_bytes(slab->dtype, cs_box_count(&piece->box, piece->shape->ndim) -
                                                         slice.part.end);
        passes->balances[piece->rank - passes->ranks.first] ^=
            cs_crc_part(cs_slice_pack(&slice, slab, self->scratch), slice.size, after);
    }
    return is_current ? cs_slab_write(slab, piece, &piece->box, self->scratch) : CS_OK;
}

cs_status cs_passes_write(const cs_passes *passes, const cs_slab *slab, size_t tensor, cs_role role,
                          void *scratch) {
    return cs_list_pieces(
        (cs_ref){passes->output, tensor, role},
        &(cs_piece_query){slab->range, write_piece, &(scattering){passes, slab, scratch},
                          .ranks = is_first_pass(passes) ? passes->ranks : passes->current});
}

/* ---- The later passes ---- */

typedef struct {
    cs_range *items;
    size_t count;
    int64_t grain; /* tiles must cut neither a byte nor a compressed block */
} span_list;

static void span_list_free(span_list *self) {
    free(self->items);
}

static cs_status add_span(void *user, const cs_piece *piece) {
    span_list *self = user;
    cs_range span = cs_box_span(&piece->box, piece->shape);
    int64_t end = CS_CEIL_DIV(span.end, self->grain) * self->grain;
    CS_TRY(CS_GROW(self->items, self->count));
    self->items[self->count++] = (cs_range){span.begin / self->grain * self->grain,
                                            CS_MIN(end, cs_shape_count(piece->shape))};
    return CS_OK;
}

static int by_begin(const void *left, const void *right) {
    const cs_range *a = left, *b = right;
    return (a->begin > b->begin) - (a->begin < b->begin);
}

/* Adds the ranges of a flow in which the current ranks hold anything. */
static cs_status tile_flow(cs_tiling *tiling, const cs_passes *self, size_t number) {
    const cs_flow *flow = &self->plan->flows[number];
    cs_ref tensor = {self->output, flow->tensor, flow->roles[0]};
    CS_SCOPED(span_list)
    spans = {.grain = self->plan->target.is_compressed ? CS_STRIPE_LENGTH : 64};
    CS_TRY(cs_list_pieces(
        tensor, &(cs_piece_query){cs_ref_range(tensor), add_span, &spans, .ranks = self->current}));
    if (spans.count > 0)
        qsort(spans.items, spans.count, sizeof *spans.items, by_begin);
    for (size_t i = 0; i < spans.count;) {
        cs_range joined = spans.items[i++];
        for (; i < spans.count && spans.items[i].begin <= joined.end; i++)
            joined = cs_range_hull(joined, spans.items[i]);
        CS_TRY(cs_tiling_add_flow(tiling, self->plan, number, joined));
    }
    return CS_OK;
}

static cs_status read_tile_again(void *state, cs_tile *tile) {
    const cs_passes *self = state;
    const cs_plan *plan = self->plan;
    const cs_flow *flow = &plan->flows[tile->item];
    cs_ref origin = {self->input, cs_flow_origin(plan, flow), flow->source_role};
    return cs_peek(tile->buffers[0], origin, tile->range, cs_tile_scratch(tile, 1));
}

static cs_status write_tile(void *state, cs_tile *tile) {
    const cs_passes *self = state;
    const cs_plan *plan = self->plan;
    const cs_flow *flow = &plan->flows[tile->item];
    for (const cs_role *role = flow->roles; role < flow->roles + flow->role_count; role++) {
        cs_slab slab = {&plan->target.tensors[flow->tensor].shape, tile->range, flow->source_dtype,
                        tile->buffers[0]};
        CS_TRY(cs_plan_cast(&slab, &(cs_report){0}, plan, flow, *role, tile->buffers[2]));
        CS_TRY(cs_passes_write(self, &slab, flow->tensor, *role, tile->buffers[1]));
    }
    return CS_OK;
}

static void abandon(void *state) {
    cs_store_abandon(((cs_passes *)state)->output);
}

static cs_status pass_again(cs_passes *self, cs_budget budget) {
    const cs_plan *plan = self->plan;
    CS_SCOPED(cs_tiling) tiling = {.budget = budget};
    for (size_t i = 0; i < plan->flow_count; i++)
        CS_TRY(tile_flow(&tiling, self, i));
    CS_TRY(cs_stream(&(cs_job){"writing more ranks", &tiling, .state = self,
                               .work = read_tile_again, .in_turn = cs_keep_tiles_in_order,
                               .after_turn = write_tile, .abandon = abandon},
                     &plan->source->context));
    for (int rank = self->current.first; rank < end_of(self->current); rank++)
        if (self->balances[rank - self->ranks.first] != 0)
            return cs_fail(CS_DAMAGED,
                           "%s: rank %d's values differed when they were read again; check its "
                           "storage, and run the command again",
                           plan->source->contents.path, rank);
    return CS_OK;
}

cs_status cs_passes_finish(cs_passes *passes, cs_budget budget) {
    for (;;) {
        CS_TRY(cs_store_sync_files(passes->output, files_of(passes, passes->current),
                                   &passes->plan->source->context));
        if (end_of(passes->current) == end_of(passes->ranks))
            return CS_OK;
        passes->current = ranks_from(passes, end_of(passes->current));
        CS_TRY(pass_again(passes, budget));
    }
}
