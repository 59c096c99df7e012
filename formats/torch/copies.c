#include "torch/copies.h"

#include "cpu/cast.h"

#include <stdatomic.h>
#include <string.h>

#define SAMPLE_LENGTH 256
#define CHUNK_LENGTH 32768

static cs_status describe(cs_copy *self, const cs_leaf_part *original, const cs_leaf_part *copy) {
    const cs_torch_view *a = &original->view, *b = &copy->view;
    bool is_castable = cs_dtype_is_castable(a->dtype) && cs_dtype_is_castable(b->dtype);
    if (!cs_shape_equal(&a->shape, &b->shape) ||
        (a->dtype != b->dtype && !(self->is_master && is_castable)))
        return cs_fail(CS_DAMAGED, "its copies have different shapes or dtypes");
    if (!cs_torch_view_is_contiguous(a) || !cs_torch_view_is_contiguous(b))
        return cs_fail(CS_UNSUPPORTED, "its copies are strided views, which are not compared");
    self->original = (cs_stored_values){original->file, a->offset, a->dtype};
    self->copy = (cs_stored_values){copy->file, b->offset, b->dtype};
    self->count = cs_shape_count(&a->shape);
    return CS_OK;
}

cs_status cs_leaf_add_copy(cs_leaf *leaf, const cs_leaf_part *original, const cs_leaf_part *copy,
                           bool is_master) {
    cs_copy made = {.is_master = is_master};
    CS_TRY(describe(&made, original, copy));
    if (made.count == 0)
        return CS_OK;
    made.span = cs_box_span(&original->box, &leaf->shape);
    CS_TRY(CS_GROW(leaf->copies, leaf->copy_count));
    leaf->copies[leaf->copy_count++] = made;
    return CS_OK;
}

static cs_status read_values(void *to, const cs_store *store, cs_stored_values values,
                             cs_range range) {
    return cs_data_file_read(&store->files[values.file],
                             values.offset + cs_dtype_bytes(values.dtype, range.begin), to,
                             cs_dtype_bytes(values.dtype, cs_range_length(range)), CS_CHECK_NEVER);
}

static cs_status compare(bool *agrees, const cs_store *store, const cs_copy *self, cs_range range) {
    cs_dtype dtype = self->original.dtype;
    size_t room = (size_t)CS_MIN(cs_range_length(range), CHUNK_LENGTH) * sizeof(double);
    CS_SCOPED(cs_text) memory = {0};
    CS_TRY(cs_text_allocate(&memory, 3 * room));
    char *original = memory.data, *copy = original + room, *wide = copy + room;
    *agrees = true;
    for (int64_t at = range.begin; *agrees && at < range.end; at += CHUNK_LENGTH) {
        cs_range chunk = {at, CS_MIN(at + CHUNK_LENGTH, range.end)};
        bool is_rounded = self->copy.dtype != dtype;
        CS_TRY(read_values(original, store, self->original, chunk));
        CS_TRY(read_values(is_rounded ? wide : copy, store, self->copy, chunk));
        if (is_rounded)
            cs_cast(copy, dtype, wide, self->copy.dtype, cs_range_length(chunk), false,
                    &(cs_cast_counts){0});
        *agrees = memcmp(original, copy, cs_dtype_bytes(dtype, cs_range_length(chunk))) == 0;
    }
    return CS_OK;
}

cs_status cs_copy_sample(bool *agrees, const cs_store *store, const cs_leaf_part *original,
                         const cs_leaf_part *copy) {
    cs_copy sampled = {.is_master = true};
    CS_TRY(describe(&sampled, original, copy));
    int64_t length = CS_MIN(sampled.count, SAMPLE_LENGTH), begin = (sampled.count - length) / 2;
    return compare(agrees, store, &sampled, (cs_range){begin, begin + length});
}

static cs_status check(const cs_store *store, const cs_leaf *leaf, const cs_copy *self) {
    bool agrees;
    CS_TRY(compare(&agrees, store, self, (cs_range){0, self->count}));
    if (agrees)
        return CS_OK;
    const char *original = store->files[self->original.file].file.path,
               *copy = store->files[self->copy.file].file.path;
    if (self->is_master)
        return cs_fail(
            CS_DAMAGED,
            "%s: the master of %s does not round to its weight in %s, so a file is "
            "damaged or the optimizer's state is another weight's. Restore the files "
            "from a copy, or take the weights alone by `coloshard merge` without {dtype}",
            copy, leaf->name, original);
    return cs_fail(CS_DAMAGED,
                   "the replicas of %s in %s and %s differ, so a file is damaged or from another "
                   "save, or the ranks had drifted apart; restore those files from a copy",
                   leaf->name, original, copy);
}

cs_status cs_state_compare_copies(cs_ref tensor, cs_range range, cs_problems *problems) {
    const cs_state_dict *state = (const cs_state_dict *)tensor.store;
    const cs_leaf *leaf = state->roles[cs_ref_tensor(tensor)->origin][CS_WORKING];
    for (size_t i = 0; i < leaf->copy_count; i++) {
        cs_copy *copy = &leaf->copies[i];
        bool matters = copy->span.begin < range.end && range.begin < copy->span.end &&
                       !(copy->is_master && tensor.role == CS_WORKING);
        if (!matters || atomic_exchange(&copy->is_taken, true))
            continue;
        cs_status status = cs_tolerate(problems, check(tensor.store, leaf, copy));
        if (status != CS_OK) {
            copy->is_taken = false; /* so that the next pass fails too */
            return status;
        }
    }
    return CS_OK;
}
