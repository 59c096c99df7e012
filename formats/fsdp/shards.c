/* Where a rank's shard lies in its tensor, from a pickled DTensor or ShardedTensor. Either is a
 * wrapper that has the whole shape and no values, with a state that has the rest. */
#include "fsdp/fsdp.h"

#include "base/context.h"
#include "torch/copies.h"

#include <string.h>

typedef struct {
    cs_shape whole, offsets;
    cs_torch_view view;
    bool is_held;
    int64_t rank; /* that saved it, by its own account; -1 if it does not say */
} shard;

static bool is_global(const cs_py *value, const char *suffix) {
    return value && value->kind == CS_PY_GLOBAL && cs_ends_with(value->text, suffix);
}

static bool is_of_class(const cs_py *tensor, const char *suffix) {
    return cs_torch_is_tensor(tensor) && is_global(cs_py_argument(tensor, 1), suffix);
}

bool cs_fsdp_is_distributed(const cs_py *tensor) {
    return is_of_class(tensor, ".DTensor") || is_of_class(tensor, ".ShardedTensor");
}

/* ---- DTensor ---- */

/* An object's state is a dict, or a pair of them if its class has slots. */
static const cs_py *attribute(const cs_py *state, const char *name) {
    const cs_py *found = cs_py_get(state, name);
    for (size_t i = 0; !found && i < 2; i++)
        found = cs_py_get(cs_py_item(state, i), name);
    return found;
}

/* The size of an axis: a number, or the factors of several axes that were flattened into it. */
static bool read_axis(int64_t *size, const cs_py *axis) {
    cs_shape factors;
    if (!cs_py_shape(axis, &factors))
        return cs_py_integer(axis, size);
    *size = cs_shape_count(&factors);
    return true;
}

/* A DeviceMesh once kept its ranks as a tensor. It then had a layout, and now has one an axis. */
static bool read_mesh(cs_shape *sizes, const cs_py *mesh) {
    const cs_py *layout = cs_py_get(mesh, "_layout"), *axes = cs_py_get(layout, "axes");
    if (!layout)
        return cs_py_shape(cs_py_argument(cs_py_get(mesh, "mesh"), 2), sizes);
    const cs_py *list = axes ? axes : cs_py_get(layout, "shape");
    *sizes = (cs_shape){.ndim = (int)CS_MIN(cs_py_length(list), CS_MAX_DIMS)};
    if (sizes->ndim == 0)
        return cs_py_integer(list, &sizes->dims[sizes->ndim++]);
    for (int a = 0; a < sizes->ndim; a++) {
        const cs_py *axis = cs_py_item(list, (size_t)a);
        if (!read_axis(&sizes->dims[a], axes ? cs_py_get(axis, "shape") : axis))
            return false;
    }
    return true;
}

static bool is_placement(const cs_py *placement, const char *suffix) {
    return cs_py_callee(placement) && cs_ends_with(cs_py_callee(placement), suffix);
}

/* Takes one of torch.chunk's shares of a dimension of the box. */
static void take_share(cs_box *box, int64_t d, int64_t index, int64_t count) {
    int64_t share = CS_CEIL_DIV(box->size[d], count);
    int64_t begin = share > 0 && index > box->size[d] / share ? box->size[d] : index * share;
    box->offset[d] += begin;
    box->size[d] = CS_MIN(share, box->size[d] - begin);
}

/* The axes divide a tensor in their order. FSDP over tensor parallelism divides last, though its
 * axis is first. It says so by a _StridedShard, whose factor counts the shares made before it. */
