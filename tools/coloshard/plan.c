#include "base/memory.h"
#include "commands.h"

#define PROCESS_ALLOWANCE (32 * CS_MIB) /* beyond --max-memory */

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

static void put_indices(cs_json_writer *json, const char *axis, cs_indices on) {
    if (on.count > 0)
        cs_json_put_counts(json, axis, (int64_t[]){on.index[0], on.index[1]}, on.count);
}

static void put_tensor(cs_json_writer *json, const cs_tensor_info *tensor) {
    begin_tensor(json, tensor);
    cs_json_begin_array(json, "split");
    for (int d = 0; d < tensor->shape.ndim; d++)
        cs_json_put_string(json, NULL, tensor->split[d]);
    cs_json_end_array(json);
    if (tensor->pp.count + tensor->ep.count > 0) {
        cs_json_begin_object(json, "on");
        put_indices(json, "pp", tensor->pp);
        put_indices(json, "ep", tensor->ep);
        cs_json_end_object(json);
    }
    cs_json_put_bool(json, "replicated_over_tp", is_replicated_over_tp(tensor));
    cs_json_end_object(json);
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
        put_tensor(&json, &tensor);
    }
    cs_json_end_array(&json);
    return print_json(&json);
}

static void show_replicated(const plan_facts *facts) {
    uint64_t count = 0, bytes = 0;
    for (size_t i = 0; i < facts->summary.tensors; i++) {
        cs_tensor_info tensor = cs_catalog_tensor(facts->catalog, i);
        if (!is_replicated_over_tp(&tensor))
            continue;
        count++;
        CS_FOR_EACH_ROLE (role)
            bytes += cs_dtype_bytes(tensor.dtype[role], cs_shape_count(&tensor.shape));
    }
    if (count > 0 && facts->summary.mesh.tp > 1)
        print_line("replicated  over tp: %s of the %s tensors, %s", cs_count_label(count).text,
                   cs_count_label(facts->summary.tensors).text, cs_size_label(bytes).text);
}

static void show_text(const plan_facts *facts, const cs_plan *plan) {
    const cs_summary *summary = &facts->summary;
    show_layout(facts->catalog);
    print_line("%s", "");
    show_picture(plan, facts->rank_bytes);
    print_line("%s", "");
    print_line("mesh        %s", layout_label(summary).text);
    print_line("parameters  %s (%s: %s)", cs_count_label(summary->parameters).text,
               roles_label(summary->has_role).text, cs_size_label(total_bytes(summary)).text);
    print_line("per rank    %s to %s; %s on all ranks, replicas included",
               cs_size_label(facts->least).text, cs_size_label(facts->most).text,
               cs_size_label(facts->total).text);
    show_replicated(facts);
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
        show_text(&facts, plan);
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
