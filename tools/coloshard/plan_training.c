/* plan, for a training run: its estimate, as text and as JSON. */
#include "base/memory.h"
#include "commands.h"
#include "common/processes.h"

#include <inttypes.h>
#include <string.h>

/* ---- From the command line to an estimate ---- */

static cs_status check_flags(const arguments *parsed) {
    const cs_plan_options *layout = &parsed->plan;
    const training_arguments *given = &parsed->training;
    if (layout->layout || layout->select.count || layout->rename.count || layout->keep_dtype.count)
        return cs_fail(CS_INVALID, "colotrain takes no --layout, --select, --rename or "
                                   "--keep-dtype, so they do not go with its flags");
    if (given->mesh_is_auto && given->gpus == 0)
        return cs_fail(CS_INVALID, "--mesh auto needs --gpus N");
    if (given->gpus > 0 && layout->mesh.dp > 0 && cs_mesh_size(layout->mesh) != given->gpus)
        return cs_fail(CS_INVALID, "--gpus is %d, but --mesh %s has %d ranks", given->gpus,
                       cs_mesh_label(layout->mesh).text, cs_mesh_size(layout->mesh));
    if (1 + given->trained.count + given->frozen.count > CS_MAX_TENANTS)
        return cs_fail(CS_INVALID, "--with and --frozen add at most %d models", CS_MAX_TENANTS - 1);
    return CS_OK;
}

static cs_device_kind choose_device(const arguments *parsed) {
    const training_arguments *given = &parsed->training;
    if (given->device.is_named)
        return given->device.kind;
    if (given->gpus > 0 || probe_gpus(1, parsed->common.context.timeout) == CS_OK)
        return CS_CUDA;
    print_note(
        "this machine has no GPU, so this is a plan for CPUs; pass --device cuda to plan for "
        "GPUs");
    return CS_CPU;
}

static cs_status add_model(training_plan *plan, const char *path, bool is_frozen, cs_init init,
                           const arguments *parsed) {
    int index = plan->options.tenant_count++;
    plan->paths[index] = path;
    plan->options.tenants[index].is_frozen = is_frozen;
    return open_for_plan(&plan->options.tenants[index].source, path, init, parsed);
}

static cs_status open_models(training_plan *plan, const cs_train_options *train,
                             const arguments *parsed) {
    const training_arguments *given = &parsed->training;
    cs_init init;
    CS_TRY(cs_train_source(plan->origin, sizeof plan->origin, &init, train));
    CS_TRY(add_model(plan, plan->origin, false, init, parsed));
    for (size_t i = 0; i < given->trained.count; i++)
        CS_TRY(add_model(plan, given->trained.items[i], false, (cs_init){0}, parsed));
    for (size_t i = 0; i < given->frozen.count; i++)
        CS_TRY(add_model(plan, given->frozen.items[i], true, (cs_init){0}, parsed));
    return CS_OK;
}

cs_status plan_training(training_plan *plan, const arguments *parsed) {
    const training_arguments *given = &parsed->training;
    CS_TRY(check_flags(parsed));
    cs_train_options train = given->train;
    if (train.model && parsed->sources[0])
        return cs_fail(CS_INVALID, "give the model once: as SRC, or with --model");
    train.model = train.model ? train.model : parsed->sources[0];
    train.strategy.mesh = parsed->plan.mesh;
    if (train.strategy.precision == CS_NO_DTYPE)
        train.strategy.precision = parsed->plan.dtype;
    if (train.resume && strcmp(train.resume, CS_RESUME_AUTO) == 0 && !train.out)
        train.resume = NULL;
    if (!train.model && !train.resume)
        return cs_fail(CS_INVALID, "give a checkpoint");
    CS_TRY(open_models(plan, &train, parsed));
    plan->options.device = choose_device(parsed);
    plan->options.ranks_per_node = given->ranks_per_node;
    plan->options.search_ranks = parsed->plan.mesh.dp == 0 ? given->gpus : 0;
    return cs_estimate_training(&plan->estimate, &train, &plan->options, &parsed->common.context);
}

void training_plan_free(training_plan *plan) {
    for (int i = 0; i < plan->options.tenant_count; i++)
        cs_close(plan->options.tenants[i].source);
}

/* ---- Showing the estimate ---- */

static const char *const tier_headings[] = {"device, a rank", "host, a machine", "disk, a machine"};
static const char *const phase_names[] = {"loading", "step", "save"};
static const char *const certainty_names[] = {"exact", "estimated", "unknown"};

