/* Showing an estimate, as a table and as JSON. */
#include "plan.h"

#include "base/memory.h"

#include <inttypes.h>

static const char *const tier_headings[] = {"device, a rank", "host, a machine", "disk, a machine"};
static const char *const phase_names[] = {"loading", "step", "save"};
static const char *const certainty_names[] = {"exact", "estimated", "unknown"};

static cs_certainty certainty_of(const cs_estimate *estimate, memory_item item) {
    return item == RUNTIME       ? CS_ESTIMATED
           : item == ACTIVATIONS ? estimate->certainty
           : item == BUFFERS     ? CS_MIN(estimate->certainty, CS_ESTIMATED)
                                 : CS_EXACT;
}

static cs_summary summary_of(const training_plan *plan, int tenant) {
    return cs_catalog_summary(cs_checkpoint_catalog(plan->options.tenants[tenant].source));
}

cs_label tiers_label(const uint64_t bytes[CS_TIER_COUNT]) {
    return cs_label_printf("%s device, %s host, %s disk", cs_size_label(bytes[CS_DEVICE_TIER]).text,
                           cs_size_label(bytes[CS_HOST_TIER]).text,
                           cs_size_label(bytes[CS_DISK_TIER]).text);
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
        print_line("offload   to %s, in chunks of %s",
                   footprint->offload == CS_OFFLOAD_DISK ? "disk" : "host memory",
                   cs_size_label(footprint->chunk_size).text);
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
            show_row(item_name(item), bytes, certainty_names[certainty_of(estimate, item)]);
    }
    uint64_t budget = footprint->budget[tier];
    show_row("total", totals,
             budget == CS_UNLIMITED ? "no budget"
                                    : cs_label_printf("of %s", cs_size_label(budget).text).text);
}

void show_memory(const training_plan *plan) {
    const cs_footprint *footprint = &plan->estimate.footprint;
    show_models(plan);
    show_setup(plan);
    for (cs_tier tier = 0; tier < CS_TIER_COUNT; tier++)
        if (footprint->peak[tier] > 0)
            show_tier(&plan->estimate, tier);
    print_line("%s", "");
    print_line("peak      %s", tiers_label(footprint->peak).text);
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
    else
        print_line("fits      yes");
}

static void put_items(cs_json_writer *json, const cs_estimate *estimate) {
    cs_json_begin_object(json, "memory");
    for (cs_phase phase = 0; phase < CS_PHASE_COUNT; phase++)
        put_tier_items(json, phase_names[phase], estimate->footprint.items[phase]);
    cs_json_end_object(json);
    cs_json_begin_object(json, "certainty");
    for (memory_item item = 0; item < MEMORY_ITEM_COUNT; item++)
        cs_json_put_string(json, item_name(item), certainty_names[certainty_of(estimate, item)]);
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

void put_memory(cs_json_writer *json, const training_plan *plan) {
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
    put_tiers(json, "budget_bytes", footprint->budget);
    put_tiers(json, "shortfall_bytes", shortfall);
    put_strategy(json, &plan->estimate.strategy, plan->options.device);
    cs_json_put_count(json, "ranks_per_node", (uint64_t)plan->estimate.ranks_per_node);
    put_offload(json, footprint);
    put_items(json, &plan->estimate);
    put_models(json, plan);
}
