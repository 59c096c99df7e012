/* No stage of a plan keeps a record of what it does. A fate is found as the reader finds values: by
 * following pieces from store to store, down to the format's. So it cannot disagree with the job.
 */
#include "jobs/fates.h"

#include <string.h>

/* The way of one role of one tensor, so far. */
typedef struct {
    cs_ref *sources; /* in a format's store */
    size_t count;
    bool is_split, is_rearranged;
    const char *verbs[4]; /* of the pieces that compute */
} trail;

typedef struct {
    trail *trail;
    cs_ref tensor;
    cs_range range;
} step;

static cs_status follow(trail *self, cs_ref tensor, cs_range range);

static void add_verb(trail *self, const char *verb) {
    size_t at = 0;
    while (at + 1 < CS_LENGTH(self->verbs) && self->verbs[at] && self->verbs[at] != verb)
        at++;
    if (verb)
        self->verbs[at] = verb;
}

/* The part of its source that a piece covers. Where the values keep their order, that can be
 * narrowed to what is wanted of the piece. */
static cs_range range_in_source(trail *self, const cs_piece *piece, cs_range wanted) {
    int64_t reach = 0, count = 1;
    bool is_contiguous = true;
    for (int d = piece->shape->ndim; piece->strides && d-- > 0; count *= piece->box.size[d]) {
        if (piece->box.size[d] == 1)
            continue;
        self->is_rearranged |= piece->strides[d] <= reach;
        is_contiguous &= piece->strides[d] == count;
        reach += (piece->box.size[d] - 1) * piece->strides[d];
    }
    self->is_split |=
        cs_box_count(&piece->box, piece->shape->ndim) < cs_ref_range(piece->source).end;
    return cs_range_shift(is_contiguous ? wanted : (cs_range){0, reach + 1}, piece->first);
}

static cs_status follow_piece(void *user, const cs_piece *piece) {
    const step *self = user;
    cs_range wanted = cs_box_overlap(&piece->box, piece->shape, self->range);
    if (cs_range_length(wanted) == 0 && cs_range_length(self->range) > 0)
        return CS_OK;
    add_verb(self->trail, piece->verb);
    if (piece->source.store)
        return follow(self->trail, piece->source, range_in_source(self->trail, piece, wanted));
    if (piece->file)
        return CS_OK;
    cs_ref source = cs_transform_source(self->tensor);
    return follow(self->trail, source, cs_ref_range(source));
}

static cs_status follow(trail *self, cs_ref tensor, cs_range range) {
    cs_ref source;
    if (cs_range_length(range) == 0 && cs_view_find_source(&source, tensor))
        return follow(self, source, range); /* an empty tensor of a view has no pieces */
    if (tensor.store->inner)
        return cs_list_pieces(
            tensor, &(cs_piece_query){range, follow_piece, .user = &(step){self, tensor, range}});
    CS_TRY(CS_GROW(self->sources, self->count));
    self->sources[self->count++] = tensor;
    return CS_OK;
}

static int by_tensor(const void *a, const void *b) {
    const cs_ref *left = a, *right = b;
    return left->store != right->store
               ? strcmp(left->store->path, right->store->path)
               : (left->index > right->index) - (left->index < right->index);
}

/* Starts `self` anew, and leaves each source in it once. */
static cs_status trace(trail *self, cs_ref tensor) {
    *self = (trail){.sources = self->sources};
    CS_TRY(follow(self, tensor, cs_ref_range(tensor)));
    if (self->count > 1)
        qsort(self->sources, self->count, sizeof *self->sources, by_tensor);
    size_t found = self->count;
    self->count = 0;
    for (size_t i = 0; i < found; i++)
        if (self->count == 0 || by_tensor(&self->sources[self->count - 1], &self->sources[i]) != 0)
            self->sources[self->count++] = self->sources[i];
    return CS_OK;
}

typedef struct {
    const cs_plan *plan;
    const cs_write_options *options;
    const cs_store *stored; /* the format's store of the plan's source */
    trail trail;
    const char **names;
    cs_role (*roles)[CS_ROLE_COUNT]; /* by tensor of the target: the input's role for each */
    const char **reasons;            /* by stored tensor: why it is left out, or NULL */
} survey;

static void add_word(cs_label *words, bool applies, const char *word) {
    if (applies)
        *words = cs_label_printf("%s%s%s", words->text, *words->text ? ", " : "", word);
}

