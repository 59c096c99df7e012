/* Joining AutoTP's shards. The model states' universal_checkpoint_info says how each parameter was
 * split: by an affine map, which lists every rank's pieces, or else by naming it in a list of those
 * that are replicated, row-parallel or fused. Any other is split along its first dimension. */
#include "deepspeed/deepspeed.h"

#include "base/input_limits.h"

#include <string.h>

#define AFFINE_MAP_VERSION 1
#define MAX_SECTIONS 1024

/* What the info can say of a parameter. Each is an entry of it, or NULL. */
enum { AFFINE_MAP, REPLICATED, ROW_PARALLEL, FUSED, FUSED_WIDTHS, UNSUPPORTED, FACT_COUNT };
typedef const cs_py *facts[FACT_COUNT];

typedef struct {
    cs_zero_store *store;
    const cs_catalog *shards; /* by rank */
    int tp;
    facts *facts; /* by the origin of the first rank's shard, which tied names share */
    cs_view *view;
    /* Of the tensor being joined. */
    size_t *olds; /* by rank, its shard in the view's source */
    cs_link *links;
    size_t link_count;
} joining;

static cs_status refuse_layout(const char *why) {
    return cs_fail(CS_UNSUPPORTED,
                   "it is split by model parallelism (AutoTP or Megatron) but %s; load it with its "
                   "own trainer, and save the whole model",
                   why);
}

/* ---- Reading the info ---- */

/* AutoTP's regular expressions are names, escaped and anchored. Megatron-DeepSpeed's are not. */
static cs_status record(const joining *self, const cs_py *pattern, int kind, const cs_py *fact) {
    const char *at = cs_py_string(pattern);
    if (!at || *at++ != '^')
        return refuse_layout("does not name its parameters");
    CS_SCOPED(cs_text) name = {0};
    for (; *at && !strchr("$.*+?|()[]{}", *at); at++) {
        at += at[0] == '\\' && at[1];
        cs_text_append(&name, at, 1);
    }
    CS_TRY(cs_text_status(&name));
    if (strcmp(at, "$") != 0 || !name.data)
        return refuse_layout("does not name its parameters");
    size_t index;
    if (cs_catalog_find(self->shards, name.data, &index)) /* a frozen one may have been left out */
        self->facts[self->shards->tensors[index].origin][kind] = fact;
    return CS_OK;
}

/* `patterns` is a list of them, or a dict from each to its fact. */
static cs_status record_all(const joining *self, const cs_py *patterns, int kind,
                            const cs_py *fact) {
    for (size_t i = 0; i < cs_py_length(patterns); i++)
        CS_TRY(record(self, cs_py_item(patterns, i), kind, fact));
    for (size_t i = 0; i < cs_py_entries(patterns); i++)
        CS_TRY(record(self, cs_py_key(patterns, i), kind, cs_py_value(patterns, i)));
    return CS_OK;
}

static cs_status read_info(const joining *self, const cs_py *info) {
    const cs_py *affine = cs_py_get(info, "affine_map");
    int64_t version;
    if (cs_py_integer(cs_py_get(affine, "version"), &version) && version > AFFINE_MAP_VERSION)
        return refuse_layout("has an affine_map of a later version");
    CS_TRY(record_all(self, cs_py_get(affine, "params"), AFFINE_MAP, NULL));
    CS_TRY(record_all(self, cs_py_get(info, "tp_replicated_parameter_patterns"), REPLICATED, info));
    CS_TRY(record_all(self, cs_py_get(info, "parameter_with_row_parallelism_patterns"),
                      ROW_PARALLEL, info));
    CS_TRY(record_all(self, cs_py_get(info, "sub_param_shard_widths"), FUSED_WIDTHS, NULL));
    CS_TRY(record_all(self, cs_py_get(info, "autotp_unsupported_parameter_patterns"), UNSUPPORTED,
                      NULL));
    const cs_py *fused = cs_py_get(info, "parameter_with_sub_params");
    for (size_t i = 0; i < cs_py_length(fused); i++)
        CS_TRY(record_all(self, cs_py_get(cs_py_item(fused, i), "patterns"), FUSED,
                          cs_py_item(fused, i)));
    /* An info that names none of these tensors would have them all joined by rows. */
    for (size_t i = 0; i < self->shards->count; i++) {
        const cs_py *const *known = self->facts[self->shards->tensors[i].origin];
        if (known[AFFINE_MAP] || known[REPLICATED] || known[ROW_PARALLEL])
            return CS_OK;
    }
    return refuse_layout("does not record how");
}

/* ---- Placing a rank's pieces ---- */

static const cs_shape *shard_shape(const joining *self, int rank) {
    return &cs_view_source(self->view)->tensors[self->olds[rank]].shape;
}

