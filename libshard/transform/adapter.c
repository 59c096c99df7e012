#include "transform/adapter.h"

#include "base/context.h"
#include "base/memory.h"
#include "storage/text_file.h"

#include <string.h>

bool cs_adapter_unties(const cs_adapter *adapter, size_t tie) {
    const cs_change *alias = &adapter->changes[adapter->base->contents.catalog.count + tie];
    return cs_is_changed(alias) || cs_is_changed(&adapter->changes[alias->base]);
}

static bool may_be_tied(const cs_adapter *self, const cs_change *change) {
    static const char *const words[] = {"embed", "wte", "shared.weight", "lm_head"};
    bool seems_so = change->is_embedding;
    for (size_t i = 0; i < CS_LENGTH(words); i++)
        seems_so |= strstr(change->name, words[i]) != NULL;
    return self->may_hide_tie && seems_so &&
           self->base->contents.catalog.tensors[change->base].shape.ndim == 2;
}

static void share_wrapped(cs_change *to, const cs_change *from) {
    if (from->wraps_replacement && !to->replacement)
        to->replacement = from->replacement;
}

/* While it is not merged, an adapter on one of two tied modules leaves the other as it was. */
cs_status cs_adapter_untie(cs_adapter *self) {
    const cs_catalog *catalog = &self->base->contents.catalog;
    const cs_model *model = &self->base->model;
    for (size_t t = 0; t < catalog->ties.keys.count; t++) {
        cs_change *alias = &self->changes[catalog->count + t], *own = &self->changes[alias->base];
        if (!cs_adapter_unties(self, t))
            continue;
        if (self->config.keeps_ties && cs_is_changed(alias) != cs_is_changed(own))
            return cs_fail(CS_UNSUPPORTED,
                           "ensure_weight_tying is set, but only one of %s and %s is in the "
                           "adapter; merge it with PEFT",
                           own->name, alias->name);
        share_wrapped(alias, own);
        share_wrapped(own, alias);
        cs_note(&self->base->context, "the adapter unties %s from %s, so both are written",
                alias->name, own->name);
        self->unties = true;
    }
    for (size_t i = 0; i < catalog->count; i++) {
        const cs_change *change = &self->changes[i];
        if (!cs_is_changed(change))
            continue;
        const cs_rule *rule = cs_rule_match(model, change->name).rule;
        self->unties |= model->tied && rule && (rule->traits & (CS_IS_EMBEDDING | CS_IS_HEAD));
        if (may_be_tied(self, change))
            return cs_fail(CS_UNSUPPORTED,
                           "it changes %s, which may be tied to another weight, and there are no "
                           "rules to untie this model; save the base with both weights and with "
                           "tie_word_embeddings set to false",
                           change->name);
    }
    return CS_OK;
}

static cs_status read_base_config(cs_adapter *self) {
    const cs_checkpoint *base = self->base;
    const char *path = cs_side_files_config(&base->side_files);
    if (!path)
        return CS_OK;
    cJSON *config;
    CS_TRY(cs_json_load_object(&config, path));
    const char *type = cs_json_string(cs_json_get(config, "model_type"));
    self->model_type = cs_label_printf("%s", type ? type : "");
    self->may_hide_tie =
        !base->model.family && !cJSON_IsFalse(cs_json_get(config, "tie_word_embeddings"));
    cJSON_Delete(config);
    return CS_OK;
}

static cs_status list_unchanged(cs_adapter *self) {
    const cs_catalog *catalog = &self->base->contents.catalog;
    CS_TRY(CS_NEW(self->changes, catalog->count + catalog->ties.keys.count));
    self->change_count = catalog->count + catalog->ties.keys.count;
    for (size_t i = 0; i < catalog->count; i++)
        self->changes[i] = (cs_change){.name = catalog->tensors[i].name, .base = i};
    for (size_t t = 0; t < catalog->ties.keys.count; t++) {
        cs_change *alias = &self->changes[catalog->count + t];
        *alias = (cs_change){.name = catalog->ties.keys.items[t], .is_alias = true};
        if (!cs_catalog_find(catalog, alias->name, &alias->base))
            return cs_fail(CS_DAMAGED, "%s: %s is tied to nothing", self->base->contents.path,
                           alias->name);
    }
    return CS_OK;
}

/* By name, since a trainer's checkpoint has the optimizer's state in the same folder. */
static cs_status open_weights(cs_adapter *self, const char *folder) {
    static const char *const names[] = {"adapter_model.safetensors", "adapter_model.csz",
                                        "adapter_model.bin"};
    for (size_t i = 0; i < CS_LENGTH(names); i++) {
        cs_path path;
        CS_TRY(cs_path_join(&path, folder, names[i]));
        if (cs_path_exists(path.text))
            return cs_open(&self->checkpoint, path.text, &(cs_open_options){.ties = CS_TIES_IGNORE},
                           &self->base->context);
    }
    return cs_fail(CS_DAMAGED, "%s: has no %s, %s or %s", folder, names[0], names[1], names[2]);
}

cs_status cs_adapter_open(cs_adapter **adapter, const char *source, const cs_checkpoint *base) {
    CS_TRY(CS_NEW(*adapter, 1));
    cs_adapter *self = *adapter;
    self->base = base;
    cs_path folder;
    CS_TRY(cs_hub_locate(&folder, NULL, source, CS_HUB_ADAPTER, &base->context));
    CS_TRY(cs_path_join(&self->config_path, folder.text, CS_LORA_CONFIG_NAME));
    CS_TRY(cs_lora_config_read(&self->config, self->config_path.text));
    const char *trained_on =
        cs_json_string(cs_json_get(self->config.json, "base_model_name_or_path"));
    if (trained_on && *trained_on)
        cs_note(&base->context, "the adapter was trained on %s; merging it into %s", trained_on,
                base->contents.path);
    CS_TRY(open_weights(self, folder.text));
    CS_TRY(cs_side_files_add(&self->side_files, folder.text, NULL));
    CS_TRY(read_base_config(self));
    CS_TRY(list_unchanged(self));
    cs_status status = cs_adapter_match(self);
    if (status == CS_OK)
        status = cs_adapter_untie(self);
    return cs_blame(status, "%s", self->checkpoint->contents.path);
}

void cs_adapter_free(cs_adapter *adapter) {
    if (!adapter)
        return;
    for (size_t i = 0; i < adapter->change_count; i++)
        free(adapter->changes[i].module);
    free(adapter->changes);
    cs_lora_config_free(&adapter->config);
    cs_side_files_free(&adapter->side_files);
    cs_close(adapter->checkpoint);
    free(adapter);
}
