#include "tensor/view.h"

#include "base/memory.h"

#include <assert.h>
#include <string.h>

/* Reading a source in runs of at least this many elements costs no more than reading it whole. */
#define LONG_RUN 2048

/* What becomes of an old tensor. */
typedef struct {
    bool is_linked, is_dropped;
    int64_t taken;     /* by the links that repeat no earlier one */
    bool is_scattered; /* some of it is read twice, or in short runs */
} fate;

struct cs_view {
    cs_store store;
    cs_catalog *catalog; /* the store's, while it is being made; a tensor's origin is its number */
    const cs_catalog *source;
    cs_catalog owned; /* whichever of those two is not the caller's */
    fate *fates;
    cs_link *links; /* at the end, in the order of the new tensors' numbers */
    size_t link_count;
    size_t *first_sources; /* by number: the old tensor of its first link, even an empty one */
    size_t *first_links;   /* by number, and one more */
};

cs_region cs_region_of(size_t tensor, const cs_shape *shape) {
    return (cs_region){tensor, *shape, cs_box_whole(shape)};
}

cs_link cs_link_of(cs_region to, cs_region from) {
    return (cs_link){to, from, {0, 1, 2, 3, 4, 5, 6, 7}};
}

/* Whether the region is a box of the tensor itself, apart from a leading dimension of 1. */
static bool is_own_box(const cs_region *region, const cs_shape *own) {
    int extra = region->shape.ndim - own->ndim;
    return (extra == 0 || extra == 1) && memcmp(region->shape.dims + extra, own->dims,
                                                (size_t)own->ndim * sizeof *own->dims) == 0;
}

static cs_status list(cs_ref tensor, const cs_piece_query *query) {
    const cs_view *self = (const cs_view *)tensor.store;
    const size_t *first = &self->first_links[cs_ref_tensor(tensor)->origin];
    for (const cs_link *link = self->links + first[0]; link < self->links + first[1]; link++) {
        int64_t row_major[CS_MAX_DIMS], strides[CS_MAX_DIMS];
        cs_shape_strides(row_major, &link->from.shape);
        for (int d = 0; d < link->to.shape.ndim; d++)
            strides[d] = row_major[link->order[d]];
        cs_piece piece = {&link->to.shape,
                          link->to.box,
                          .source = {self->store.inner, link->from.tensor, tensor.role},
                          .first = cs_box_span(&link->from.box, &link->from.shape).begin,
                          .strides = strides,
                          .is_exclusive = !self->fates[link->from.tensor].is_scattered};
        if (cs_shape_equal(piece.shape, &cs_ref_tensor(tensor)->shape))
            piece.shape = &cs_ref_tensor(tensor)->shape;
        piece.is_box_of_source = is_own_box(&link->from, &cs_ref_tensor(piece.source)->shape);
        CS_TRY(query->visit(query->user, &piece));
    }
    return CS_OK;
}

static void free_view(cs_store *store) {
    cs_view *self = (cs_view *)store;
    cs_catalog_free(&self->owned);
    free(self->fates);
    free(self->links);
    free(self->first_sources);
    free(self->first_links);
    free(self);
}

static const cs_store_ops ops = {.list = list, .free = free_view};

cs_status cs_view_wrap(cs_view **view, cs_store **store) {
    CS_TRY(CS_NEW(*view, 1));
    cs_view *self = *view;
    *self = (cs_view){cs_store_around(*store, &ops, &self->owned), &self->owned,
                      .source = (*store)->catalog};
    cs_catalog_init(&self->owned);
    *store = &self->store;
    return CS_NEW(self->fates, self->source->count);
}

cs_status cs_view_begin(cs_view **view, cs_store **store, cs_catalog *catalog) {
    CS_TRY(cs_view_wrap(view, store));
    cs_view *self = *view;
    cs_store_move_catalog(self->store.inner, &self->owned, catalog);
    self->source = &self->owned;
    self->store.catalog = self->catalog = catalog;
    return CS_OK;
}

const cs_catalog *cs_view_source(const cs_view *view) {
    return view->source;
}

cs_status cs_view_add(size_t *tensor, cs_view *view, const char *name, const cs_shape *shape) {
    *tensor = view->catalog->count;
    CS_TRY(CS_GROW(view->first_sources, *tensor));
    view->first_sources[*tensor] = 0;
    return cs_catalog_add(view->catalog, name, &(cs_tensor){.shape = *shape, .origin = *tensor});
}

static bool fits(const cs_region *region, const cs_tensor *tensor, cs_dtype dtype) {
    return cs_shape_count(&region->shape) == cs_shape_count(&tensor->shape) &&
           cs_box_fits(&region->box, &region->shape) &&
           cs_box_on_bytes(&region->box, &region->shape, dtype);
}

