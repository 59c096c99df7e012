/* Which boxes of a tensor each rank holds.
 *
 * A rank starts with the whole tensor, and each placement in turn narrows one dimension to the
 * share of the rank's index along that axis. The sections' axis leaves a range of every section,
 * and so several boxes. The axes after it divide those ranges as if they were joined. */
#include "layout/split.h"

#include "base/dtype.h"
#include "base/memory.h"

/* What is left of one dimension: a range of each section, or just one. Any may be empty. */
typedef struct {
    int count;
    cs_range ranges[CS_MAX_SECTIONS];
} extent;

static void set_whole(extent *left, int64_t length) {
    left->count = 1;
    left->ranges[0] = (cs_range){0, length};
}

static int64_t joined_length(const extent *left) {
    int64_t length = 0;
    for (int r = 0; r < left->count; r++)
        length += cs_range_length(left->ranges[r]);
    return length;
}

/* As PyTorch's DTensor divides a dimension: equal shares, with the last ones short or empty. */
static cs_range share(cs_range whole, int parts, int index) {
    int64_t each = CS_CEIL_DIV(cs_range_length(whole), parts);
    return (cs_range){CS_MIN(whole.end, whole.begin + index * each),
                      CS_MIN(whole.end, whole.begin + (index + 1) * each)};
}

/* On an axis of one rank the sections stay together, as one box. */
static bool divides_sections(const cs_split *split, cs_axis axis, int size) {
    return split->section_count > 0 && axis == split->section_axis && size > 1;
}

/* Keeps the share of `index` along an axis of `size`. */
static void narrow(extent *left, const cs_split *split, cs_axis axis, int size, int index) {
    int64_t start = 0;
    if (divides_sections(split, axis, size)) {
        left->count = split->section_count;
        for (int s = 0; s < split->section_count; start += split->sections[s++]) {
            int repeats = cs_section_repeats(split, s, size);
            cs_range section = {start, start + split->sections[s]};
            left->ranges[s] = share(section, size / repeats, index / repeats);
        }
        return;
    }
    cs_range kept = share((cs_range){0, joined_length(left)}, size, index);
    for (cs_range *range = left->ranges; range < left->ranges + left->count; range++) {
        int64_t length = cs_range_length(*range);
        *range = (cs_range){range->begin + CS_MIN(CS_MAX(kept.begin - start, 0), length),
                            range->begin + CS_MIN(CS_MAX(kept.end - start, 0), length)};
        start += length;
    }
}

static bool starts_dimension(const cs_split *split, int p) {
    return p == 0 || split->placements[p - 1].dim != split->placements[p].dim;
}

/* Some indices of one axis: from `first`, in steps of `step`, and below `end`. */
typedef struct {
    int first, step, end;
} index_set;

/* Where a confined tensor is. An axis of one rank confines nothing, so that any split serves on a
 * mesh of one rank, which is how whole tensors are described. */
static index_set confined_to(cs_axis_placement on, int size) {
    return size == 1 ? (index_set){0, 1, 1}
                     : (index_set){on.first, CS_MAX(on.last - on.first, 1), on.last + 1};
}

/* The set's lowest index from `index` on; if it has none, one that is not below its end. */
static int next_index(index_set set, int index) {
    return set.first + CS_CEIL_DIV(CS_MAX(index - set.first, 0), set.step) * set.step;
}

static bool has_index(index_set set, int index) {
    return index >= set.first && index < set.end && next_index(set, index) == index;
}

/* For each axis, the indices that have the same local tensor as the rank at `at`. */
static void find_copies(index_set copies[CS_AXIS_COUNT], const cs_split *split, cs_mesh mesh,
                        cs_coordinate at) {
    CS_FOR_EACH_AXIS (axis)
        copies[axis] = (index_set){0, 1, cs_axis_size(mesh, axis)};
    for (int p = 0; p < split->count; p++) {
        cs_axis_placement on = split->placements[p];
        int index = at.index[on.axis];
        index_set confined = confined_to(on, copies[on.axis].end);
        copies[on.axis] = on.dim == CS_NO_DIM && has_index(confined, index)
                              ? confined
                              : (index_set){index, 1, index + 1};
    }
}

