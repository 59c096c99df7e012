#include "torch/torch.h"

#include "base/input_limits.h"
#include "torch/copies.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

/* The indices of the first dimension that a flat range of an array with elements touches. */
static cs_range rows_of(const cs_shape *shape, cs_range range) {
    int64_t row = cs_shape_count(shape) / shape->dims[0];
    return (cs_range){range.begin / row, CS_CEIL_DIV(range.end, row)};
}

/* A tensor may have a part from each of a thousand ranks, and a view may ask for one row at a time.
 * So the parts in other rows are passed over before any work is done on them. */
static cs_status list(cs_ref tensor, const cs_piece_query *query) {
    const cs_state_dict *state = (const cs_state_dict *)tensor.store;
    const cs_leaf *leaf = state->roles[cs_ref_tensor(tensor)->origin][tensor.role];
    cs_piece piece = cs_piece_whole(tensor);
    if (leaf->is_flat)
        piece.shape = &leaf->shape;
    bool has_rows = piece.shape->ndim > 0 && cs_shape_count(piece.shape) > 0;
    cs_range rows = has_rows ? rows_of(piece.shape, query->range) : (cs_range){0, 0};
    for (size_t i = 0; i < leaf->part_count; i++) {
        const cs_leaf_part *part = &leaf->parts[i];
        int64_t first = part->box.offset[0];
        if (has_rows && (first >= rows.end || first + part->box.size[0] <= rows.begin))
            continue;
        piece.box = part->box;
        cs_torch_view_locate(&piece, &part->view, &state->store.files[part->file]);
        CS_TRY(query->visit(query->user, &piece));
    }
    return CS_OK;
}

/* The pass that follows then checks even the storages that no weight uses. */
static cs_status audit(cs_store *store, cs_problems *problems) {
    (void)problems;
    for (size_t i = 0; i < store->file_count; i++)
        cs_members_touch_all(&store->files[i].members);
    return CS_OK;
}

static void free_state(cs_store *store) {
    cs_state_dict *state = (cs_state_dict *)store;
    for (size_t i = 0; i < state->count; i++) {
        free(state->leaves[i].name);
        free(state->leaves[i].parts);
        free(state->leaves[i].copies);
        free(state->leaves[i].fault);
    }
    free(state->leaves);
    free((void *)state->roles);
    free(state);
}

cs_status cs_state_create(cs_contents *contents) {
    static const cs_store_ops ops = {.list = list,
                                     .audit = audit,
                                     .compare_copies = cs_state_compare_copies,
                                     .free = free_state};
    contents->has_trainers_names = contents->has_entries = true;
    return cs_store_create(&contents->store, sizeof(cs_state_dict), &ops, &contents->catalog, 0);
}

cs_status cs_state_add_leaf(cs_leaf **leaf, cs_state_dict *state, const char *name,
                            size_t nesting) {
    if (state->count == CS_MAX_TENSORS)
        return cs_fail(CS_UNSUPPORTED, CS_PAST_LIMIT("tensors", CS_MAX_TENSORS));
    for (const char *at = name; *at; at += cs_utf8_length(at))
        if (cs_utf8_length(at) == 0)
            return cs_fail(CS_DAMAGED, "the name of an entry is not UTF-8");
    CS_TRY(CS_GROW(state->leaves, state->count));
    *leaf = &state->leaves[state->count++];
    **leaf = (cs_leaf){.nesting = nesting, .number = NAN};
    return cs_copy_string(&(*leaf)->name, name);
}

cs_status cs_state_add_part(cs_state_dict *state, cs_leaf *leaf, const cs_torch_view *view,
                            const cs_shape *offsets) {
    if (!offsets) {
        leaf->dtype = view->dtype;
        leaf->shape = view->shape;
    } else if (view->dtype != leaf->dtype || view->shape.ndim != leaf->shape.ndim ||
               offsets->ndim != leaf->shape.ndim) {
        return cs_fail(CS_DAMAGED, "a piece of %s %s does not belong in it",
                       cs_dtype_name(view->dtype), cs_shape_label(&view->shape).text);
    }
    if (offsets && cs_shape_count(&view->shape) == 0)
        return CS_OK;
    CS_TRY(CS_GROW(leaf->parts, leaf->part_count));
    cs_leaf_part *part = &leaf->parts[leaf->part_count++];
    *part = (cs_leaf_part){cs_box_whole(&view->shape), *view,
                           (size_t)(view->file - state->store.files)};
    part->view.file = NULL;
    if (offsets)
        memcpy(part->box.offset, offsets->dims, sizeof offsets->dims);
    bool is_step = cs_leaf_is_step(leaf->name) && cs_torch_view_is_number(view);
    return is_step ? cs_torch_view_number(&leaf->number, view) : CS_OK;
}

cs_status cs_leaf_defer(cs_leaf *leaf, cs_status status) {
    if (status == CS_OK || status == CS_SYSTEM)
        return status;
    if (leaf->fault)
        return CS_OK;
    leaf->status = status;
    return cs_copy_string(&leaf->fault, cs_last_error());
}

bool cs_leaf_is_step(const char *name) {
    return cs_ends_with(name, ".step");
}

static int compare_parts(const void *a, const void *b) {
    int64_t left = ((const cs_leaf_part *)a)->box.offset[0],
            right = ((const cs_leaf_part *)b)->box.offset[0];
    return (left > right) - (left < right);
}

/* Parts that fit, do not overlap and have enough values cover the leaf. Once they are sorted by
 * their first row, each needs comparing only with those that start before its last. */
cs_status cs_leaf_check_coverage(cs_leaf *leaf, const cs_store *store) {
    cs_leaf_part *parts = leaf->parts;
    if (leaf->part_count > 1)
        qsort(parts, leaf->part_count, sizeof *parts, compare_parts);
    int64_t missing = cs_shape_count(&leaf->shape);
    for (size_t i = 0; i < leaf->part_count; i++) {
        const cs_box *box = &parts[i].box;
        const char *path = store->files[parts[i].file].file.path;
        if (!cs_box_fits(box, &leaf->shape) || !cs_box_on_bytes(box, &leaf->shape, leaf->dtype))
            return cs_fail(CS_DAMAGED, "its piece in %s does not fit in %s", path,
                           cs_shape_label(&leaf->shape).text);
        int64_t end = box->offset[0] + CS_MAX(box->size[0], 1);
        for (size_t k = i + 1; k < leaf->part_count && parts[k].box.offset[0] < end; k++)
            if (cs_boxes_intersect(box, &parts[k].box, leaf->shape.ndim))
                return cs_fail(CS_DAMAGED, "its pieces in %s and %s overlap", path,
                               store->files[parts[k].file].file.path);
        missing -= cs_box_count(box, leaf->shape.ndim);
    }
    if (missing > 0 && !leaf->is_incomplete)
        return cs_fail(CS_DAMAGED,
                       "its pieces leave a gap of %" PRId64 " values; a rank's part is missing",
                       missing);
    return CS_OK;
}
