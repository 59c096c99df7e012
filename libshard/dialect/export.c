/* The table of the dialects that are written. Each also has a row in the table of writers. */
#include "dialect/export.h"

#include "base/memory.h"
#include "dialect/megatron.h"
#include "dialect/torchtitan.h"
#include "models/inventory.h"

#include <string.h>

static const cs_exporter exporters[] = {
    {CS_AS_DCP, "dcp", cs_export_transformers, CS_FROM_MEMORY_FORM, CS_MASTERS_AS_WEIGHTS,
     .takes_any_model = true},
    {CS_AS_DEEPSPEED, "deepspeed", cs_export_transformers, CS_FROM_MEMORY_FORM, CS_MASTERS_ALWAYS,
     .takes_any_model = true},
    {CS_AS_MEGATRON, "megatron", cs_megatron_write, CS_FROM_MEMORY_FORM,
     .masters = CS_MASTERS_WITH_MOMENTS},
    {CS_AS_TORCHTITAN, "torchtitan", cs_titan_export_0_2, CS_FROM_SAVED_FORM,
     .masters = CS_MASTERS_AS_WEIGHTS},
    {CS_AS_TORCHTITAN_0_4, "torchtitan-0.4", cs_titan_export_0_4, CS_FROM_SAVED_FORM,
     .masters = CS_MASTERS_AS_WEIGHTS},
};

const cs_exporter *cs_exporter_of(cs_output_format format) {
    for (size_t i = 0; i < CS_LENGTH(exporters); i++)
        if (exporters[i].format == format)
            return &exporters[i];
    return NULL;
}

/* from_pretrained loads a bare model's names into a model with a head, as GPT-2's files need, but a
 * trainer loads only the very names that its model has. */
static const char *full_name(cs_label *room, const char *name, const char *prefix,
                             const cs_model *model) {
    if (!model->family || !model->has_head || strcmp(prefix, model->prefix) == 0)
        return name;
    const cs_rule *rule = cs_rule_match(model, name).rule;
    if (!rule || rule->slot == CS_HEAD || !cs_starts_with(name, prefix))
        return name;
    *room = cs_label_printf("%s%s", model->prefix, name + strlen(prefix));
    return room->text;
}

cs_status cs_export_transformers(cs_view *view, const cs_model *model) {
    const cs_catalog *source = cs_view_source(view);
    cs_label prefix = model->family ? cs_inventory_prefix(source, model).name : (cs_label){""};
    cs_label room;
    for (size_t i = 0; i < source->count; i++)
        CS_TRY(
            cs_view_rename(view, i, full_name(&room, source->tensors[i].name, prefix.text, model)));
    for (size_t i = 0; i < source->ties.keys.count; i++) {
        cs_tie_info tie = cs_catalog_tie(source, i);
        CS_TRY(cs_view_tie(view, tie.alias, full_name(&room, tie.tensor, prefix.text, model)));
    }
    return CS_OK;
}
