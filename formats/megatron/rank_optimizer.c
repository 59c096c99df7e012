/* The optimizer of the per-rank form.
 *
 * The distributed one has a file of its own, whose buffers are read as buckets. Any other is in the
 * rank's file, and knows a parameter by its position in a group. The groups keep the order of
 * registration, which is also that of the model's state dict, and differ in such things as weight
 * decay. So each tensor of the model is at the head of one group, and if only one head ever has its
 * shape, no other assignment is possible. Masters are still compared with their weights. */
#include "megatron/rank.h"

#include "megatron/buckets.h"

/* A group of parameters, of which `next` have been placed. */
typedef struct {
    const cs_py *numbers, *state, *masters;
    size_t next, next_master;
} group;

typedef struct {
    group *items;
    size_t count;
} groups;

static void groups_free(groups *self) {
    free(self->items);
}

/* Several optimizers, such as the dense weights' and the experts', are saved as a list. */
static size_t count_chained(const cs_py *saved) {
    return cs_py_length(saved) > 0 ? cs_py_length(saved) : saved && saved->has_pairs;
}

static const cs_py *chained(const cs_py *saved, size_t index) {
    return cs_py_length(saved) > 0 ? cs_py_item(saved, index) : saved;
}

static cs_status list_groups(groups *all, bool *is_distributed, const cs_py *saved) {
    const cs_py *inner = cs_py_get(saved, "optimizer"), *adam = inner ? inner : saved;
    const cs_py *list = cs_py_get(adam, "param_groups"), *state = cs_py_get(adam, "state");
    *is_distributed |= list && !state;
    for (size_t i = 0; cs_py_entries(state) > 0 && i < cs_py_length(list); i++) {
        CS_TRY(CS_GROW(all->items, all->count));
        all->items[all->count++] =
            (group){cs_py_get(cs_py_item(list, i), "params"), state,
                    .masters = cs_py_item(cs_py_get(saved, "fp32_from_fp16_params"), i)};
    }
    return CS_OK;
}

/* Adam's state of the parameter at the head of a group, or NULL. */
static const cs_py *head_of(const group *self) {
    int64_t wanted, number;
    if (!cs_py_integer(cs_py_item(self->numbers, self->next), &wanted))
        return NULL;
    for (size_t i = 0; i < cs_py_entries(self->state); i++)
        if (cs_py_integer(cs_py_key(self->state, i), &number) && number == wanted)
            return cs_py_value(self->state, i);
    return NULL;
}

static cs_status find_group(group **found, const groups *all, const cs_megatron_rank *rank,
                            const cs_rank_tensor *tensor) {
    size_t matches = 0;
    for (size_t i = 0; i < all->count; i++) {
        cs_torch_view view;
        const cs_py *moment = cs_py_get(head_of(&all->items[i]), "exp_avg");
        if (moment && cs_torch_view_of(&view, rank->archive, moment) == CS_OK &&
            cs_shape_equal(&view.shape, &tensor->view.shape)) {
            *found = &all->items[i];
            matches++;
        }
    }
    if (matches == 1)
        return CS_OK;
    return cs_fail(CS_UNSUPPORTED, matches == 0 ? "none of Adam's parameters is in its place"
                                                : "several of Adam's parameters could be it");
}

static cs_status place(const groups *all, const cs_megatron_rank *rank,
                       const cs_rank_tensor *tensor) {
    group *its;
    CS_TRY(find_group(&its, all, rank, tensor));
    for (cs_role role = CS_MASTER; role < CS_ROLE_COUNT; role++) {
        if (role == CS_MASTER && (!its->masters || tensor->view.dtype == CS_F32))
            continue;
        const cs_py *value = role == CS_MASTER ? cs_py_item(its->masters, its->next_master++)
                                               : cs_py_get(head_of(its), cs_role_name(role));
        cs_torch_view view;
        CS_TRY(cs_blame(cs_torch_view_of(&view, rank->archive, value), "%s", cs_role_name(role)));
        CS_TRY(cs_rank_add_role(rank, tensor, role, &view));
    }
    its->next++;
    return CS_OK;
}

cs_status cs_rank_add_optimizer(bool *is_distributed, const cs_megatron_rank *rank) {
    const cs_py *saved = cs_py_get(rank->archive->root, "optimizer");
    CS_SCOPED(groups) all = {0};
    for (size_t i = 0; i < count_chained(saved); i++)
        CS_TRY(list_groups(&all, is_distributed, chained(saved, i)));
    for (size_t i = 0; all.count > 0 && i < rank->count; i++) {
        const cs_rank_tensor *tensor = &rank->tensors[i];
        if (!tensor->row || !tensor->row->is_buffer)
            CS_TRY(cs_blame(place(&all, rank, tensor), "the optimizer's state of %s is not certain",
                            rank->state->leaves[tensor->leaf].name));
    }
    for (size_t i = 0; i < all.count; i++)
        if (all.items[i].next < cs_py_length(all.items[i].numbers))
            return cs_fail(CS_UNSUPPORTED, "the optimizer has more parameters than the model");
    return CS_OK;
}

/* ---- The distributed optimizer ---- */

/* A buffer's buckets have been joined without the padding at their ends. That leaves one bucket of
 * the usual layout, unless one of them ended off a multiple of 64. Then no order will fit. */
static cs_status add_buffer(const cs_megatron_rank *rank, const cs_bucket *bucket,
                            const cs_py *by_dtype) {
    for (cs_role role = CS_MASTER; role < CS_ROLE_COUNT; role++) {
        const char *name = cs_megatron_role_name(role);
        const cs_py *value =
            cs_py_entries(by_dtype) == 1 ? cs_py_get(cs_py_value(by_dtype, 0), name) : NULL;
        cs_torch_view view;
        cs_path key;
        cs_leaf *leaf;
        CS_TRY(cs_blame(cs_torch_view_of(&view, rank->archive, value), "%s of buffer %d", name,
                        bucket->buffer));
        CS_TRY(cs_bucket_key(&key, bucket, role));
        CS_TRY(cs_megatron_leaf(&leaf, rank->state, key.text, view.dtype, &view.shape));
        CS_TRY(cs_state_add_part(rank->state, leaf, &view, NULL));
    }
    return CS_OK;
}

cs_status cs_rank_add_buffers(const cs_megatron_rank *rank) {
    const cs_py *root = rank->archive->root;
    cs_megatron_mesh mesh = rank->mesh, at = rank->at;
    size_t count = count_chained(root);
    for (size_t i = 0; i < count; i++) {
        const cs_py *saved = chained(root, i);
        bool is_experts = i > 0 && i + 1 == count && (mesh.ep > 1 || mesh.expert_tp != mesh.tp);
        cs_bucket bucket = {
            (int)i, .rank = is_experts ? (at.pp * mesh.ep + at.ep) * mesh.expert_tp + at.expert_tp
                                       : at.pp * mesh.tp + at.tp};
        for (size_t k = 0; k < cs_py_entries(saved); k++) {
            int64_t number;
            if (!cs_py_integer(cs_py_key(saved, k), &number))
                continue;
            CS_TRY(add_buffer(rank, &bucket, cs_py_value(saved, k)));
            bucket.buffer++;
        }
    }
    return CS_OK;
}
