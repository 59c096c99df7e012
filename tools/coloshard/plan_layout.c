/* A plan's layout for the eye: a table of its kinds of tensor, and a picture of its mesh. */
#include "base/memory.h"
#include "commands.h"

#include <ctype.h>
#include <inttypes.h>
#include <string.h>

#define MAX_KINDS 80
#define MAX_PICTURE_SIDE 8

bool is_replicated_over_tp(const cs_tensor_info *tensor) {
    for (int d = 0; d < tensor->shape.ndim; d++)
        if (strchr(tensor->split[d], '1'))
            return false;
    return true;
}

/* ---- The table ---- */

/* Tensors that differ only in the numbers of their layer and their expert. */
typedef struct {
    cs_label pattern;
    cs_tensor_info example;
    cs_shape local; /* on the first rank that has the tensor */
    size_t count;
    int last_stage, last_ep; /* the example has the first of each */
} tensor_kind;

cs_label without_numbers(const char *name) {
    cs_label pattern = {""};
    for (size_t length = 0; *name && length + 1 < sizeof pattern.text; length++) {
        bool is_number = isdigit((unsigned char)*name) && (length == 0 || name[-1] == '.');
        pattern.text[length] = (char)(is_number ? '*' : *name);
        name += is_number ? strspn(name, "0123456789") : 1;
    }
    return pattern;
}

static tensor_kind kind_of(const cs_catalog *catalog, size_t index, cs_mesh mesh) {
    cs_tensor_info tensor = cs_catalog_tensor(catalog, index);
    int rank = (tensor.pp.index[0] * mesh.dp * mesh.ep + tensor.ep.index[0]) * mesh.tp;
    cs_holding holding;
    cs_catalog_holding(&holding, catalog, index, rank);
    return (tensor_kind){without_numbers(tensor.name),
                         tensor,
                         holding.local,
                         1,
                         tensor.pp.index[1],
                         tensor.ep.index[1]};
}

static bool is_same_kind(const tensor_kind *a, const tensor_kind *b) {
    bool same = a->local.ndim == b->local.ndim && a->example.pp.count == b->example.pp.count &&
                a->example.ep.count == b->example.ep.count &&
                strcmp(a->pattern.text, b->pattern.text) == 0;
    for (int d = 0; same && d < a->local.ndim; d++)
        same = a->example.shape.dims[d] == b->example.shape.dims[d] &&
               a->local.dims[d] == b->local.dims[d] &&
               strcmp(a->example.split[d], b->example.split[d]) == 0;
    return same;
}

static void add_to_kind(tensor_kind *kind, const tensor_kind *added) {
    cs_tensor_info *first = &kind->example;
    kind->count++;
    first->pp.index[0] = CS_MIN(first->pp.index[0], added->example.pp.index[0]);
    first->ep.index[0] = CS_MIN(first->ep.index[0], added->example.ep.index[0]);
    kind->last_stage = CS_MAX(kind->last_stage, added->last_stage);
    kind->last_ep = CS_MAX(kind->last_ep, added->last_ep);
}

/* "pp 0-3 " for tensors that are each on one of those indices, and "pp 0,3 " for one on both. */
static cs_label indices_label(const char *axis, cs_indices on, int last) {
    if (on.count == 0)
        return (cs_label){""};
    if (on.index[0] == last)
        return cs_label_printf("%s %d ", axis, last);
    return cs_label_printf("%s %d%s%d ", axis, on.index[0], on.count == 2 ? "," : "-", last);
}

static bool has_pp_or_ep(cs_mesh mesh) {
    return mesh.pp > 1 || mesh.ep > 1;
}

/* The column of places is left out where the mesh has none. */
static cs_label place_cell(const char *text, cs_mesh mesh) {
    return has_pp_or_ep(mesh) ? cs_label_printf("%-16s ", text) : (cs_label){""};
}

static void show_kind(const tensor_kind *kind, int width, cs_mesh mesh) {
    const cs_tensor_info *example = &kind->example;
    cs_label tokens = {""}, local = cs_shape_label(&kind->local);
    for (int d = 0; d < kind->local.ndim; d++)
        tokens = cs_label_printf("%s%s%s", tokens.text, d ? " " : "", example->split[d]);
    cs_label place =
        cs_label_printf("%s%s", indices_label("pp", example->pp, kind->last_stage).text,
                        indices_label("ep", example->ep, kind->last_ep).text);
    if (mesh.tp > 1 && is_replicated_over_tp(example))
        local = cs_label_printf("%-16s replicated over tp", local.text);
    print_line("%-*s %5zu  %-16s %-10s %s%s", width, kind->pattern.text, kind->count,
               cs_shape_label(&example->shape).text, tokens.text, place_cell(place.text, mesh).text,
               local.text);
}

static void show_legend(const cs_summary *summary) {
    print_line("S0: split over dp; S1: over tp; S10: tp, then dp; S01: dp, then tp; R: whole");
    if (summary->mesh.ep > 1)
        print_line("Se: split over ep; Se0: ep, then dp. To all but the experts, ep is more dp");
    if (summary->mesh.pp > 1 && strcmp(summary->layout, "rules") != 0)
        print_line("Sp01: split over pp, then dp, then tp");
}