static cs_status place(cs_box *box, const cs_shape *whole, const cs_py *placements,
                       const cs_shape *mesh, const cs_shape *coordinate) {
    *box = cs_box_whole(whole);
    double later_shares[CS_MAX_DIMS] = {1, 1, 1, 1, 1, 1, 1, 1};
    int strided_axis = -1;
    int64_t strided_dim = 0, d;
    for (int a = 0; a < mesh->ndim; a++) {
        const cs_py *placement = cs_py_item(placements, (size_t)a);
        bool is_strided = is_placement(placement, "._StridedShard") && strided_axis < 0;
        if (is_placement(placement, ".Replicate"))
            continue;
        if (!is_strided && !is_placement(placement, ".Shard"))
            return cs_fail(CS_UNSUPPORTED, "its placement is neither Shard nor Replicate but %s",
                           cs_py_label(placement).text);
        if (!cs_py_integer(cs_py_get(placement, "dim"), &d) || d < 0 || d >= whole->ndim ||
            coordinate->dims[a] >= mesh->dims[a] || mesh->dims[a] > CS_MAX_RANKS)
            return cs_fail(CS_DAMAGED, "its placement does not suit its shape and its mesh");
        if (is_strided) {
            strided_axis = a;
            strided_dim = d;
            continue;
        }
        take_share(box, d, coordinate->dims[a], mesh->dims[a]);
        later_shares[d] *= strided_axis >= 0 ? (double)mesh->dims[a] : 1;
    }
    if (strided_axis < 0)
        return CS_OK;
    const cs_py *strided = cs_py_item(placements, (size_t)strided_axis);
    double factor = 0;
    if (!cs_py_number(cs_py_get(strided, "split_factor"), &factor))
        cs_py_number(cs_py_get(strided, "_split_factor"), &factor);
    if (factor != later_shares[strided_dim])
        return cs_fail(CS_UNSUPPORTED, "its _StridedShard is not FSDP's over tensor parallelism");
    take_share(box, strided_dim, coordinate->dims[strided_axis], mesh->dims[strided_axis]);
    return CS_OK;
}

static cs_status read_dtensor(shard *self, const cs_torch_archive *archive, const cs_py *state) {
    const cs_py *spec = attribute(state, "_spec"), *mesh = cs_py_get(spec, "mesh");
    const cs_py *placements = cs_py_get(spec, "placements");
    cs_shape sizes, coordinate;
    if (!read_mesh(&sizes, mesh) ||
        !cs_py_sizes(cs_py_get(mesh, "_coordinate_on_dim"), &coordinate) ||
        coordinate.ndim != sizes.ndim || cs_py_length(placements) != (size_t)sizes.ndim)
        return cs_fail(CS_UNSUPPORTED, "it does not tell this rank's place in its mesh");
    cs_py_integer(cs_py_get(mesh, "_rank"), &self->rank);
    cs_box box;
    CS_TRY(place(&box, &self->whole, placements, &sizes, &coordinate));
    CS_TRY(cs_torch_view_of(&self->view, archive, attribute(state, "_local_tensor")));
    cs_shape expected = cs_box_shape(&box, self->whole.ndim);
    self->is_held = cs_shape_count(&expected) > 0 || cs_shape_count(&self->view.shape) > 0;
    if (self->is_held && !cs_shape_equal(&expected, &self->view.shape))
        return cs_fail(CS_DAMAGED, "its shard is %s, but its placements call for %s",
                       cs_shape_label(&self->view.shape).text, cs_shape_label(&expected).text);
    memcpy(self->offsets.dims, box.offset, sizeof box.offset);
    return CS_OK;
}

/* ---- ShardedTensor, whose state starts with the local shards, all shards, and the ranks ---- */

static cs_status read_sharded_tensor(shard *self, const cs_torch_archive *archive,
                                     const cs_py *state) {
    const cs_py *shards = cs_py_item(state, 0), *own = cs_py_item(shards, 0);
    cs_py_integer(cs_py_get(cs_py_item(state, 2), "global_rank"), &self->rank);
    self->is_held = own != NULL;
    if (!own)
        return CS_OK;
    if (cs_py_length(shards) > 1)
        return cs_fail(CS_UNSUPPORTED, "this rank has several shards of it, which FSDP never has");
    if (!cs_py_sizes(cs_py_get(cs_py_get(own, "metadata"), "shard_offsets"), &self->offsets))
        return cs_fail(CS_DAMAGED, "its shard has no offsets");
    return cs_torch_view_of(&self->view, archive, cs_py_get(own, "tensor"));
}

/* ---- Either, or a plain tensor ---- */

