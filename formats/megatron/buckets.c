/* Finding the buckets among the leaves, choosing their order, and cutting them into weights. */
#include "megatron/buckets.h"

#include "megatron/megatron.h"
#include "torch/copies.h"

#include <string.h>

#define CHAIN "chained_"
#define RANK "optimizer.distributed.dp_group_idx_"
#define BUFFER ".gbuf_idx_"
#define NUMBER ".bucket_idx_"
#define NO_LEAF SIZE_MAX

typedef struct {
    cs_state_dict *state;
    cs_bucket *buckets;
    size_t count;
    cs_bucket_slots slots;
} unpacking;

static void unpacking_free(unpacking *self) {
    free(self->buckets);
    cs_bucket_slots_free(&self->slots);
}

/* ---- The buckets ---- */

cs_status cs_bucket_key(cs_path *key, const cs_bucket *bucket, cs_role role) {
    return cs_path_printf(key, CHAIN "%d." RANK "%d" BUFFER "%d" NUMBER "%d.%s", bucket->chain,
                          bucket->rank, bucket->buffer, bucket->number,
                          cs_megatron_role_name(role));
}

/* Returns the last word of a bucket's key, or NULL for any other key. A dtype may precede the
 * bucket's number, in a spelling that depends on the release. */
static const char *parse_key(cs_bucket *bucket, const char *key) {
    *bucket = (cs_bucket){.leaves = {NO_LEAF, NO_LEAF, NO_LEAF, NO_LEAF}};
    if (cs_megatron_take_number(&bucket->chain, &key, CHAIN))
        key += *key == '.';
    bool matches = cs_megatron_take_number(&bucket->rank, &key, RANK) &&
                   cs_megatron_take_number(&bucket->buffer, &key, BUFFER) &&
                   (key = strstr(key, NUMBER)) &&
                   cs_megatron_take_number(&bucket->number, &key, NUMBER) && *key == '.';
    return matches ? key + 1 : NULL;
}

static int by_filling(const void *left, const void *right) {
    const cs_bucket *a = left, *b = right;
    return a->rank != b->rank       ? a->rank - b->rank
           : a->chain != b->chain   ? b->chain - a->chain
           : a->buffer != b->buffer ? b->buffer - a->buffer
                                    : a->number - b->number;
}

static int by_offsets(const void *left, const void *right) {
    const int64_t *a = ((const cs_leaf_part *)left)->box.offset,
                  *b = ((const cs_leaf_part *)right)->box.offset;
    for (int d = 0; d < CS_MAX_DIMS; d++)
        if (a[d] != b[d])
            return a[d] < b[d] ? -1 : 1;
    return 0;
}

/* Checks that a leaf is whole, and puts its parts in order. */
static cs_status prepare(cs_leaf *leaf, const cs_store *store) {
    if (leaf->fault || leaf->is_incomplete)
        return cs_fail(CS_DAMAGED, "%s cannot be read%s%s", leaf->name, leaf->fault ? ": " : "",
                       leaf->fault ? leaf->fault : "");
    CS_TRY(cs_blame(cs_leaf_check_coverage(leaf, store), "%s", leaf->name));
    if (leaf->part_count > 1)
        qsort(leaf->parts, leaf->part_count, sizeof *leaf->parts, by_offsets);
    for (size_t i = 0; i < leaf->part_count; i++)
        if (!cs_torch_view_is_contiguous(&leaf->parts[i].view))
            return cs_fail(CS_UNSUPPORTED, "%s is a strided view", leaf->name);
    return CS_OK;
}

static cs_status add_role(unpacking *self, cs_bucket *bucket, size_t index, const char *word) {
    cs_leaf *leaf = &self->state->leaves[index];
    CS_TRY(prepare(leaf, &self->state->store));
    for (cs_role role = CS_MASTER; role < CS_ROLE_COUNT; role++) {
        if (strcmp(word, cs_megatron_role_name(role)) != 0)
            continue;
        if (leaf->shape.ndim != 1 || !cs_role_allows(role, CS_F32, leaf->dtype))
            return cs_fail(CS_UNSUPPORTED, "%s is %s %s", leaf->name, cs_dtype_name(leaf->dtype),
                           cs_shape_label(&leaf->shape).text);
        bucket->leaves[role] = index;
        leaf->is_used = true;
        CS_TRY(CS_GROW(self->buckets, self->count));
        self->buckets[self->count++] = *bucket;
        return CS_OK;
    }
    return cs_fail(CS_UNSUPPORTED, "%s is not Adam's", leaf->name);
}

