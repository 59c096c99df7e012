#include "base/memory.h"
#include "commands.h"

#include <ctype.h>
#include <string.h>

#define PROCESS_ALLOWANCE (32 * CS_MIB) /* beyond --max-memory */
#define MAX_KINDS 40
#define MAX_PICTURE_SIDE 8

typedef struct {
    const cs_catalog *catalog;
    cs_summary summary;
    cs_traffic traffic;
    uint64_t *rank_bytes;
    uint64_t least, most, total; /* of those */
} plan_facts;

/* Without training: a rank's shard, one process that writes them all, and its output. */
static void put_distributing_peaks(cs_json_writer *json, const plan_facts *facts,
                                   const arguments *parsed) {
    uint64_t host = parsed->common.context.max_memory + PROCESS_ALLOWANCE;
    uint64_t peak[CS_TIER_COUNT] = {
        [CS_DEVICE_TIER] = facts->most, [CS_HOST_TIER] = host, [CS_DISK_TIER] = facts->total};
    cs_json_put_bool(json, "fits", true);
    put_tiers(json, "peak_bytes", peak);
}

/* `training` may be NULL. */
static exit_code show_json(const plan_facts *facts, const training_plan *training,
                           const arguments *parsed) {
    const cs_summary *summary = &facts->summary;
    cs_json_writer json = begin_json(2);
    cs_json_put_string(&json, "family", summary->family);
    cs_json_put_count(&json, "parameters", summary->parameters);
    put_roles(&json, summary->has_role);
    put_mesh(&json, summary);
    cs_json_put_bool(&json, "training", training != NULL);
    if (training)
        put_training(&json, training, parsed);
    else
        put_distributing_peaks(&json, facts, parsed);
    cs_json_put_counts(&json, "bytes_per_rank", (const int64_t *)facts->rank_bytes,
                       cs_mesh_size(summary->mesh));
    cs_json_begin_object(&json, "traffic");
    cs_json_put_count(&json, "read", facts->traffic.read);
    cs_json_put_count(&json, "shared_read", facts->traffic.shared_read);
    cs_json_put_count(&json, "root_read", facts->traffic.root_read);
    cs_json_end_object(&json);
    cs_json_begin_array(&json, "tensors");
    for (size_t i = 0; i < summary->tensors; i++) {
        cs_tensor_info tensor = cs_catalog_tensor(facts->catalog, i);
        begin_tensor(&json, &tensor);
        cs_json_begin_array(&json, "split");
        for (int d = 0; d < tensor.shape.ndim; d++)
            cs_json_put_string(&json, NULL, tensor.split[d]);
        cs_json_end_array(&json);
        cs_json_end_object(&json);
    }
    cs_json_end_array(&json);
    return print_json(&json);
}

/* Tensors that differ only in their layer's number. */
typedef struct {
    cs_label pattern;
    cs_tensor_info example;
    cs_shape local; /* on rank 0 */
    size_t count;
} tensor_kind;

static cs_label without_numbers(const char *name) {
    cs_label pattern = {""};
    for (size_t length = 0; *name && length + 1 < sizeof pattern.text; length++) {
        bool is_number = isdigit((unsigned char)*name) && (length == 0 || name[-1] == '.');
        pattern.text[length] = (char)(is_number ? '*' : *name);
        name += is_number ? strspn(name, "0123456789") : 1;
    }
    return pattern;
}

static tensor_kind kind_of(const cs_catalog *catalog, size_t index) {
    cs_tensor_info tensor = cs_catalog_tensor(catalog, index);
    cs_holding holding;
    cs_catalog_holding(&holding, catalog, index, 0);
    return (tensor_kind){without_numbers(tensor.name), tensor, holding.local, 1};
}

static bool is_same_kind(const tensor_kind *a, const tensor_kind *b) {
    bool same = a->local.ndim == b->local.ndim && strcmp(a->pattern.text, b->pattern.text) == 0;
    for (int d = 0; same && d < a->local.ndim; d++)
        same = a->example.shape.dims[d] == b->example.shape.dims[d] &&
               a->local.dims[d] == b->local.dims[d] &&
               strcmp(a->example.split[d], b->example.split[d]) == 0;
    return same;
}

static void show_kind(const tensor_kind *kind, int width) {
    cs_label tokens = {""};
    for (int d = 0; d < kind->local.ndim; d++)
        tokens = cs_label_printf("%s%s%s", tokens.text, d ? " " : "", kind->example.split[d]);
    print_line("%-*s %5zu  %-16s %-10s %s", width, kind->pattern.text, kind->count,
               cs_shape_label(&kind->example.shape).text, tokens.text,
               cs_shape_label(&kind->local).text);
}

static void show_layout(const plan_facts *facts) {
    tensor_kind kinds[MAX_KINDS];
    size_t kind_count = 0, unlisted = 0, width = strlen("tensor");
    for (size_t i = 0; i < facts->summary.tensors; i++) {
        tensor_kind kind = kind_of(facts->catalog, i);
        size_t k = 0;
        while (k < kind_count && !is_same_kind(&kinds[k], &kind))
            k++;
        if (k < kind_count) {
            kinds[k].count++;
        } else if (kind_count < MAX_KINDS) {
            kinds[kind_count++] = kind;
            width = CS_MAX(width, strlen(kind.pattern.text));
        } else {
            unlisted++;
        }
    }
    print_line("%-*s %5s  %-16s %-10s %s", (int)width, "tensor", "count", "shape", "split",
               "on rank 0");
    for (size_t k = 0; k < kind_count; k++)
        show_kind(&kinds[k], (int)width);
    if (unlisted > 0)
        print_line("and %zu more, which --json lists", unlisted);
    print_line("S0: split over dp; S1: over tp; S10: tp, then dp; S01: dp, then tp; R: whole");
}