/* The length of the runs of elements that are contiguous on both sides. */
static int64_t run_length(const cs_link *link) {
    int64_t to[CS_MAX_DIMS], from[CS_MAX_DIMS], run = 1;
    cs_shape_strides(to, &link->to.shape);
    cs_shape_strides(from, &link->from.shape);
    for (int d = link->to.shape.ndim; d-- > 0;)
        if (to[d] == run && from[link->order[d]] == run)
            run *= link->to.box.size[d];
    return run;
}

cs_status cs_view_link(cs_view *view, const cs_link *link) {
    assert(link->to.tensor < view->catalog->count && link->from.tensor < view->source->count);
    cs_tensor *to = &view->catalog->tensors[link->to.tensor];
    const cs_tensor *from = &view->source->tensors[link->from.tensor];
    cs_dtype dtype = from->dtype[CS_WORKING];
    int ndim = link->to.shape.ndim;
    int64_t count = cs_box_count(&link->to.box, ndim), run = run_length(link);
    bool agree = link->from.shape.ndim == ndim && fits(&link->to, to, dtype) &&
                 fits(&link->from, from, dtype) && cs_dtype_fills_bytes(dtype, run);
    for (int d = 0; d < ndim; d++)
        agree &= link->to.box.size[d] == link->from.box.size[link->order[d]];
    if (!agree)
        return cs_fail(CS_DAMAGED, "%s %s does not fit its place in %s %s", from->name,
                       cs_shape_label(&from->shape).text, to->name,
                       cs_shape_label(&to->shape).text);
    if (to->dtype[CS_WORKING] != CS_NO_DTYPE &&
        memcmp(to->dtype, from->dtype, sizeof to->dtype) != 0)
        return cs_fail(
            CS_DAMAGED,
            "%s has other dtypes or roles than the rest of %s, as when only some of its parts were "
            "frozen; `coloshard merge` with {dtype} gives the weights alone, in one dtype",
            from->name, to->name);
    if (to->dtype[CS_WORKING] == CS_NO_DTYPE)
        view->first_sources[link->to.tensor] = link->from.tensor;
    memcpy(to->dtype, from->dtype, sizeof to->dtype);
    to->is_buffer = from->is_buffer;
    to->rounds_to = from->rounds_to;
    view->fates[link->from.tensor].is_linked = true;
    view->fates[link->from.tensor].is_scattered |= run < CS_MIN(count, LONG_RUN);
    if (count == 0)
        return CS_OK;
    CS_TRY(CS_GROW(view->links, view->link_count));
    view->links[view->link_count++] = *link;
    return CS_OK;
}

cs_status cs_view_tie(cs_view *view, const char *alias, const char *name) {
    return cs_pairs_add(&view->catalog->ties, alias, name);
}

void cs_view_drop(cs_view *view, size_t tensor) {
    view->fates[tensor].is_dropped = true;
}

/* Boxes of two reshapings are taken to overlap unless one ends before the other begins. */
static bool may_overlap(const cs_region *a, const cs_region *b) {
    if (cs_shape_equal(&a->shape, &b->shape))
        return cs_boxes_intersect(&a->box, &b->box, a->shape.ndim);
    cs_range one = cs_box_span(&a->box, &a->shape), other = cs_box_span(&b->box, &b->shape);
    return one.begin < other.end && other.begin < one.end;
}

static int by_old_place(const void *a, const void *b) {
    const cs_region *left = &((const cs_link *)a)->from, *right = &((const cs_link *)b)->from;
    if (left->tensor != right->tensor)
        return left->tensor > right->tensor ? 1 : -1;
    int64_t one = cs_box_span(&left->box, &left->shape).begin,
            other = cs_box_span(&right->box, &right->shape).begin;
    return (one > other) - (one < other);
}

static int by_new_tensor(const void *a, const void *b) {
    size_t left = ((const cs_link *)a)->to.tensor, right = ((const cs_link *)b)->to.tensor;
    return (left > right) - (left < right);
}

/* A stack of all the experts of all layers has tens of thousands of links. In the order of their
 * starts, each needs comparing only with those since the last gap. */
static cs_status check_sources(cs_view *self) {
    qsort(self->links, self->link_count, sizeof *self->links, by_old_place);
    int64_t end = 0;
    for (size_t i = 0, first = 0; i < self->link_count; i++) {
        const cs_region *from = &self->links[i].from;
        cs_range span = cs_box_span(&from->box, &from->shape);
        if (from->tensor != self->links[first].from.tensor || span.begin >= end)
            first = i;
        end = first == i ? span.end : CS_MAX(end, span.end);
        bool repeats = false;
        for (size_t k = first; k < i; k++)
            repeats |= may_overlap(&self->links[k].from, from);
        self->fates[from->tensor].is_scattered |= repeats;
        self->fates[from->tensor].taken += repeats ? 0 : cs_box_count(&from->box, from->shape.ndim);
    }
    for (size_t i = 0; i < self->source->count; i++) {
        const cs_tensor *old = &self->source->tensors[i];
        const fate *its = &self->fates[i];
        if (!its->is_dropped && (!its->is_linked || its->taken < cs_shape_count(&old->shape)))
            return cs_fail(CS_UNSUPPORTED, "it is not known what becomes of %s%s %s",
                           its->is_linked ? "the rest of " : "", old->name,
                           cs_shape_label(&old->shape).text);
    }
    return CS_OK;
}

