/* Putting a shortfall and its remedies into words. */
#include "train/planner/advice.h"

#include "base/memory.h"

#include <inttypes.h>
#include <stdio.h>

const char *const cs_offload_words[] = {"none", "cpu", "disk", "auto", NULL};

static cs_label flag(bool is_wanted, const char *name, cs_label value) {
    return is_wanted ? cs_label_printf(" %s %s", name, value.text) : (cs_label){""};
}

static cs_label count_flag(bool is_wanted, const char *name, int64_t count) {
    return flag(is_wanted, name, cs_label_printf("%" PRId64, count));
}

/* Exact, for a size of a few significant digits. */
static cs_label size_flag(const char *name, uint64_t old, uint64_t bytes) {
    bool is_large = bytes >= 1000000000;
    return flag(
        bytes != old, name,
        cs_label_printf("%.12g%s", (double)bytes / (is_large ? 1e9 : 1e6), is_large ? "GB" : "MB"));
}

static void write_flags(cs_remedy *remedy, const cs_strategy *old, bool always_mesh) {
    const cs_strategy *new = &remedy->strategy;
    bool new_mesh = !cs_mesh_equal(new->mesh, old->mesh);
    bool new_micro_batch = new->micro_batch != old->micro_batch;
    cs_label mesh = cs_mesh_has_pp_or_ep(new->mesh) ? cs_mesh_label(new->mesh)
                    : new->mesh.tp > 1 ? cs_label_printf("%dx%d", new->mesh.dp, new->mesh.tp)
                                       : cs_label_printf("%d", new->mesh.dp);
    const cs_label flags[] = {
        flag(new_mesh || always_mesh, "{mesh}", mesh),
        count_flag(new->zero_stage != old->zero_stage, "{zero_stage}", new->zero_stage),
        count_flag(new_mesh || new_micro_batch, "{global_batch}", new->global_batch),
        count_flag(new_micro_batch, "{micro_batch}", new->micro_batch),
        cs_label_printf("%s", new->recompute != old->recompute ? " {recompute}" : ""),
        cs_label_printf("%s", new->precision != old->precision ? " {precision} bf16" : ""),
        flag(new->offload != old->offload, "{offload}",
             cs_label_printf("%s", cs_offload_words[new->offload])),
        size_flag("{device_memory}", old->device_memory, new->device_memory),
        size_flag("{host_memory}", old->host_memory, new->host_memory),
    };
    cs_label line = {""};
    for (size_t i = 0; i < CS_LENGTH(flags); i++)
        line = cs_label_printf("%s%s", line.text, flags[i].text);
    /* Named as within backticks, since that is how messages quote them. */
    const char *quoted =
        CS_NAME_OPTIONS(cs_label_printf("`%s", line.text + (line.text[0] == ' ')).text);
    snprintf(remedy->flags, sizeof remedy->flags, "%s", quoted + 1);
}

void cs_remedies_write_flags(cs_remedy remedies[CS_REMEDY_COUNT], const cs_strategy *asked,
                             bool always_mesh) {
    for (cs_remedy_kind kind = 0; kind < CS_REMEDY_COUNT; kind++)
        if (remedies[kind].strategy.mesh.dp > 0)
            write_flags(&remedies[kind], asked, always_mesh);
}

cs_label cs_remedy_label(const cs_remedy *remedy, cs_remedy_kind kind, cs_device_kind device) {
    if (kind == CS_MORE_RANKS)
        return cs_label_printf("on %d %s", cs_mesh_size(remedy->strategy.mesh),
                               device == CS_CUDA ? "GPUs" : "ranks");
    return cs_label_printf("%s", kind == CS_MORE_MEMORY ? "in more memory" : "in the same memory");
}

cs_label cs_shortfall_label(const cs_footprint *footprint) {
    cs_label text = {""};
    for (cs_tier tier = 0; tier < CS_DISK_TIER; tier++) {
        uint64_t peak = footprint->peak[tier], budget = footprint->budget[tier];
        if (peak > budget)
            text = cs_label_printf(
                "%s%s%s is %s short (needs %s, has %s)", text.text, text.text[0] ? ", and " : "",
                tier == CS_DEVICE_TIER ? "each device's memory" : "each machine's host memory",
                cs_size_label(peak - budget).text, cs_size_label(peak).text,
                cs_size_label(budget).text);
    }
    return text;
}

cs_status cs_refuse_footprint(const cs_footprint *footprint, cs_checkpoint *source,
                              const cs_lora *lora, const cs_strategy *strategy,
                              const cs_cluster *cluster) {
    CS_SCOPED(cs_workload) workload = {.threads = cluster->threads};
    if (cluster->local_ranks < cs_mesh_size(strategy->mesh))
        workload.ranks_per_node = cluster->local_ranks;
    CS_TRY(cs_workload_add(&workload, (cs_tenant){.source = source}, lora));
    cs_remedy remedies[CS_REMEDY_COUNT];
    CS_TRY(cs_find_remedies(remedies, &workload,
                            &(cs_candidate){.strategy = *strategy, .cluster = *cluster}));
    cs_remedies_write_flags(remedies, strategy, false);
    cs_set_error("this does not fit: %s", cs_shortfall_label(footprint).text);
    for (cs_remedy_kind kind = 0; kind < CS_REMEDY_COUNT; kind++)
        if (remedies[kind].flags[0])
            cs_set_error("%s. It fits %s with `%s`", cs_last_error(),
                         cs_remedy_label(&remedies[kind], kind, cluster->kind).text,
                         remedies[kind].flags);
    return CS_DOES_NOT_FIT;
}