/* The ranks that have the same values are numbered in the order of the mesh. */
static void number_copies(cs_held_box *held, const index_set *copies, cs_mesh mesh,
                          cs_coordinate at) {
    held->copy = 0;
    held->copies = 1;
    CS_FOR_EACH_AXIS (axis) {
        index_set set = copies[axis];
        if (set.end - set.first > 1) {
            int count = CS_CEIL_DIV(set.end - set.first, set.step);
            held->copy = held->copy * count + (at.index[axis] - set.first) / set.step;
            held->copies *= count;
        }
        at.index[axis] = set.first;
    }
    held->first_holder = cs_mesh_rank(mesh, at);
}

int cs_split_twin(const cs_split *split, cs_mesh mesh, int rank) {
    mesh = cs_split_mesh(split, mesh);
    index_set copies[CS_AXIS_COUNT];
    cs_coordinate at = cs_mesh_coordinate(mesh, rank);
    find_copies(copies, split, mesh, at);
    CS_FOR_EACH_AXIS (axis)
        at.index[axis] = copies[axis].first;
    return cs_mesh_rank(mesh, at);
}

void cs_split_holding(cs_holding *holding, const cs_split *split, const cs_shape *shape,
                      cs_mesh mesh, int rank) {
    mesh = cs_split_mesh(split, mesh);
    cs_coordinate at = cs_mesh_coordinate(mesh, rank);
    cs_box box = cs_box_whole(shape);
    extent sections;
    int8_t section_dim = CS_NO_DIM;
    holding->count = 0;
    for (const cs_axis_placement *on = split->placements; on < split->placements + split->count;
         on++) {
        int size = cs_axis_size(mesh, on->axis), index = at.index[on->axis];
        if (on->dim == CS_NO_DIM) {
            if (has_index(confined_to(*on, size), index))
                continue;
            holding->local = (cs_shape){.ndim = 1};
            return;
        }
        if (on->dim == section_dim || divides_sections(split, on->axis, size)) {
            section_dim = on->dim;
            narrow(&sections, split, on->axis, size, index);
            box.size[on->dim] = joined_length(&sections);
        } else if (size > 1) {
            cs_range kept = share((cs_range){0, box.size[on->dim]}, size, index);
            box.offset[on->dim] += kept.begin;
            box.size[on->dim] = cs_range_length(kept);
        }
    }
    holding->local = cs_box_shape(&box, shape->ndim);
    if (cs_shape_count(&holding->local) == 0)
        return;

    index_set copies[CS_AXIS_COUNT];
    find_copies(copies, split, mesh, at);
    cs_box local = cs_box_whole(&holding->local);
    for (int s = 0; s < (section_dim == CS_NO_DIM ? 1 : sections.count); s++) {
        if (section_dim != CS_NO_DIM) {
            if (cs_range_length(sections.ranges[s]) == 0)
                continue;
            local.offset[section_dim] += holding->count > 0 ? local.size[section_dim] : 0;
            box.offset[section_dim] = sections.ranges[s].begin;
            box.size[section_dim] = local.size[section_dim] = cs_range_length(sections.ranges[s]);
            int repeats = cs_section_repeats(split, s, cs_axis_size(mesh, split->section_axis));
            int first = at.index[split->section_axis] / repeats * repeats;
            copies[split->section_axis] = (index_set){first, 1, first + repeats};
        }
        cs_held_box *held = &holding->boxes[holding->count++];
        held->global = box;
        held->local = local;
        number_copies(held, copies, mesh, at);
    }
}

/* An axis that divides n elements gives nothing to its indices from n on, and no share is longer
 * than the first. So along each axis, only a known set of indices may hold anything. */
static void find_holders(index_set holders[CS_AXIS_COUNT], const cs_split *split,
                         const cs_shape *shape, cs_mesh mesh) {
    CS_FOR_EACH_AXIS (axis)
        holders[axis] = (index_set){0, 1, cs_axis_size(mesh, axis)};
    extent left;
    for (int p = 0; p < split->count; p++) {
        cs_axis_placement on = split->placements[p];
        int size = holders[on.axis].end;
        if (on.dim == CS_NO_DIM) {
            holders[on.axis] = confined_to(on, size);
            continue;
        }
        if (starts_dimension(split, p))
            set_whole(&left, shape->dims[on.dim]);
        if (!divides_sections(split, on.axis, size))
            holders[on.axis].end = (int)CS_MIN(size, joined_length(&left));
        narrow(&left, split, on.axis, size, 0);
    }
}