static cs_certainty certainty_of(const cs_estimate *estimate, memory_item item) {
    return item == RUNTIME       ? CS_ESTIMATED
           : item == ACTIVATIONS ? estimate->certainty
           : item == BUFFERS     ? CS_MIN(estimate->certainty, CS_ESTIMATED)
                                 : CS_EXACT;
}

static cs_summary summary_of(const training_plan *plan, int model) {
    return cs_catalog_summary(cs_checkpoint_catalog(plan->options.tenants[model].source));
}

/* "19.2 GB device, 13.0 GB host, 93.2 GB disk" */
static cs_label tiers_label(const uint64_t bytes[CS_TIER_COUNT]) {
    return cs_label_printf("%s device, %s host, %s disk", cs_size_label(bytes[CS_DEVICE_TIER]).text,
                           cs_size_label(bytes[CS_HOST_TIER]).text,
                           cs_size_label(bytes[CS_DISK_TIER]).text);
}

cs_label peaks_label(const uint64_t bytes[CS_TIER_COUNT], uint64_t job_disk) {
    if (job_disk <= bytes[CS_DISK_TIER])
        return tiers_label(bytes);
    return cs_label_printf("%s a machine and %s in all", tiers_label(bytes).text,
                           cs_size_label(job_disk).text);
}

static void show_models(const training_plan *plan) {
    bool is_alone = plan->options.tenant_count == 1;
    for (int i = 0; i < plan->options.tenant_count; i++) {
        cs_summary model = summary_of(plan, i);
        print_line("%-9s %s: %s, %s parameters%s%s",
                   plan->options.tenants[i].is_frozen ? "frozen" : "model", plan->paths[i],
                   model.family ? model.family : "no known family",
                   cs_count_label(model.parameters).text, is_alone ? "" : "; ",
                   is_alone ? "" : tiers_label(plan->estimate.tenant_peaks[i]).text);
    }
    if (!is_alone)
        print_line("          each is a job of its own on these ranks, so all is summed");
}

static void show_setup(const training_plan *plan) {
    const cs_strategy *strategy = &plan->estimate.strategy;
    const cs_footprint *footprint = &plan->estimate.footprint;
    print_line("mesh      %s on %s, %d a machine, ZeRO stage %d, %s%s",
               cs_mesh_label(strategy->mesh).text, device_word(plan->options.device),
               plan->estimate.ranks_per_node, strategy->zero_stage, dtype_word(strategy->precision),
               strategy->recompute ? ", recomputing activations" : "");
    print_line("batch     %" PRId64 " x %" PRId64 " tokens, in micro-batches of %" PRId64,
               strategy->global_batch, strategy->seq_len, strategy->micro_batch);
    if (footprint->offload != CS_OFFLOAD_NONE)
        print_line("offload   %s", offload_label(footprint).text);
    if (plan->options.device == CS_CPU && strategy->device_memory == 0)
        print_line("          on a CPU, the host's figures include its ranks' device memory");
}

static void show_row(const char *name, const uint64_t bytes[CS_PHASE_COUNT], const char *remark) {
    cs_label row = cs_label_printf("  %-14s", name);
    for (cs_phase phase = 0; phase < CS_PHASE_COUNT; phase++)
        row = cs_label_printf("%s%10s", row.text,
                              bytes[phase] > 0 ? cs_size_label(bytes[phase]).text : "-");
    print_line("%s  %s", row.text, remark);
}

static void show_tier(const cs_estimate *estimate, cs_tier tier) {
    const cs_footprint *footprint = &estimate->footprint;
    print_line("%s", "");
    print_line("%-16s%10s%10s%10s", tier_headings[tier], phase_names[CS_LOADING],
               phase_names[CS_STEPPING], phase_names[CS_SAVING]);
    uint64_t totals[CS_PHASE_COUNT] = {0};
    for (memory_item item = 0; item < MEMORY_ITEM_COUNT; item++) {
        uint64_t bytes[CS_PHASE_COUNT], any = 0;
        for (cs_phase phase = 0; phase < CS_PHASE_COUNT; phase++) {
            any |= bytes[phase] = item_bytes(&footprint->items[phase][tier], item);
            totals[phase] += bytes[phase];
        }
        if (any)
            show_row(item_names[item], bytes, certainty_names[certainty_of(estimate, item)]);
    }
    uint64_t budget = footprint->budget[tier];
    show_row("total", totals,
             budget == CS_UNLIMITED ? "no budget"
                                    : cs_label_printf("of %s", cs_size_label(budget).text).text);
}

