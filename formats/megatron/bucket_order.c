/* Rebuilding the order of the parameters in the buckets, as buckets.h describes. */
#include "megatron/buckets.h"

#include <string.h>

#define ALIGNMENT 64

/* A weight of one layer. Its leaf may be a stack of all layers. */
typedef struct {
    const cs_megatron_parameter *row;
    size_t leaf;
    int layer; /* -1 before the layers, and INT_MAX after them */
    bool is_stacked, comes_first;
} parameter;

/* How far one rank's buckets have been filled. */
typedef struct {
    const cs_bucket *bucket; /* NULL once all are full */
    int64_t filled;
    bool has_ended_buffer;
} cursor;

typedef struct {
    const cs_state_dict *state;
    const cs_bucket *buckets, *end;
    int order, expert_chain;
    cs_bucket_slots *slots;
    parameter *parameters;
    size_t count;
    cursor *cursors[2]; /* by whether they are the experts', and by rank */
    int ranks[2];
    int tp, pp, stage;
} walk;

static cs_status misfit(const walk *self, const parameter *weight) {
    return cs_fail(CS_UNSUPPORTED, "they have no place for %s",
                   self->state->leaves[weight->leaf].name);
}

/* ---- The parameters, in the order of registration ---- */

static cs_status list_leaf(walk *self, size_t index) {
    const cs_leaf *leaf = &self->state->leaves[index];
    const char *name = leaf->name;
    parameter found = {.leaf = index};
    bool is_in_layer = cs_starts_with(name, CS_MEGATRON_LAYERS);
    if (cs_megatron_take_number(&found.layer, &name, CS_MEGATRON_LAYERS))
        name += *name == '.';
    else if ((found.is_stacked = is_in_layer))
        name += strlen(CS_MEGATRON_LAYERS);
    found.row = cs_megatron_parameter_find(name, is_in_layer);
    if (!found.row || leaf->shape.ndim <= found.is_stacked + (found.row->place == CS_OF_EXPERT))
        return misfit(self, &found);
    if (found.row->is_buffer)
        return CS_OK;
    if (!is_in_layer)
        found.layer = found.row->place == CS_OF_HEAD ? INT_MAX : -1;
    found.comes_first = found.row->may_come_first && (self->order & CS_NORM_FIRST);
    int64_t layers = found.is_stacked ? leaf->shape.dims[0] : 1;
    if (layers > (int64_t)leaf->part_count)
        return misfit(self, &found);
    for (int64_t i = 0; i < layers; i++, found.layer += found.is_stacked) {
        CS_TRY(CS_GROW(self->parameters, self->count));
        self->parameters[self->count++] = found;
    }
    return CS_OK;
}

static int by_registration(const void *left, const void *right) {
    const parameter *a = left, *b = right;
    if (a->layer != b->layer)
        return a->layer < b->layer ? -1 : 1;
    if (a->comes_first != b->comes_first)
        return a->comes_first ? -1 : 1;
    return (a->row > b->row) - (a->row < b->row);
}

/* The parts of a weight in its layer, and of one expert if it has those. They are in order. */
static cs_range parts_of(const walk *self, const parameter *weight, int64_t expert) {
    const cs_leaf *leaf = &self->state->leaves[weight->leaf];
    int64_t wanted[2] = {weight->is_stacked ? weight->layer : expert, expert}, bounds[2];
    int known = weight->is_stacked + (weight->row->place == CS_OF_EXPERT);
    for (int is_end = 0; is_end < 2; is_end++) {
        size_t low = 0, high = leaf->part_count;
        while (low < high) {
            size_t middle = (low + high) / 2;
            const int64_t *offset = leaf->parts[middle].box.offset;
            int d = 0;
            while (d < known && offset[d] == wanted[d])
                d++;
            if (d < known ? offset[d] < wanted[d] : is_end)
                low = middle + 1;
            else
                high = middle;
        }
        bounds[is_end] = (int64_t)low;
    }
    return (cs_range){bounds[0], bounds[1]};
}

