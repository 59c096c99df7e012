/* Translation by a table. Both directions start from a tensor of the Hub's, whose rule gives its
 * shape and its row. They make the same link, and writing swaps the link's sides. */
#include "dialect/table.h"

#include "base/memory.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <string.h>

#define NAME_THE_CONFIG "if that is another model's config, name this one's with {base}"

static const char *const captures[] = {
    [CS_CAPTURE_LAYER] = "{layer}", [CS_CAPTURE_EXPERT] = "{expert}"};

/* ---- From a tensor of the Hub's to its place in the dialect ---- */

static void put_number(cs_label *name, const char *capture, int64_t number) {
    const char *at = strstr(name->text, capture);
    if (at)
        *name = cs_label_printf("%.*s%" PRId64 "%s", (int)(at - name->text), name->text, number,
                                at + strlen(capture));
}

static cs_label name_in(const cs_row *row, const cs_name_match *match, const cs_model *model) {
    cs_label name = cs_label_printf("%s", row->name);
    for (size_t c = 0; c < CS_LENGTH(captures); c++)
        put_number(&name, captures[c], match->numbers[c]);
    put_number(&name, CS_PREDICTION, match->numbers[CS_CAPTURE_LAYER] - model->layers);
    return name;
}

static bool is_for_prediction(const cs_row *row) {
    return strstr(row->name, CS_PREDICTION) != NULL;
}

/* The first row for the tensor, or NULL. If `stored` is given, the row's tensor must be in it. */
static const cs_row *find_row(cs_table table, const cs_name_match *match, const cs_model *model,
                              const cs_catalog *stored) {
    size_t index;
    if (!match->rule || match->rule->traits & CS_IN_TOWER)
        return NULL;
    for (; *table; table++)
        for (const cs_row *row = *table; row->name; row++)
            if (row->node && strcmp(row->node, match->rule->node) == 0 &&
                is_for_prediction(row) == (match->numbers[CS_CAPTURE_LAYER] >= model->layers) &&
                (!stored || cs_catalog_find(stored, name_in(row, match, model).text, &index)))
                return row;
    return NULL;
}

static void prepend(int64_t *values, int64_t value) {
    memmove(values + 1, values, (CS_MAX_DIMS - 1) * sizeof *values);
    values[0] = value;
}

static void stack_region(cs_region *region, int64_t index, int64_t count) {
    region->shape.ndim++;
    prepend(region->shape.dims, count);
    prepend(region->box.offset, index);
    prepend(region->box.size, 1);
}

/* Makes the dialect's tensor one of a stack of `count`, and sees the Hub's as a stack of one. */
static void stack(cs_arrangement *self, int64_t index, int64_t count) {
    self->shape.ndim++;
    prepend(self->shape.dims, count);
    stack_region(&self->link.from, index, count);
    stack_region(&self->link.to, 0, 1);
    for (int d = CS_MAX_DIMS - 1; d > 0; d--)
        self->link.order[d] = self->link.order[d - 1] + 1;
    self->link.order[0] = 0;
}

static cs_arrangement arrange(const cs_row *row, const cs_name_match *match,
                              const cs_model *model) {
    cs_region whole = cs_region_of(0, &match->rule->shape);
    cs_arrangement self = {whole.shape, cs_link_of(whole, whole)};
    if (row->arrange)
        row->arrange(&self, match->rule, model);
    const int64_t counts[] = {
        [CS_CAPTURE_LAYER] = model->layers, [CS_CAPTURE_EXPERT] = model->experts};
    for (size_t c = CS_LENGTH(captures); c-- > 0;)
        if (match->numbers[c] >= 0 && !strstr(row->name, captures[c]) &&
            !(c == CS_CAPTURE_LAYER && is_for_prediction(row)))
            stack(&self, match->numbers[c], counts[c]);
    return self;
}

static cs_status check_shape(const cs_tensor *tensor, const cs_shape *shape) {
    if (cs_shape_equal(&tensor->shape, shape))
        return CS_OK;
    return cs_fail(CS_DAMAGED,
                   "%s has the shape %s, but config.json calls for %s; " NAME_THE_CONFIG,
                   tensor->name, cs_shape_label(&tensor->shape).text, cs_shape_label(shape).text);
}

/* ---- Reading ---- */

typedef struct {
    cs_view *view;
    const cs_model *model;
    cs_table table;
    bool *is_mapped; /* by stored tensor */
} reading;

static cs_status read_part(const reading *self, size_t made, const cs_row *row,
                           const cs_name_match *match) {
    const cs_catalog *stored = cs_view_source(self->view);
    cs_arrangement place = arrange(row, match, self->model);
    cs_region *from = &place.link.from;
    if (!cs_catalog_find(stored, name_in(row, match, self->model).text, &from->tensor))
        return cs_fail(CS_DAMAGED, "%s is missing", name_in(row, match, self->model).text);
    const cs_tensor *tensor = &stored->tensors[from->tensor];
    if (row->may_be_padded && tensor->shape.dims[0] > place.shape.dims[0]) {
        from->shape.dims[0] = place.shape.dims[0] = tensor->shape.dims[0];
        cs_view_drop(self->view, from->tensor);
    }
    CS_TRY(check_shape(tensor, &place.shape));
    self->is_mapped[from->tensor] = true;
    place.link.to.tensor = made;
    return cs_view_link(self->view, &place.link);
}