static cs_label describe(const survey *self, const cs_tensor *tensor) {
    const trail *way = &self->trail;
    cs_label how = {""};
    bool is_borrowed = false;
    int64_t stored = 0;
    for (size_t i = 0; i < way->count; i++) {
        is_borrowed |= way->sources[i].store != self->stored;
        stored += cs_ref_range(way->sources[i]).end;
    }
    add_word(&how, is_borrowed, "taken from the base");
    for (size_t i = CS_LENGTH(way->verbs); i-- > 0;)
        add_word(&how, way->verbs[i], way->verbs[i]);
    /* What is split and then joined again is whole. */
    add_word(&how, way->is_split && stored > cs_shape_count(&tensor->shape), "split");
    add_word(&how, way->count > 1, "joined");
    add_word(&how, way->is_rearranged, "reordered");
    bool is_renamed =
        way->count > 0 && strcmp(cs_ref_tensor(*way->sources)->name, tensor->name) != 0;
    add_word(&how, !*how.text,
             self->plan->source->init.enabled ? "initialized"
             : is_renamed                     ? "renamed"
                                              : "copied");
    return how;
}

static void set_reasons(survey *self, const char *reason) {
    for (size_t i = 0; i < self->trail.count; i++)
        if (self->trail.sources[i].store == self->stored)
            self->reasons[self->trail.sources[i].index] = reason;
}

/* The working role comes last, so that its trail is the one that is described. */
static cs_status report_written(survey *self, size_t index) {
    const cs_tensor *tensor = &self->plan->target.tensors[index];
    const trail *way = &self->trail;
    cs_fate fate = {tensor->name, .shape = tensor->shape};
    for (cs_role role = CS_ROLE_COUNT; role-- > CS_WORKING;) {
        if ((fate.roles[role].dtype = tensor->dtype[role]) == CS_NO_DTYPE)
            continue;
        CS_TRY(trace(&self->trail,
                     (cs_ref){self->plan->store, tensor->origin, self->roles[index][role]}));
        set_reasons(self, NULL);
        if (way->count > 0) {
            fate.roles[role].stored_role = way->sources->role;
            fate.roles[role].stored_dtype = cs_ref_dtype(*way->sources);
        }
    }
    for (size_t i = 0; i < way->count; i++) {
        CS_TRY(CS_GROW(self->names, i));
        self->names[i] = cs_ref_tensor(way->sources[i])->name;
    }
    cs_label how = describe(self, tensor);
    fate.stored = (cs_strings){self->names, way->count};
    fate.how = how.text;
    self->options->fate(self->options->user, &fate);
    return CS_OK;
}

/* Gives each stored tensor the reason that holds if nothing turns out to be made of it. */
static cs_status presume_left_out(survey *self) {
    const cs_plan *plan = self->plan;
    const cs_contents *source = &plan->source->contents;
    for (size_t i = 0; i < self->stored->catalog->count; i++)
        self->reasons[i] = source->catalog.ties.keys.count > 0
                               ? "it is the copy of a tied weight, or no weight"
                               : "it is no weight";
    for (size_t i = 0, weight; i < source->catalog.count; i++) {
        const char *name = source->catalog.tensors[i].name;
        CS_TRY(trace(&self->trail, (cs_ref){source->store, i, CS_WORKING}));
        set_reasons(self, !cs_plan_selects(plan, i) ? "it is not selected"
                          : cs_find_scaled_weight(&weight, &source->catalog, name)
                              ? "it is the scale of a weight that is dequantized"
                              : "the output has no use for it");
    }
    return CS_OK;
}

static void report_left_out(const survey *self, const cs_tensor *tensor, const char *name,
                            const char *reason) {
    cs_fate fate = {.shape = tensor->shape, .stored = {&name, 1}, .how = reason};
    self->options->fate(self->options->user, &fate);
}

static cs_status report_all(survey *self) {
    const cs_plan *plan = self->plan;
    const cs_catalog *stored = self->stored->catalog, *source = &plan->source->contents.catalog;
    CS_TRY(CS_NEW(self->reasons, stored->count));
    CS_TRY(CS_NEW(self->roles, plan->target.count));
    for (const cs_flow *flow = plan->flows; flow < plan->flows + plan->flow_count; flow++)
        for (int r = 0; r < flow->role_count; r++)
            self->roles[flow->tensor][flow->roles[r]] = flow->source_role;
    CS_TRY(presume_left_out(self));
    for (size_t i = 0; i < plan->target.count; i++)
        CS_TRY(report_written(self, i));
    for (size_t i = 0; i < stored->count; i++)
        if (self->reasons[i])
            report_left_out(self, &stored->tensors[i], stored->tensors[i].name, self->reasons[i]);
    for (size_t i = 0, index; i < source->ties.keys.count; i++) {
        cs_tie_info tie = cs_catalog_tie(source, i);
        if (cs_pairs_get(&plan->target.ties, tie.alias) &&
            cs_catalog_find(source, tie.tensor, &index))
            report_left_out(
                self, &source->tensors[index], tie.alias,
                cs_label_printf("it is tied to %s, which is stored once", tie.tensor).text);
    }
    return CS_OK;
}

cs_status cs_report_fates(const cs_plan *plan, const cs_write_options *options) {
    survey self = {plan, options, .stored = cs_store_base(plan->store)};
    cs_status status = report_all(&self);
    free(self.trail.sources);
    free((void *)self.names);
    free(self.roles);
    free((void *)self.reasons);
    return status;
}