/* ---- Filling the buckets ---- */

static bool is_experts(const walk *self, const cs_bucket *bucket) {
    return bucket->chain == self->expert_chain;
}

static void advance(const walk *self, cursor *at) {
    const cs_bucket *last = at->bucket, *next = last + 1;
    bool goes_on = next < self->end && next->rank == last->rank &&
                   is_experts(self, next) == is_experts(self, last);
    *at = (cursor){goes_on ? next : NULL, 0,
                   !goes_on || next->chain != last->chain || next->buffer != last->buffer};
}

/* Gives the next place in a rank's buckets to what index `index` of `tp` holds of a weight. That is
 * every tp-th part, as a gated weight has two for each rank, or else the only one. */
static cs_status place(walk *self, cursor *at, const parameter *weight, int64_t expert, int index,
                       int tp, bool is_copy) {
    const cs_leaf *leaf = &self->state->leaves[weight->leaf];
    cs_range parts = parts_of(self, weight, expert);
    bool is_whole = cs_range_length(parts) == 1;
    if (!at->bucket || cs_range_length(parts) == 0 || (!is_whole && cs_range_length(parts) % tp))
        return misfit(self, weight);
    at->has_ended_buffer = false;
    for (int64_t i = parts.begin + (is_whole ? 0 : index); i < parts.end; i += tp) {
        cs_bucket_slots *slots = self->slots;
        if (!is_copy && !(is_whole && index > 0)) {
            CS_TRY(CS_GROW(slots->items, slots->count));
            slots->items[slots->count++] = (cs_bucket_slot){
                weight->leaf, (size_t)i, (size_t)(at->bucket - self->buckets), at->filled};
        }
        at->filled += cs_shape_count(&leaf->parts[i].view.shape);
    }
    int64_t size = self->state->leaves[at->bucket->leaves[CS_MASTER]].shape.dims[0];
    if (at->filled > size)
        return misfit(self, weight);
    at->filled = CS_CEIL_DIV(at->filled, ALIGNMENT) * ALIGNMENT;
    if (at->filled >= size)
        advance(self, at);
    return CS_OK;
}

static cursor *stage_cursors(const walk *self, bool of_experts) {
    return self->cursors[of_experts] +
           (ptrdiff_t)self->stage * (self->ranks[of_experts] / self->pp);
}

static cs_status place_dense(walk *self, const parameter *weight, bool is_copy) {
    for (int index = 0; index < self->tp; index++)
        CS_TRY(
            place(self, stage_cursors(self, false) + index, weight, 0, index, self->tp, is_copy));
    return CS_OK;
}

/* `pair` is a layer's fc1 and fc2. */
static cs_status place_experts(walk *self, const parameter *pair) {
    const cs_leaf *fc2 = &self->state->leaves[pair[1].leaf];
    bool apart = self->order & CS_EXPERTS_APART, grouped = self->order & CS_EXPERTS_GROUPED;
    int64_t experts = fc2->shape.dims[pair[1].is_stacked];
    int ranks = self->ranks[apart] / self->pp;
    int64_t tp = apart ? cs_range_length(parts_of(self, &pair[1], 0)) : self->tp;
    if (tp == 0 || ranks == 0 || ranks % tp != 0 || experts % (ranks / tp) != 0)
        return misfit(self, pair);
    int64_t local = experts / (ranks / tp);
    for (int rank = 0; rank < ranks; rank++)
        for (int64_t i = 2 * local; i-- > 0;)
            CS_TRY(place(self, stage_cursors(self, apart) + rank,
                         &pair[grouped ? i / local : i % 2],
                         rank / tp * local + (grouped ? i % local : i / 2), (int)(rank % tp),
                         (int)tp, false));
    return CS_OK;
}