static cs_status read_tensor(const reading *self, const char *name) {
    cs_name_match match = cs_rule_match(self->model, name);
    const cs_row *row = find_row(self->table, &match, self->model, cs_view_source(self->view));
    if (!row)
        return CS_OK;
    size_t made;
    CS_TRY(cs_view_add(&made, self->view, name, &match.rule->shape));
    do
        CS_TRY(read_part(self, made, row, &match));
    while (row++->goes_on);
    return CS_OK;
}

static bool is_no_weight(cs_table table, const char *name) {
    for (; *table; table++)
        for (const cs_row *row = *table; row->name; row++)
            if (!row->node && fnmatch(row->name, name, 0) == 0)
                return true;
    return false;
}

static cs_status read_all(const reading *self) {
    const cs_model *model = self->model;
    CS_FOR_EACH_RULE (rule, model)
        for (int64_t i = 0; !(rule->traits & CS_IS_ABSENT) && i < cs_rule_count(rule); i++)
            CS_TRY(read_tensor(self, cs_rule_name(rule, model->prefix, i).text));
    const cs_catalog *stored = cs_view_source(self->view);
    for (size_t i = 0; i < stored->count; i++) {
        if (self->is_mapped[i])
            continue;
        if (!is_no_weight(self->table, stored->tensors[i].name))
            return cs_fail(CS_UNSUPPORTED,
                           "the %s model of config.json has no place for %s; " NAME_THE_CONFIG,
                           model->family->model_type, stored->tensors[i].name);
        cs_view_drop(self->view, i);
    }
    return CS_OK;
}

cs_status cs_table_read(cs_view *view, const cs_model *model, cs_table table) {
    reading self = {view, model, .table = table};
    CS_TRY(cs_model_check_config(model));
    CS_TRY(CS_NEW(self.is_mapped, cs_view_source(view)->count));
    cs_status status = read_all(&self);
    free(self.is_mapped);
    return status;
}

/* ---- Writing ---- */

static cs_link swap_sides(const cs_link *link) {
    cs_link back = {.to = link->from, .from = link->to};
    for (int d = 0; d < link->to.shape.ndim; d++)
        back.order[link->order[d]] = d;
    return back;
}

/* Lists the source's tensors under the names of those that they go into, so that the parts of one
 * are neighbours. A part's `file` counts the rows from its tensor's first. */
static cs_status list_parts(cs_catalog *parts, cs_view *view, const cs_model *model, cs_table table,
                            const char *dialect) {
    const cs_catalog *source = cs_view_source(view);
    for (size_t i = 0; i < source->count; i++) {
        const cs_tensor *tensor = &source->tensors[i];
        cs_name_match match = cs_rule_match(model, tensor->name);
        const cs_row *row = match.is_in_range ? find_row(table, &match, model, NULL) : NULL;
        unsigned stale = CS_IS_BUFFER | CS_IS_OPTIONAL;
        if (row) {
            CS_TRY(check_shape(tensor, &match.rule->shape));
            for (int n = 0; n == 0 || row[n - 1].goes_on; n++)
                CS_TRY(cs_catalog_add(parts, name_in(row + n, &match, model).text,
                                      &(cs_tensor){.file = n, .origin = i}));
        } else if ((match.rule && (match.rule->traits & stale) == stale) ||
                   (cs_model_is_prediction(model, tensor->name) &&
                    is_no_weight(table, CS_PREDICTION))) {
            cs_view_drop(view, i);
        } else {
            return cs_fail(CS_UNSUPPORTED, "%s has no place for %s", dialect, tensor->name);
        }
    }
    cs_catalog_sort(parts, NULL);
    return CS_OK;
}

cs_status cs_table_write(cs_view *view, const cs_model *model, cs_table table,
                         const char *dialect) {
    CS_SCOPED(cs_catalog) parts = {0};
    CS_TRY(cs_model_check_config(model));
    CS_TRY(list_parts(&parts, view, model, table, dialect));
    size_t whole = 0;
    for (size_t i = 0; i < parts.count; i++) {
        const cs_tensor *part = &parts.tensors[i];
        cs_name_match match =
            cs_rule_match(model, cs_view_source(view)->tensors[part->origin].name);
        cs_arrangement place =
            arrange(find_row(table, &match, model, NULL) + part->file, &match, model);
        if (i == 0 || strcmp(part->name, part[-1].name) != 0)
            CS_TRY(cs_view_add(&whole, view, part->name, &place.shape));
        place.link.to.tensor = part->origin;
        place.link.from.tensor = whole;
        cs_link link = swap_sides(&place.link);
        CS_TRY(cs_view_link(view, &link));
    }
    return CS_OK;
}