/* Takes the links of tensor `number`, which follow those of the tensor before it. */
static cs_status check_coverage(cs_view *self, size_t number) {
    const cs_tensor *tensor = &self->catalog->tensors[number];
    const cs_link *first = self->links + self->first_links[number], *link = first;
    int64_t missing = cs_shape_count(&tensor->shape);
    bool overlaps = false;
    for (; link < self->links + self->link_count && link->to.tensor == number; link++) {
        missing -= cs_box_count(&link->to.box, link->to.shape.ndim);
        for (const cs_link *earlier = first; earlier < link; earlier++)
            overlaps |= may_overlap(&earlier->to, &link->to);
    }
    self->first_links[number + 1] = (size_t)(link - self->links);
    if (overlaps || missing != 0 || tensor->dtype[CS_WORKING] == CS_NO_DTYPE)
        return cs_fail(CS_DAMAGED, "the parts of %s %s", tensor->name,
                       overlaps ? "overlap" : "leave a gap");
    return CS_OK;
}

static const char *source_name(const cs_view *self, const cs_tensor *tensor) {
    const size_t *first = &self->first_links[tensor->origin];
    return first[0] < first[1] ? self->source->tensors[self->links[*first].from.tensor].name
                               : "an empty tensor";
}

cs_status cs_view_end(cs_view *view) {
    CS_TRY(CS_GROW(view->links, view->link_count)); /* qsort needs an address, even for no links */
    CS_TRY(check_sources(view));
    qsort(view->links, view->link_count, sizeof *view->links, by_new_tensor);
    CS_TRY(CS_NEW(view->first_links, view->catalog->count + 1));
    for (size_t number = 0; number < view->catalog->count; number++)
        CS_TRY(check_coverage(view, number));
    size_t twice;
    if (cs_catalog_sort(view->catalog, &twice))
        return CS_OK;
    const cs_tensor *pair = &view->catalog->tensors[twice];
    return cs_fail(CS_UNSUPPORTED, "both %s and %s would be named %s; rename one",
                   source_name(view, pair), source_name(view, pair + 1), pair->name);
}

bool cs_view_find_source(cs_ref *source, cs_ref tensor) {
    if (tensor.store->ops != &ops)
        return false;
    const cs_view *self = (const cs_view *)tensor.store;
    *source = (cs_ref){self->store.inner, self->first_sources[cs_ref_tensor(tensor)->origin],
                       tensor.role};
    return true;
}

static cs_status link_back(cs_view *inverse, const cs_view *view, const cs_tensor *made) {
    size_t index;
    if (!cs_catalog_find(inverse->source, made->name, &index) ||
        !cs_shape_equal(&inverse->source->tensors[index].shape, &made->shape))
        return cs_fail(CS_DAMAGED, "it has no %s of the shape %s", made->name,
                       cs_shape_label(&made->shape).text);
    cs_view_drop(inverse, index); /* which matters only if it is empty, and so has no links */
    for (size_t i = view->first_links[made->origin]; i < view->first_links[made->origin + 1]; i++) {
        const cs_link *link = &view->links[i];
        cs_link back = {.to = link->from, .from = link->to};
        back.from.tensor = index;
        for (int d = 0; d < link->to.shape.ndim; d++)
            back.order[link->order[d]] = d;
        CS_TRY(cs_view_link(inverse, &back));
    }
    return CS_OK;
}

cs_status cs_view_invert(const cs_view *view, cs_store **store, cs_catalog *catalog) {
    cs_view *inverse;
    CS_TRY(cs_view_begin(&inverse, store, catalog));
    for (size_t i = 0, number; i < view->source->count; i++) {
        const cs_tensor *old = &view->source->tensors[i];
        CS_TRY(cs_view_add(&number, inverse, old->name, &old->shape));
        if (cs_shape_count(&old->shape) == 0)
            memcpy(catalog->tensors[number].dtype, old->dtype, sizeof old->dtype);
    }
    for (size_t i = 0; i < view->store.catalog->count; i++)
        CS_TRY(link_back(inverse, view, &view->store.catalog->tensors[i]));
    return cs_view_end(inverse);
}