/* With virtual stages, the chunks go round the stages several times. */
static void follow_pipeline(walk *self) {
    cursor *first = stage_cursors(self, false);
    if (!first->has_ended_buffer)
        return;
    first->has_ended_buffer = false;
    self->stage = (self->stage + self->pp - 1) % self->pp;
}

static cs_status place_all(walk *self) {
    const parameter *first = self->parameters, *last = first + self->count - 1;
    self->stage = self->pp - 1;
    /* The last stage trains its own copy of a tied embedding, which is not saved as a weight. */
    if (self->pp > 1 && strcmp(last->row->name, CS_MEGATRON_HEAD) != 0)
        CS_TRY(place_dense(self, first, true));
    for (size_t i = self->count; i-- > 0;) {
        const parameter *weight = &first[i];
        if (weight < last && weight->layer != weight[1].layer)
            follow_pipeline(self);
        if (weight->row->place != CS_OF_EXPERT)
            CS_TRY(place_dense(self, weight, false));
        else if (i > 0 && weight[-1].row->place == CS_OF_EXPERT &&
                 weight[-1].layer == weight->layer)
            CS_TRY(place_experts(self, &first[--i]));
        else
            return misfit(self, weight);
    }
    for (int kind = 0; kind < 2; kind++)
        for (const cursor *at = self->cursors[kind]; at < self->cursors[kind] + self->ranks[kind];
             at++)
            if (at->bucket)
                return cs_fail(CS_UNSUPPORTED, "%s holds more than the weights",
                               self->state->leaves[at->bucket->leaves[CS_MASTER]].name);
    return CS_OK;
}

/* Every layer has this weight, and tp divides it. */
static int count_tp(const walk *self) {
    for (const parameter *weight = self->parameters; weight < self->parameters + self->count;
         weight++)
        if (cs_ends_with(weight->row->name, "linear_proj.weight"))
            return (int)cs_range_length(parts_of(self, weight, 0));
    return 0;
}

static cs_status find_ranks(walk *self) {
    for (const cs_bucket *bucket = self->buckets; bucket < self->end; bucket++)
        if (self->order & CS_EXPERTS_APART)
            self->expert_chain = CS_MAX(self->expert_chain, bucket->chain);
    for (const cs_bucket *bucket = self->buckets; bucket < self->end; bucket++)
        self->ranks[is_experts(self, bucket)] = bucket->rank + 1;
    for (int kind = 0; kind < 2; kind++)
        CS_TRY(CS_NEW(self->cursors[kind], self->ranks[kind]));
    for (const cs_bucket *bucket = self->end; bucket-- > self->buckets;)
        self->cursors[is_experts(self, bucket)][bucket->rank].bucket = bucket;
    self->tp = count_tp(self);
    self->pp = self->tp > 0 ? self->ranks[0] / self->tp : 0;
    if (self->pp == 0 || self->ranks[0] % self->tp != 0 || self->ranks[1] % self->pp != 0)
        return cs_fail(CS_UNSUPPORTED, "they are not those of the ranks that saved the weights");
    return CS_OK;
}

static cs_status lay_out(walk *self) {
    CS_TRY(CS_NEW(self->parameters, 0));
    for (size_t i = 0; i < self->state->count; i++)
        if (cs_megatron_is_weight(&self->state->leaves[i]))
            CS_TRY(list_leaf(self, i));
    qsort(self->parameters, self->count, sizeof *self->parameters, by_registration);
    CS_TRY(find_ranks(self));
    return place_all(self);
}

cs_status cs_buckets_lay_out(cs_bucket_slots *slots, const cs_state_dict *state,
                             const cs_bucket *buckets, size_t count, int order) {
    walk self = {state, buckets, buckets + count, order, -1, .slots = slots};
    cs_status status = lay_out(&self);
    free(self.parameters);
    free(self.cursors[0]);
    free(self.cursors[1]);
    return status;
}