/* The first rank that has a box of the tensor supplies it. */
static cs_status add_piece(joining *self, cs_region to, cs_region from) {
    int ndim = to.shape.ndim;
    size_t size = (size_t)ndim * sizeof(int64_t);
    if (from.shape.ndim != ndim || memcmp(to.box.size, from.box.size, size) != 0 ||
        !cs_box_fits(&to.box, &to.shape) || !cs_box_fits(&from.box, &from.shape))
        return cs_fail(CS_DAMAGED, "its shard %s does not fit %s", cs_shape_label(&from.shape).text,
                       cs_shape_label(&to.shape).text);
    if (cs_box_count(&to.box, ndim) > 0)
        for (const cs_link *link = self->links; link < self->links + self->link_count; link++)
            if (memcmp(link->to.box.offset, to.box.offset, size) == 0 &&
                memcmp(link->to.box.size, to.box.size, size) == 0)
                return cs_zero_store_add_replica(self->store, &link->from, &from);
    CS_TRY(CS_GROW(self->links, self->link_count));
    self->links[self->link_count++] = cs_link_of(to, from);
    return CS_OK;
}

/* A side of an affine piece is [offset, strides]. With row-major strides, that is a box. */
static bool read_box(cs_region *region, const cs_py *side, const cs_shape *size) {
    int64_t offset, row_major[CS_MAX_DIMS];
    cs_shape strides;
    if (!cs_py_integer(cs_py_item(side, 0), &offset) || offset < 0 ||
        offset > cs_shape_count(&region->shape) || !cs_py_sizes(cs_py_item(side, 1), &strides) ||
        strides.ndim != region->shape.ndim || size->ndim != strides.ndim)
        return false;
    cs_shape_strides(row_major, &region->shape);
    for (int d = 0; d < size->ndim; d++) {
        if (row_major[d] == 0 || (size->dims[d] > 1 && strides.dims[d] != row_major[d]))
            return false;
        region->box.offset[d] = offset / row_major[d];
        region->box.size[d] = size->dims[d];
        offset %= row_major[d];
    }
    return true;
}

static cs_status add_affine_pieces(joining *self, cs_region whole, int rank, const cs_py *pieces) {
    int64_t left = cs_shape_count(shard_shape(self, rank));
    for (size_t i = 0; i < cs_py_length(pieces) && left >= 0; i++) {
        const cs_py *piece = cs_py_item(pieces, i);
        cs_region to = whole, from = cs_region_of(self->olds[rank], shard_shape(self, rank));
        cs_shape size;
        if (!cs_py_shape(cs_py_get(piece, "shape"), &size))
            return cs_py_refuse_shape();
        if (cs_shape_count(&size) == 0)
            continue;
        if (cs_py_get(piece, "scale") || !read_box(&to, cs_py_get(piece, "source"), &size) ||
            !read_box(&from, cs_py_get(piece, "dest"), &size))
            return refuse_layout("in pieces that are scaled or rearranged");
        CS_TRY(add_piece(self, to, from));
        left -= cs_shape_count(&size);
    }
    return left == 0 ? CS_OK
                     : cs_fail(CS_DAMAGED, "the affine_map does not describe rank %d's shard %s",
                               rank, cs_shape_label(shard_shape(self, rank)).text);
}

static cs_status join_by_map(joining *self, const char *name, const cs_py *map) {
    cs_shape shape;
    size_t tensor;
    if (!cs_py_shape(cs_py_get(map, "logical_shape"), &shape))
        return cs_py_refuse_shape();
    CS_TRY(cs_view_add(&tensor, self->view, name, &shape));
    const cs_py *ranks = cs_py_get(map, "ranks"); /* a dict, in the ranks' order */
    for (int rank = 0; rank < self->tp; rank++)
        CS_TRY(add_affine_pieces(self, cs_region_of(tensor, &shape), rank,
                                 cs_py_get(cs_py_value(ranks, (size_t)rank), "pieces")));
    return CS_OK;
}

static cs_status join_replicas(joining *self, const char *name, int ranks) {
    size_t tensor;
    CS_TRY(cs_view_add(&tensor, self->view, name, shard_shape(self, 0)));
    for (int rank = 0; rank < ranks; rank++)
        CS_TRY(add_piece(self, cs_region_of(tensor, shard_shape(self, 0)),
                         cs_region_of(self->olds[rank], shard_shape(self, rank))));
    return CS_OK;
}

/* A fused parameter has sections along `dim`, such as Q, K and V, and each rank has a part of each.
 * The info gives the parts' widths, or the sections' sizes, or how many equal sections there are.
 */
typedef struct {
    int64_t dim, sections;
    const cs_py *widths, *sizes;
} sectioning;

static int64_t width_of(const joining *self, const sectioning *split, int64_t section, int rank) {
    int64_t width = -1;
    if (split->widths)
        cs_py_integer(cs_py_item(cs_py_item(split->widths, (size_t)section), (size_t)rank), &width);
    else if (cs_py_integer(cs_py_item(split->sizes, (size_t)section), &width))
        width /= self->tp;
    else
        width = shard_shape(self, rank)->dims[split->dim] / split->sections;
    return width;
}