/* Counts on as an odometer does, from the outermost axis whose index is not a holder's. */
int cs_split_next_holder(const cs_split *split, const cs_shape *shape, cs_mesh mesh, int rank) {
    if (rank >= cs_mesh_size(mesh) || cs_shape_count(shape) == 0)
        return cs_mesh_size(mesh);
    mesh = cs_split_mesh(split, mesh);
    index_set holders[CS_AXIS_COUNT];
    find_holders(holders, split, shape, mesh);

    cs_coordinate at = cs_mesh_coordinate(mesh, rank);
    int axis = 0;
    while (has_index(holders[axis], at.index[axis]))
        if (++axis == CS_AXIS_COUNT)
            return rank;
    while (next_index(holders[axis], at.index[axis]) >= holders[axis].end) {
        if (--axis < 0)
            return cs_mesh_size(mesh);
        at.index[axis]++;
    }
    at.index[axis] = next_index(holders[axis], at.index[axis]);
    while (++axis < CS_AXIS_COUNT)
        at.index[axis] = holders[axis].first;
    return cs_mesh_rank(mesh, at);
}

/* ---- Size classes ----
 *
 * Asking every rank about every tensor is too slow for a large mesh, and most ranks hold as much
 * as their neighbours. Along an axis, the sizes of the boxes change only at a share that contains
 * the end of a section or of the dimension, and at the share after it. A search tries those few
 * indices for the first placement, and for what each leaves, those of the next placement, and so
 * on. The ranks at which it arrives have, between them, every size that occurs. */

typedef struct {
    const cs_split *split;
    const cs_shape *shape;
    cs_mesh mesh; /* as the tensor sees it */
    void (*visit)(void *context, int rank);
    void *context;
} size_search;

/* Indices along one axis at which sizes may change. */
typedef struct {
    int size, count;
    int indices[1 + 2 * CS_MAX_SECTIONS];
} change_list;

/* Adds the first index of share number `number` and of the next, which `repeats` indices hold. */
static void add_changes(change_list *list, int64_t number, int repeats) {
    for (int64_t index = number * repeats; index <= (number + 1) * repeats; index += repeats) {
        bool is_new = index < list->size;
        for (int i = 0; is_new && i < list->count; i++)
            is_new = list->indices[i] != index;
        if (is_new)
            list->indices[list->count++] = (int)index;
    }
}

/* The number of the share that contains `position`, when `length` is divided into `parts`. */
static int64_t share_number(int64_t position, int64_t length, int parts) {
    return position / CS_MAX(CS_CEIL_DIV(length, parts), 1);
}

static void list_changes(change_list *list, const cs_split *split, cs_axis_placement on,
                         const extent *left) {
    if (on.dim == CS_NO_DIM) {
        add_changes(list, on.first, 1);
        add_changes(list, on.last, 1);
    } else if (divides_sections(split, on.axis, list->size)) {
        for (int s = 0; s < split->section_count; s++) {
            int repeats = cs_section_repeats(split, s, list->size);
            int64_t length = split->sections[s];
            add_changes(list, share_number(length, length, list->size / repeats), repeats);
        }
    } else {
        int64_t end = 0, length = joined_length(left);
        for (int r = 0; r < left->count; r++) {
            end += cs_range_length(left->ranges[r]);
            add_changes(list, share_number(end, length, list->size), 1);
        }
    }
}

/* Goes on from placement `p`, given what those before it leave of their last dimension. */
static void search_sizes(const size_search *search, int p, extent left, cs_coordinate at) {
    const cs_split *split = search->split;
    if (p == split->count) {
        search->visit(search->context, cs_mesh_rank(search->mesh, at));
        return;
    }
    cs_axis_placement on = split->placements[p];
    if (on.dim != CS_NO_DIM && starts_dimension(split, p))
        set_whole(&left, search->shape->dims[on.dim]);
    change_list changes = {cs_axis_size(search->mesh, on.axis), .count = 1};
    list_changes(&changes, split, on, &left);
    for (int i = 0; i < changes.count; i++) {
        extent kept = left;
        at.index[on.axis] = changes.indices[i];
        narrow(&kept, split, on.axis, changes.size, changes.indices[i]);
        search_sizes(search, p + 1, kept, at);
    }
}