static cs_status read_shard(shard *self, const cs_torch_archive *archive, const cs_py *tensor) {
    *self = (shard){.is_held = true, .rank = -1};
    if (!cs_fsdp_is_distributed(tensor)) {
        CS_TRY(cs_torch_view_of(&self->view, archive, tensor));
        self->whole = self->view.shape;
        self->offsets.ndim = self->whole.ndim;
        return CS_OK;
    }
    const cs_py *wrapper = cs_py_argument(tensor, 2), *state = cs_py_argument(tensor, 3);
    if (!cs_py_shape(cs_py_item(wrapper, 2), &self->whole))
        return cs_py_refuse_shape();
    self->offsets.ndim = self->whole.ndim;
    self->view.dtype = cs_torch_dtype(cs_py_item(wrapper, 1));
    if (self->view.dtype == CS_NO_DTYPE)
        return cs_fail(CS_UNSUPPORTED, "its dtype is one that safetensors lacks");
    return (is_of_class(tensor, ".DTensor") ? read_dtensor : read_sharded_tensor)(self, archive,
                                                                                  state);
}

cs_status cs_fsdp_refuse_mixture(cs_fsdp_reader *reader, const char *what, int other_rank) {
    reader->has_two_saves = true;
    return cs_fail(CS_DAMAGED,
                   "it differs from rank %d's in %s, so the files are not of one save; copy them "
                   "again from one",
                   other_rank, what);
}

/* A sample tells two steps apart now, and a pass compares the rest. */
static cs_status add_replica(cs_fsdp_reader *reader, cs_leaf *leaf, const cs_leaf_part *first,
                             const cs_torch_view *view, bool is_buffer) {
    const cs_store *store = &reader->state->store;
    cs_leaf_part copy = {first->box, *view, (size_t)(view->file - store->files)};
    if (!cs_torch_view_is_contiguous(view) || !cs_torch_view_is_contiguous(&first->view))
        return CS_OK;
    bool agrees;
    CS_TRY(cs_copy_sample(&agrees, store, first, &copy));
    /* FSDP leaves each rank its own buffers, such as a batch norm's statistics. */
    if (is_buffer && !agrees && copy.file == 1)
        cs_note(reader->reading->context, "the ranks have different values of %s; using rank 0's",
                leaf->name);
    if (is_buffer)
        return CS_OK;
    if (!agrees)
        return cs_fsdp_refuse_mixture(reader, "its values",
                                      (int)(first->file % (size_t)reader->world_size));
    return leaf->is_tensor ? cs_leaf_add_copy(leaf, first, &copy, false) : CS_OK;
}

static const cs_leaf_part *find_first_copy(const cs_leaf *leaf, const shard *own) {
    size_t size = (size_t)leaf->shape.ndim * sizeof *own->offsets.dims;
    for (const cs_leaf_part *part = leaf->parts; part && part < leaf->parts + leaf->part_count;
         part++)
        if (memcmp(part->box.offset, own->offsets.dims, size) == 0 &&
            cs_shape_equal(&part->view.shape, &own->view.shape))
            return part;
    return NULL;
}

cs_status cs_fsdp_add_shard(cs_fsdp_reader *reader, cs_leaf *leaf, const cs_torch_archive *archive,
                            const cs_py *tensor, int rank) {
    shard own;
    CS_TRY(read_shard(&own, archive, tensor));
    if (own.rank >= 0 && own.rank != rank)
        return cs_fail(CS_DAMAGED, "it is the shard of rank %lld; copy rank %d's file here",
                       (long long)own.rank, rank);
    if (leaf->dtype == CS_NO_DTYPE) {
        leaf->dtype = own.view.dtype;
        leaf->shape = own.whole;
    }
    if (leaf->dtype != own.view.dtype || !cs_shape_equal(&leaf->shape, &own.whole))
        return cs_fsdp_refuse_mixture(reader, "its shape or dtype", 0);
    if (!own.is_held)
        return CS_OK;
    const cs_leaf_part *first = find_first_copy(leaf, &own);
    if (first)
        return add_replica(reader, leaf, first, &own.view,
                           reader->is_distributed && !cs_fsdp_is_distributed(tensor));
    reader->shard_count = CS_MAX(reader->shard_count, rank + 1);
    return cs_state_add_part(reader->state, leaf, &own.view, &own.offsets);
}