static cs_label add_cell(cs_label row, const char *border, const char *text) {
    return cs_label_printf("%s%s%-10s", row.text, border, text);
}

static void show_border(int columns) {
    cs_label row = {"      "};
    for (int tp = 0; tp < columns; tp++)
        row = add_cell(row, "+-", "----------");
    print_line("%s+", row.text);
}

static void show_picture(const plan_facts *facts) {
    cs_mesh mesh = facts->summary.mesh;
    int rows = CS_MIN(mesh.dp, MAX_PICTURE_SIDE), columns = CS_MIN(mesh.tp, MAX_PICTURE_SIDE);
    cs_label heading = {"      "};
    for (int tp = 0; tp < columns; tp++)
        heading = add_cell(heading, "  ", cs_label_printf("tp %d", tp).text);
    print_line("%s", heading.text);
    show_border(columns);
    for (int dp = 0; dp < rows; dp++) {
        cs_label names = cs_label_printf("dp %-3d", dp), sizes = {"      "};
        for (int rank = dp * mesh.tp; rank < dp * mesh.tp + columns; rank++) {
            names = add_cell(names, "| ", cs_label_printf("rank %d", rank).text);
            sizes = add_cell(sizes, "| ", cs_size_label(facts->rank_bytes[rank]).text);
        }
        print_line("%s|", names.text);
        print_line("%s|", sizes.text);
        show_border(columns);
    }
    if (rows * columns < cs_mesh_size(mesh))
        print_line("      and %d more ranks", cs_mesh_size(mesh) - rows * columns);
}

static void show_text(const plan_facts *facts) {
    const cs_summary *summary = &facts->summary;
    show_layout(facts);
    print_line("%s", "");
    show_picture(facts);
    print_line("%s", "");
    print_line("mesh        %s", layout_label(summary).text);
    print_line("parameters  %s (%s: %s)", cs_count_label(summary->parameters).text,
               roles_label(summary->has_role).text, cs_size_label(total_bytes(summary)).text);
    print_line("per rank    %s to %s; %s on all ranks, replicas included",
               cs_size_label(facts->least).text, cs_size_label(facts->most).text,
               cs_size_label(facts->total).text);
    print_line("traffic     %s read; about %s between ranks, or %s from rank 0 with --read root",
               cs_size_label(facts->traffic.read).text,
               cs_size_label(facts->traffic.shared_read).text,
               cs_size_label(facts->traffic.root_read).text);
}

static cs_status gather_facts(plan_facts *facts, const cs_plan *plan, const arguments *parsed) {
    facts->catalog = cs_plan_catalog(plan);
    facts->summary = cs_catalog_summary(facts->catalog);
    CS_TRY(CS_NEW(facts->rank_bytes, cs_mesh_size(facts->summary.mesh)));
    CS_TRY(cs_catalog_rank_bytes(facts->rank_bytes, facts->catalog));
    facts->least = UINT64_MAX;
    for (int rank = 0; rank < cs_mesh_size(facts->summary.mesh); rank++) {
        facts->least = CS_MIN(facts->least, facts->rank_bytes[rank]);
        facts->most = CS_MAX(facts->most, facts->rank_bytes[rank]);
        facts->total += facts->rank_bytes[rank];
    }
    CS_TRY(cs_plan_traffic(&facts->traffic, plan));
    return parsed->layout_output
               ? cs_plan_write_layout(plan, parsed->layout_output, parsed->write.overwrite)
               : CS_OK;
}

static exit_code show_plan(cs_checkpoint *source, const training_plan *training,
                           const arguments *parsed) {
    cs_plan *plan = NULL;
    plan_facts facts = {0};
    cs_status status = cs_plan_create(&plan, source, &parsed->plan);
    if (status == CS_OK)
        status = gather_facts(&facts, plan, parsed);
    exit_code code = conclude(status);
    if (status == CS_OK && parsed->common.json)
        code = show_json(&facts, training, parsed);
    else if (status == CS_OK && training)
        show_training(training, parsed);
    else if (status == CS_OK)
        show_text(&facts);
    free(facts.rank_bytes);
    cs_plan_free(plan);
    return code;
}

cs_status open_for_plan(cs_checkpoint **source, const char *path, cs_init init,
                        const arguments *parsed) {
    return open_headers(source, path, (cs_open_options){.allow_config = true, .init = init},
                        parsed);
}

static exit_code run_training_plan(arguments *parsed) {
    CS_SCOPED(training_plan) training = {0};
    TRY_OR_CONCLUDE(plan_training(&training, parsed));
    parsed->plan.mesh = training.estimate.strategy.mesh;
    parsed->plan.dtype = training.estimate.strategy.precision;
    exit_code code = show_plan(training.options.tenants[0].source, &training, parsed);
    return code == EXIT_DONE && !training.estimate.footprint.fits ? EXIT_SAID_NO : code;
}

exit_code run_plan(arguments *parsed) {
    if (parsed->training.is_wanted)
        return run_training_plan(parsed);
    SCOPED_CHECKPOINT source = NULL;
    TRY_OR_CONCLUDE(open_for_plan(&source, parsed->sources[0], (cs_init){0}, parsed));
    return show_plan(source, NULL, parsed);
}