/* Bit `axis` of `changes[index]` is set if sizes may change at that index of that axis. */
typedef struct {
    uint8_t *changes;
    cs_mesh mesh;
    bool folds_ep;
} change_marks;

static void mark_change(void *context, int rank) {
    const change_marks *marks = context;
    cs_coordinate at = cs_mesh_coordinate(marks->mesh, rank);
    CS_FOR_EACH_AXIS (axis)
        marks->changes[at.index[axis]] |= (uint8_t)(1 << axis);
    /* Where sizes change partway along a folded ep, the next index of dp differs from this one. */
    if (marks->folds_ep && at.index[CS_EP] > 0)
        marks->changes[at.index[CS_DP] + 1] |= 1 << CS_DP;
}

void cs_size_classes_mark(uint8_t *changes, const cs_split *split, const cs_shape *shape,
                          cs_mesh mesh) {
    change_marks marks = {changes, mesh, !cs_split_placement(split, CS_EP)};
    size_search search = {split, shape, cs_split_mesh(split, mesh), mark_change, &marks};
    search_sizes(&search, 0, (extent){0}, (cs_coordinate){0});
}

/* A rank joins the class of the one before it along any axis where nothing changes at its index. */
int cs_size_classes_number(int *class_of, const uint8_t *changes, cs_mesh mesh, cs_ranks ranks) {
    int count = 0;
    for (int i = 0; i < ranks.count; i++) {
        cs_coordinate at = cs_mesh_coordinate(mesh, ranks.first + i);
        int stride = cs_mesh_size(mesh), alike = -1;
        CS_FOR_EACH_AXIS (axis) {
            stride /= cs_axis_size(mesh, axis);
            if (at.index[axis] > 0 && !(changes[at.index[axis]] & 1 << axis))
                alike = i - stride;
        }
        class_of[i] = alike >= 0 ? class_of[alike] : count++;
    }
    return count;
}

typedef struct {
    size_search search;
    cs_dtype dtype;
    bool on_bytes;
} byte_check;

static void check_bytes(void *context, int rank) {
    byte_check *check = context;
    const size_search *of = &check->search;
    cs_holding holding;
    cs_split_holding(&holding, of->split, of->shape, of->mesh, rank);
    for (int b = 0; b < holding.count; b++)
        check->on_bytes &= cs_box_on_bytes(&holding.boxes[b].global, of->shape, check->dtype);
}

/* A box starts where others end, so it is enough to try each size that occurs. */
bool cs_split_on_bytes(const cs_split *split, const cs_shape *shape, cs_dtype dtype, cs_mesh mesh) {
    byte_check check = {
        {split, shape, cs_split_mesh(split, mesh), check_bytes, &check}, dtype, true};
    if (!cs_dtype_fills_bytes(dtype, 1))
        search_sizes(&check.search, 0, (extent){0}, (cs_coordinate){0});
    return check.on_bytes;
}

/* ---- Ranges of a local tensor ---- */

/* Sections are joined in order, so a local tensor keeps the whole one's order, as a box does. */
cs_range cs_holding_overlap(const cs_holding *holding, const cs_shape *shape, cs_range range) {
    cs_range local = {0, 0};
    for (int b = 0; b < holding->count; b++) {
        cs_range part = cs_box_overlap(&holding->boxes[b].global, shape, range);
        local.begin += part.begin;
        local.end += part.end;
    }
    return local;
}

cs_stretch cs_holding_stretch(const cs_holding *holding, cs_range range) {
    int replicas = 0;
    for (int b = 0; b < holding->count; b++)
        replicas += holding->boxes[b].copy > 0;
    for (int b = 0; replicas > 0 && replicas < holding->count && b < holding->count; b++) {
        const cs_box *box = &holding->boxes[b].local;
        cs_range part = cs_box_overlap(box, &holding->local, range);
        if (part.begin == part.end)
            continue;
        cs_runs runs = cs_runs_of(box, &holding->local, part, 0);
        cs_range run = cs_runs_peek(&runs);
        if (run.begin == range.begin)
            return (cs_stretch){run, holding->boxes[b].copy > 0};
    }
    return (cs_stretch){range, replicas > 0};
}