void show_layout(const cs_catalog *catalog) {
    cs_summary summary = cs_catalog_summary(catalog);
    tensor_kind kinds[MAX_KINDS];
    size_t kind_count = 0, unlisted = 0, width = strlen("tensor");
    for (size_t i = 0; i < summary.tensors; i++) {
        tensor_kind kind = kind_of(catalog, i, summary.mesh);
        size_t k = 0;
        while (k < kind_count && !is_same_kind(&kinds[k], &kind))
            k++;
        if (k < kind_count) {
            add_to_kind(&kinds[k], &kind);
        } else if (kind_count < MAX_KINDS) {
            kinds[kind_count++] = kind;
            width = CS_MAX(width, strlen(kind.pattern.text));
        } else {
            unlisted++;
        }
    }
    print_line("%-*s %5s  %-16s %-10s %s%s", (int)width, "tensor", "count", "shape", "split",
               place_cell("on", summary.mesh).text,
               has_pp_or_ep(summary.mesh) ? "on its first rank" : "on rank 0");
    for (size_t k = 0; k < kind_count; k++)
        show_kind(&kinds[k], (int)width, summary.mesh);
    if (unlisted > 0)
        print_line("and %zu more, which --json lists", unlisted);
    show_legend(&summary);
}

/* ---- The picture: a grid for each stage, with a row for each index of dp and ep ---- */

typedef struct {
    const cs_plan *plan;
    const uint64_t *rank_bytes;
    cs_mesh mesh;
    int rows, columns; /* of a stage, as far as they are shown */
    int margin;        /* the width of the rows' names */
} picture;

/* "layers 0-15", after `lead`; nothing for a count below 0. */
static cs_label run_label(const char *lead, const char *noun, int64_t first, int64_t count) {
    if (count < 0)
        return (cs_label){""};
    if (count == 0)
        return cs_label_printf("%sno %ss", lead, noun);
    if (count == 1)
        return cs_label_printf("%s%s %" PRId64, lead, noun, first);
    return cs_label_printf("%s%ss %" PRId64 "-%" PRId64, lead, noun, first, first + count - 1);
}

static cs_label begin_line(const picture *self, const char *name) {
    return cs_label_printf("%-*s", self->margin, name);
}

static cs_label add_cell(cs_label line, const char *border, const char *text) {
    return cs_label_printf("%s%s%-10s", line.text, border, text);
}

static void show_border(const picture *self) {
    cs_label line = begin_line(self, "");
    for (int tp = 0; tp < self->columns; tp++)
        line = add_cell(line, "+-", "----------");
    print_line("%s+", line.text);
}

static void show_row(const picture *self, int row, int first_rank) {
    int ep = self->mesh.ep;
    cs_label name =
        ep > 1 ? cs_label_printf("dp %d ep %d", row / ep, row % ep) : cs_label_printf("dp %d", row);
    cs_label names = begin_line(self, name.text), sizes = begin_line(self, "");
    for (int rank = first_rank; rank < first_rank + self->columns; rank++) {
        names = add_cell(names, "| ", cs_label_printf("rank %d", rank).text);
        sizes = add_cell(sizes, "| ", cs_size_label(self->rank_bytes[rank]).text);
    }
    cs_model_share share = cs_plan_share(self->plan, first_rank);
    print_line("%s|%s", names.text,
               ep > 1 ? run_label(" ", "expert", share.first_expert, share.experts).text : "");
    print_line("%s|", sizes.text);
    show_border(self);
}

static void show_stage(const picture *self, int stage) {
    cs_mesh mesh = self->mesh;
    int first_rank = stage * mesh.dp * mesh.ep * mesh.tp;
    cs_model_share share = cs_plan_share(self->plan, first_rank);
    if (mesh.pp > 1)
        print_line("pp %d%s", stage,
                   run_label(": ", "layer", share.first_layer, share.layers).text);
    cs_label heading = begin_line(self, "");
    for (int tp = 0; tp < self->columns; tp++)
        heading = add_cell(heading, "  ", cs_label_printf("tp %d", tp).text);
    print_line("%s", heading.text);
    show_border(self);
    for (int row = 0; row < self->rows; row++)
        show_row(self, row, first_rank + row * mesh.tp);
}

void show_picture(const cs_plan *plan, const uint64_t *rank_bytes) {
    cs_mesh mesh = cs_catalog_summary(cs_plan_catalog(plan)).mesh;
    int stages = CS_MIN(mesh.pp, MAX_PICTURE_SIDE);
    picture self = {plan,
                    rank_bytes,
                    mesh,
                    .rows = CS_MIN(mesh.dp * mesh.ep, MAX_PICTURE_SIDE / stages),
                    .columns = CS_MIN(mesh.tp, MAX_PICTURE_SIDE),
                    .margin = (int)strlen(mesh.ep > 1 ? "dp 0 ep 0  " : "dp 0  ")};
    for (int stage = 0; stage < stages; stage++)
        show_stage(&self, stage);
    int unshown = cs_mesh_size(mesh) - stages * self.rows * self.columns;
    if (unshown > 0)
        print_line("%sand %d more ranks", begin_line(&self, "").text, unshown);
}