/* A run's folder is usually on a file system that all machines share, and must hold all of this. */
static void show_job_disk(const cs_estimate *estimate) {
    int machines = CS_CEIL_DIV(cs_mesh_size(estimate->strategy.mesh), estimate->ranks_per_node);
    if (estimate->job_disk > 0)
        print_line("disk      %s for the whole job, on %d machine%s: %" PRId64 " checkpoint%s%s",
                   cs_size_label(estimate->job_disk).text, machines, machines == 1 ? "" : "s",
                   estimate->checkpoints, estimate->checkpoints == 1 ? "" : "s",
                   estimate->footprint.offload == CS_OFFLOAD_DISK ? " and the offloaded state"
                                                                  : "");
}

void show_training(const training_plan *plan, const arguments *parsed) {
    const cs_footprint *footprint = &plan->estimate.footprint;
    show_models(plan);
    show_setup(plan);
    show_assumptions(&plan->estimate);
    for (cs_tier tier = 0; tier < CS_TIER_COUNT; tier++)
        if (footprint->peak[tier] > 0)
            show_tier(&plan->estimate, tier);
    print_line("%s", "");
    print_line("peak      %s", tiers_label(footprint->peak).text);
    show_job_disk(&plan->estimate);
    if (plan->estimate.is_undecided)
        print_line(
            "fits      unknown: the activations of this model cannot be counted, and come on "
            "top of these figures");
    else if (!footprint->fits)
        print_line("fits      no: %s", cs_shortfall_label(footprint).text);
    else if (footprint->budget[CS_DEVICE_TIER] == CS_UNLIMITED &&
             footprint->budget[CS_HOST_TIER] == CS_UNLIMITED)
        print_line("fits      yes, without budgets; give them with --device-memory and "
                   "--host-memory");
    else if (!cs_has_headroom(footprint))
        print_line("fits      yes, but with less than a tenth of a budget to spare");
    else
        print_line("fits      yes");
    show_remedies(plan, parsed);
}

static void put_items(cs_json_writer *json, const cs_estimate *estimate) {
    cs_json_begin_object(json, "memory");
    for (cs_phase phase = 0; phase < CS_PHASE_COUNT; phase++)
        put_tier_items(json, phase_names[phase], estimate->footprint.items[phase]);
    cs_json_end_object(json);
    cs_json_begin_object(json, "certainty");
    for (memory_item item = 0; item < MEMORY_ITEM_COUNT; item++)
        cs_json_put_string(json, item_names[item], certainty_names[certainty_of(estimate, item)]);
    cs_json_end_object(json);
}

static void put_models(cs_json_writer *json, const training_plan *plan) {
    cs_json_begin_array(json, "models");
    for (int i = 0; i < plan->options.tenant_count; i++) {
        cs_json_begin_object(json, NULL);
        cs_json_put_string(json, "source", plan->paths[i]);
        cs_json_put_count(json, "parameters", summary_of(plan, i).parameters);
        cs_json_put_bool(json, "frozen", plan->options.tenants[i].is_frozen);
        put_tiers(json, "peak_bytes", plan->estimate.tenant_peaks[i]);
        cs_json_end_object(json);
    }
    cs_json_end_array(json);
}

void put_training(cs_json_writer *json, const training_plan *plan, const arguments *parsed) {
    const cs_footprint *footprint = &plan->estimate.footprint;
    uint64_t shortfall[CS_TIER_COUNT];
    for (cs_tier tier = 0; tier < CS_TIER_COUNT; tier++)
        shortfall[tier] =
            footprint->peak[tier] - CS_MIN(footprint->peak[tier], footprint->budget[tier]);
    if (plan->estimate.is_undecided)
        cs_json_put_string(json, "fits", NULL);
    else
        cs_json_put_bool(json, "fits", footprint->fits);
    put_tiers(json, "peak_bytes", footprint->peak);
    cs_json_put_count(json, "job_disk_bytes", plan->estimate.job_disk);
    put_tiers(json, "budget_bytes", footprint->budget);
    put_tiers(json, "shortfall_bytes", shortfall);
    put_strategy(json, &plan->estimate.strategy, plan->options.device);
    cs_json_put_count(json, "ranks_per_node", (uint64_t)plan->estimate.ranks_per_node);
    put_offload(json, footprint);
    put_items(json, &plan->estimate);
    put_assumptions(json, &plan->estimate);
    put_models(json, plan);
    put_remedies(json, plan, parsed);
}