/* Each role has been listed as a bucket of its own, and they are now side by side. */
static cs_status join_roles(unpacking *self) {
    const cs_leaf *leaves = self->state->leaves;
    size_t joined = 0;
    for (size_t i = 0; i < self->count; joined++) {
        cs_bucket bucket = self->buckets[i];
        size_t first = i, any = 0;
        for (; i < self->count && by_filling(&bucket, &self->buckets[i]) == 0; i++)
            for (cs_role role = CS_MASTER; role < CS_ROLE_COUNT; role++)
                if (self->buckets[i].leaves[role] != NO_LEAF)
                    bucket.leaves[role] = any = self->buckets[i].leaves[role];
        for (cs_role role = CS_MASTER; role < CS_ROLE_COUNT; role++)
            if (bucket.leaves[role] == NO_LEAF || i - first != CS_ROLE_COUNT - 1 ||
                leaves[bucket.leaves[role]].shape.dims[0] != leaves[any].shape.dims[0] ||
                (joined > 0 &&
                 leaves[bucket.leaves[role]].dtype != leaves[self->buckets->leaves[role]].dtype))
                return cs_fail(CS_UNSUPPORTED, "%s has no matching %s", leaves[any].name,
                               cs_megatron_role_name(role));
        self->buckets[joined] = bucket;
    }
    self->count = joined;
    return CS_OK;
}

static cs_status find_buckets(unpacking *self) {
    cs_state_dict *state = self->state;
    for (size_t i = 0; i < state->count; i++) {
        cs_bucket bucket;
        const char *word = parse_key(&bucket, state->leaves[i].name);
        if (word && state->leaves[i].is_tensor)
            CS_TRY(add_role(self, &bucket, i, word));
    }
    if (self->count == 0)
        return CS_OK;
    qsort(self->buckets, self->count, sizeof *self->buckets, by_filling);
    for (size_t i = 0; i < state->count; i++)
        if (cs_megatron_is_weight(&state->leaves[i]))
            CS_TRY(prepare(&state->leaves[i], &state->store));
    return join_roles(self);
}

/* ---- Cutting. The dp ranks divide a bucket anywhere, even within a row of a weight ---- */

/* The first box of a weight's part from its element `at` on, and that box of one role in a file. */
static void cut(cs_leaf_part *of_weight, cs_leaf_part *of_role, const unpacking *self,
                const cs_bucket_slot *slot, cs_role role, int64_t at) {
    const cs_leaf_part *whole = &self->state->leaves[slot->leaf].parts[slot->part];
    const cs_leaf *bucket = &self->state->leaves[self->buckets[slot->bucket].leaves[role]];
    size_t low = 0, high = bucket->part_count;
    while (high - low > 1) {
        size_t middle = (low + high) / 2;
        *(bucket->parts[middle].box.offset[0] <= slot->start + at ? &low : &high) = middle;
    }
    const cs_leaf_part *chunk = &bucket->parts[low];
    int64_t skipped = slot->start + at - chunk->box.offset[0];
    int64_t end = CS_MIN(cs_shape_count(&whole->view.shape), at + chunk->box.size[0] - skipped);

    *of_weight = *whole;
    of_weight->box = cs_leading_box(&whole->view.shape, (cs_range){at, end});
    for (int d = 0; d < whole->view.shape.ndim; d++)
        of_weight->box.offset[d] += whole->box.offset[d];
    of_weight->view.shape = cs_box_shape(&of_weight->box, whole->view.shape.ndim);
    cs_shape_strides(of_weight->view.strides, &of_weight->view.shape);
    of_weight->view.offset += cs_dtype_bytes(whole->view.dtype, at);

    *of_role = *of_weight;
    of_role->file = chunk->file;
    of_role->view.dtype = bucket->dtype;
    of_role->view.offset = chunk->view.offset + cs_dtype_bytes(bucket->dtype, skipped);
}

