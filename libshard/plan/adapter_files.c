/* What an adapter or a base changes among an output's side files. */
#include "plan/plan.h"

#include "base/context.h"
#include "storage/text_file.h"

#include <fnmatch.h>
#include <string.h>

/* These are glibc's extended globs, as in folder/names.h. */
#define VOCABULARY                                                                                 \
    "@(tokenizer?(.+([0-9.])).json|tekken.json|vocab*.@(json|txt)|*.model?(.v*)|*.@(tiktoken|spm)" \
    ")"
#define TOKENIZER "@(" VOCABULARY "|merges.txt|@(special_tokens_map|added_tokens).json)"
#define TEMPLATES "@(chat_template.*|additional_chat_templates/*)"
#define SETTINGS "@(tokenizer_config.json|*processor_config.json|generation_config.json)"
#define CODE "@(tokenization|*processing)_*.py"

static bool matches(const char *glob, const char *name) {
    return fnmatch(glob, name, FNM_EXTMATCH | FNM_PATHNAME) == 0;
}

static bool has_any(const cs_side_files *files, const char *glob) {
    for (size_t i = 0; i < files->names.count; i++)
        if (matches(glob, files->names.items[i]))
            return true;
    return false;
}

static void remove_all(cs_side_files *files, const char *glob) {
    for (size_t i = files->names.count; i-- > 0;)
        if (matches(glob, files->names.items[i]))
            cs_side_files_remove(files, files->names.items[i]);
}

static cs_status has_template(bool *has, const cs_side_files *files) {
    const char *path = cs_side_files_find(files, "tokenizer_config.json");
    cJSON *config = NULL;
    if (path)
        CS_TRY(cs_json_load_object(&config, path));
    const cJSON *template = cs_json_get(config, "chat_template");
    *has = has_any(files, TEMPLATES) || (template && !cJSON_IsNull(template));
    cJSON_Delete(config);
    return CS_OK;
}

/* The adapter was trained with the tokenizer and the template that were saved beside it. Each
 * replaces the base's as a whole, since transformers would prefer some of the base's files. */
static cs_status take_adapters_files(cs_side_files *output, const cs_side_files *own) {
    bool has_own_template;
    CS_TRY(has_template(&has_own_template, own));
    if (has_own_template)
        remove_all(output, TEMPLATES);
    if (has_any(own, VOCABULARY))
        remove_all(output, TOKENIZER);
    for (size_t i = 0; i < own->names.count; i++) {
        const char *name = own->names.items[i];
        if (!matches("@(" TOKENIZER "|" TEMPLATES "|" SETTINGS "|" CODE ")", name))
            continue;
        cs_side_files_remove(output, name);
        CS_TRY(cs_side_files_put(output, name, own->paths.items[i]));
    }
    return CS_OK;
}

/* A base's vocabulary also replaces the source's as a whole, whatever their files are named. */
static cs_status keep_only_bases_vocabulary(cs_plan *plan) {
    cs_side_files base = {0}, *output = &plan->side_files;
    cs_status status = cs_side_files_add(&base, plan->source->base, NULL);
    bool has_vocabulary = status == CS_OK && has_any(&base, VOCABULARY);
    for (size_t i = output->names.count; has_vocabulary && i-- > 0;) {
        const char *name = output->names.items[i];
        if (!matches(TOKENIZER, name) || cs_side_files_find(&base, name) ||
            cs_file_kind_of(name) != CS_SETTINGS_FILE)
            continue;
        cs_note(&plan->source->context, "leaving out %s, since the tokenizer is that of {base}",
                output->paths.items[i]);
        cs_side_files_remove(output, name);
    }
    cs_side_files_free(&base);
    return status;
}

cs_status cs_plan_adapter_files(cs_plan *plan) {
    if (plan->source->base)
        CS_TRY(keep_only_bases_vocabulary(plan));
    const char *config = cs_side_files_find(&plan->side_files, CS_LORA_CONFIG_NAME);
    /* Beside a model, that config makes transformers look for the adapter's weights. */
    if (config && !cs_catalog_is_adapter(&plan->target)) {
        if (!plan->adapter)
            cs_note(&plan->source->context,
                    "leaving out the adapter of %s; `merge --lora` with its folder merges it",
                    config);
        cs_side_files_remove(&plan->side_files, CS_LORA_CONFIG_NAME);
    }
    return plan->adapter ? take_adapters_files(&plan->side_files, &plan->adapter->side_files)
                         : CS_OK;
}
