/* Whether a set of tensors is the model that a config describes. */
#include "base/memory.h"
#include "models/inventory.h"

#include <string.h>

/* ZeRO-3 leaves a tensor of the shape [0] in place of each parameter that it has partitioned. */
static cs_status check_gathered(const cs_catalog *catalog, const char *path) {
    for (const cs_tensor *tensor = catalog->tensors; tensor < catalog->tensors + catalog->count;
         tensor++)
        if (tensor->shape.ndim == 1 && tensor->shape.dims[0] == 0 &&
            cs_ends_with(tensor->name, ".weight"))
            return cs_fail(CS_DAMAGED,
                           "%s: %s is empty, as in a ZeRO-3 model that was saved without gathering "
                           "its weights; DeepSpeed's own checkpoint, in global_stepN, has them",
                           path, tensor->name);
    return CS_OK;
}

/* The rules leave out the heads of other tasks, whose sizes and splits nothing depends on. */
static cs_status check_task_head(const cs_catalog *catalog, const cs_model *model,
                                 const char *path) {
    static const struct {
        const char *task, *names[3];
    } heads[] = {
        {"ForSequenceClassification", {"score.weight"}},
        {"ForTokenClassification", {"score.weight", "classifier.weight"}},
        {"ForQuestionAnswering", {"qa_outputs.weight"}},
    };
    for (size_t h = 0; !model->outline.has_custom_code && h < CS_LENGTH(heads); h++) {
        bool is_there = !cs_ends_with(model->outline.architecture, heads[h].task);
        for (size_t i = 0; !is_there && i < catalog->count; i++)
            is_there = cs_ends_with_any(catalog->tensors[i].name, heads[h].names);
        if (!is_there)
            return cs_fail(CS_DAMAGED, "%s: the head of config.json's %s is missing", path,
                           model->outline.architecture);
    }
    return CS_OK;
}

/* Each of these faults explains all the others that would follow from it. */
static cs_status check_kind(const cs_catalog *catalog, const cs_model *model, const char *path) {
    CS_TRY(check_gathered(catalog, path));
    if (!*model->outline.model_type || model->outline.has_custom_code)
        return CS_OK;
    for (size_t i = 0; i < catalog->count; i++) {
        const char *name = catalog->tensors[i].name;
        if (strstr(name, ".lora_A.") || strstr(name, ".lora_embedding_A"))
            return cs_fail(CS_DAMAGED,
                           "%s: %s belongs to a PEFT adapter, which is not merged; `coloshard "
                           "merge` does that",
                           path, name);
    }
    /* transformers would take such weights for plain numbers, or not find them at all. */
    for (size_t i = 0; !model->quantized && i < catalog->count; i++) {
        const char *name = catalog->tensors[i].name;
        if (cs_ends_with_any(
                name, CS_WORDS(".weight_scale_inv", ".weight_scale", ".qweight", ".weight.absmax")))
            return cs_fail(
                CS_DAMAGED,
                "%s: %s belongs to a quantized weight, but config.json declares no quantization",
                path, name);
    }
    return CS_OK;
}

cs_status cs_model_check(const cs_catalog *catalog, const cs_model *model, const char *path,
                         cs_problems *problems) {
    /* An adapter's folder may hold its base's config. */
    if (cs_catalog_is_adapter(catalog))
        return cs_tolerate(problems, check_gathered(catalog, path));
    cs_status status = check_kind(catalog, model, path);
    if (status != CS_OK)
        return cs_tolerate(problems, status);
    if (!model->family)
        return cs_outline_check(catalog, &model->outline, model->quantized, path, problems);
    CS_TRY(cs_inventory_check(catalog, model, path, problems));
    /* Towers that the rules do not list still have their depth checked. */
    if (model->family->text_type && !model->family->towers)
        CS_TRY(cs_outline_check(catalog, &model->outline, model->quantized, path, problems));
    return cs_tolerate(problems, check_task_head(catalog, model, path));
}

cs_status cs_model_check_prefix(const cs_catalog *catalog, const cs_model *model,
                                const char *path) {
    if (!model->family || cs_catalog_is_adapter(catalog))
        return CS_OK;
    cs_prefix prefix = cs_inventory_prefix(catalog, model);
    if (!prefix.is_loadable)
        return cs_fail(CS_DAMAGED,
                       "%s: the names start with %s where transformers looks for %s; "
                       "`coloshard merge` without {rename} puts that right",
                       path, prefix.name.text, model->prefix);
    return CS_OK;
}