static cs_status take_role(const unpacking *self, const cs_bucket_slot *slot, cs_role role) {
    cs_state_dict *state = self->state;
    cs_dtype dtype = state->leaves[self->buckets[slot->bucket].leaves[role]].dtype;
    cs_leaf *leaf;
    cs_path key;
    cs_shape shape = state->leaves[slot->leaf].shape;
    CS_TRY(cs_megatron_role_key(&key, state->leaves[slot->leaf].name, role));
    CS_TRY(cs_megatron_leaf(&leaf, state, key.text, dtype, &shape));
    cs_leaf *weight = &state->leaves[slot->leaf];
    for (int64_t at = 0; at < cs_shape_count(&weight->parts[slot->part].view.shape);) {
        cs_leaf_part of_weight, of_role;
        cut(&of_weight, &of_role, self, slot, role, at);
        CS_TRY(CS_GROW(leaf->parts, leaf->part_count));
        leaf->parts[leaf->part_count++] = of_role;
        if (role == CS_MASTER)
            CS_TRY(cs_leaf_add_copy(weight, &of_weight, &of_role, true));
        at += cs_shape_count(&of_role.view.shape);
    }
    return CS_OK;
}

/* ---- Choosing the order ---- */

static cs_status sample(const unpacking *self, const cs_bucket_slots *slots) {
    for (const cs_bucket_slot *slot = slots->items; slot < slots->items + slots->count; slot++) {
        cs_leaf_part weight, master;
        bool agrees;
        cut(&weight, &master, self, slot, CS_MASTER, 0);
        CS_TRY(cs_copy_sample(&agrees, &self->state->store, &weight, &master));
        if (!agrees)
            return cs_fail(CS_DAMAGED, "the master in the place of %s does not round to it",
                           self->state->leaves[slot->leaf].name);
    }
    return CS_OK;
}

static bool are_equal(const cs_bucket_slots *a, const cs_bucket_slots *b) {
    return a->count == b->count && memcmp(a->items, b->items, a->count * sizeof *a->items) == 0;
}

/* If no order fits, the failure that is reported is that of the one that got furthest. */
static cs_status choose_order(unpacking *self) {
    CS_SCOPED(cs_text) reason = {0};
    size_t furthest = 0;
    for (int order = 0; order < CS_BUCKET_ORDERS; order++) {
        CS_SCOPED(cs_bucket_slots) slots = {0};
        cs_status status =
            cs_buckets_lay_out(&slots, self->state, self->buckets, self->count, order);
        size_t reached = slots.count + 1;
        if (status == CS_OK && self->slots.items && are_equal(&slots, &self->slots))
            continue;
        if (status == CS_OK && (status = sample(self, &slots)) != CS_OK)
            reached = SIZE_MAX;
        CS_TRY(cs_unless_damaged(status));
        if (status == CS_OK && self->slots.items)
            return cs_fail(CS_UNSUPPORTED, "so many weights are equal that two orders fit them");
        if (status == CS_OK) {
            self->slots = slots;
            slots = (cs_bucket_slots){0};
        } else if (reached > furthest) {
            furthest = reached;
            reason.length = 0;
            cs_text_add(&reason, cs_last_error());
        }
    }
    CS_TRY(cs_text_status(&reason));
    return self->slots.items ? CS_OK : cs_fail(CS_UNSUPPORTED, "%s", reason.data);
}

static cs_status unpack(cs_state_dict *state) {
    CS_SCOPED(unpacking) self = {.state = state};
    CS_TRY(find_buckets(&self));
    if (self.count > 0)
        CS_TRY(choose_order(&self));
    for (size_t i = 0; i < self.slots.count; i++)
        for (cs_role role = CS_MASTER; role < CS_ROLE_COUNT; role++)
            CS_TRY(take_role(&self, &self.slots.items[i], role));
    return CS_OK;
}

/* Buckets that do not fit may be whole, as when weights were frozen. Still, no output that would
 * have had their state goes without it. */
cs_status cs_buckets_unpack(cs_contents *contents) {
    cs_status status = cs_blame(unpack((cs_state_dict *)contents->store),
                                "%s: its flat buckets do not match the weights", contents->path);
    if (status != CS_DAMAGED && status != CS_UNSUPPORTED)
        return status;
    return cs_megatron_forgo_optimizer(contents, status == CS_DAMAGED ? status : CS_REFUSED);
}