static cs_status join_sections(joining *self, const char *name, const sectioning *split) {
    cs_shape shape = *shard_shape(self, 0);
    int64_t dim = split->dim;
    if (dim < 0 || dim >= shape.ndim || split->sections < 1 || split->sections > MAX_SECTIONS)
        return refuse_layout("along a dimension that it lacks");
    for (int rank = 1; rank < self->tp && shape.dims[dim] <= CS_MAX_ELEMENTS; rank++)
        shape.dims[dim] += shard_shape(self, rank)->dims[dim];
    if (shape.dims[dim] > CS_MAX_ELEMENTS)
        return cs_py_refuse_shape();
    size_t tensor;
    CS_TRY(cs_view_add(&tensor, self->view, name, &shape));
    cs_region to = cs_region_of(tensor, &shape);
    for (int64_t section = 0; section < split->sections; section++) {
        for (int rank = 0; rank < self->tp; rank++) {
            cs_region from = cs_region_of(self->olds[rank], shard_shape(self, rank));
            for (int64_t earlier = 0; earlier < section; earlier++)
                from.box.offset[dim] += width_of(self, split, earlier, rank);
            to.box.size[dim] = from.box.size[dim] = width_of(self, split, section, rank);
            CS_TRY(add_piece(self, to, from));
            to.box.offset[dim] += to.box.size[dim];
        }
    }
    return CS_OK;
}

static cs_status place_shards(joining *self, const cs_tensor *first) {
    if (self->store->places[first->origin].is_joined)
        return join_replicas(self, first->name, 1);
    for (int rank = 1; rank < self->tp; rank++)
        if (self->olds[rank] == SIZE_MAX)
            return cs_fail(
                CS_DAMAGED,
                "tensor-parallel rank %d lacks it; the files are from different checkpoints", rank);
    const cs_py *const *known = self->facts[first->origin];
    if (known[UNSUPPORTED])
        return refuse_layout("in a way that DeepSpeed could not record");
    if (known[AFFINE_MAP])
        return join_by_map(self, first->name, known[AFFINE_MAP]);
    if (known[REPLICATED] || first->is_buffer)
        return join_replicas(self, first->name, self->tp);
    sectioning split = {known[ROW_PARALLEL] ? 1 : 0, 1, .widths = known[FUSED_WIDTHS]};
    if (known[FUSED]) {
        cs_py_integer(cs_py_get(known[FUSED], "partition_dim"), &split.dim);
        const cs_py *shape = cs_py_get(known[FUSED], "shape");
        if (cs_py_length(shape) != (size_t)first->shape.ndim)
            return refuse_layout("in pieces that are rearranged");
        split.sizes = cs_py_item(shape, (size_t)split.dim);
        if (!cs_py_integer(split.sizes, &split.sections))
            split.sections = (int64_t)cs_py_length(split.sizes);
    }
    return join_sections(self, first->name, &split);
}

/* ---- The view ---- */

/* In stage 3, only the first rank records the second names of tied parameters. */
static bool find_shard(size_t *index, const joining *self, int rank, const cs_tensor *first) {
    const cs_catalog *firsts = self->shards;
    bool found = cs_catalog_find(&self->shards[rank], first->name, index);
    for (size_t i = 0; !found && i < firsts->count; i++)
        found = firsts->tensors[i].origin == first->origin &&
                cs_catalog_find(&self->shards[rank], firsts->tensors[i].name, index);
    return found;
}

static cs_status join_tensor(joining *self, const cs_tensor *first) {
    size_t before = 0, index;
    for (int rank = 0; rank < self->tp; before += self->shards[rank++].count)
        self->olds[rank] = find_shard(&index, self, rank, first) ? before + index : SIZE_MAX;
    self->link_count = 0;
    CS_TRY(cs_blame(place_shards(self, first), "%s", first->name));
    for (size_t i = 0; i < self->link_count; i++)
        CS_TRY(cs_view_link(self->view, &self->links[i]));
    /* What the links leave are replicas. A shard that the first rank lacks stays, and is refused.
     */
    for (int rank = 0; rank < self->tp; rank++)
        if (self->olds[rank] != SIZE_MAX)
            cs_view_drop(self->view, self->olds[rank]);
    return CS_OK;
}

static cs_status join_all(joining *self, cs_contents *contents, const cs_py *info) {
    CS_TRY(CS_NEW(self->facts, self->store->place_count));
    CS_TRY(CS_NEW(self->olds, self->tp));
    CS_TRY(read_info(self, info));
    for (int rank = 0; rank < self->tp; rank++) {
        for (size_t i = 0; i < self->shards[rank].count; i++) {
            const cs_tensor *shard = &self->shards[rank].tensors[i];
            cs_path name;
            CS_TRY(cs_path_printf(&name, "%s of mp_rank_%02d", shard->name, rank));
            CS_TRY(cs_catalog_add(&contents->catalog, name.text, shard));
        }
    }
    CS_TRY(cs_view_begin(&self->view, &contents->store, &contents->catalog));
    for (size_t i = 0; i < self->shards->count; i++)
        CS_TRY(join_tensor(self, &self->shards->tensors[i]));
    return cs_view_end(self->view);
}

cs_status cs_autotp_join(cs_contents *contents, const cs_catalog *shards, int tp,
                         const cs_py *info) {
    joining self = {(cs_zero_store *)contents->store, shards, .tp = tp};
    cs_status status = join_all(&self, contents, info);
    free((void *)self.facts);
    free(self.olds);
    free(self.links);
    return status;
}
