/* Finding the place in the base of each of an adapter's tensors. PEFT saves the names that
 * transformers has in memory, so a stack of experts there may be many tensors of the base. */
#include "transform/adapter.h"

#include "base/memory.h"
#include "models/counterpart.h"
#include "models/mxfp4.h"

#include <string.h>

#define WRAPPED ".base_layer"

static const struct {
    const char *suffix;
    bool is_b, is_embedding;
} factors[] = {
    {".lora_A.weight", false, false},
    {".lora_B.weight", true, false},
    {".lora_embedding_A", false, true},
    {".lora_embedding_B", true, true},
};

/* ---- From a name in memory to the base's tensors ---- */

/* A model with a head has a prefix that a bare one lacks, and transformers loads either's files. */
static cs_change *find_by_prefix(const cs_adapter *self, const char *name) {
    const char *const prefixes[] = {"model", "transformer", self->base->model.outline.model_type};
    cs_change *found = cs_adapter_find(self, name);
    for (size_t i = 0; !found && i < CS_LENGTH(prefixes); i++) {
        size_t length = strlen(prefixes[i]);
        cs_path longer;
        if (cs_starts_with(name, prefixes[i]) && name[length] == '.')
            found = cs_adapter_find(self, name + length + 1);
        if (!found && cs_path_printf(&longer, "%s.%s", prefixes[i], name) == CS_OK)
            found = cs_adapter_find(self, longer.text);
    }
    return found;
}

/* For what has no rule: some models' files have older names than transformers has in memory. */
static cs_change *find(const cs_adapter *self, const char *name) {
    static const struct {
        const char *in_memory, *in_files;
    } renamings[] = {
        {"model.language_model.", "language_model.model."}, /* LLaVA, Gemma 3, Mistral 3 */
        {"lm_head.", "language_model.lm_head."},
        {"model.vision_tower.", "vision_tower.vision_model."},
        {"model.language_model.", "model."}, /* Qwen2-VL and Qwen2.5-VL */
        {"lm_head.", "embed_out."},          /* GPT-NeoX */
    };
    cs_change *found = find_by_prefix(self, name);
    for (size_t i = 0; !found && i < CS_LENGTH(renamings); i++) {
        cs_path renamed;
        if (cs_starts_with(name, renamings[i].in_memory) &&
            cs_path_printf(&renamed, "%s%s", renamings[i].in_files,
                           name + strlen(renamings[i].in_memory)) == CS_OK)
            found = cs_adapter_find(self, renamed.text);
    }
    return found;
}

/* One tensor of the adapter, on its way to the changes that it is for. */
typedef struct {
    cs_adapter *adapter;
    const char *key;
    const cs_tensor *tensor; /* NULL only to see whether the base has the target */
    size_t factor;           /* its row of `factors`, or their count for a replacement */
    bool is_wrapped;
    cs_path module, target;
    cs_counterpart in_base;
} entry;

static cs_status give(void *user, const char *name, const cs_shape *shape, cs_part_place place) {
    const entry *self = user;
    cs_change *change = find(self->adapter, name);
    if (!change && cs_adapter_find(self->adapter, cs_label_printf("%s" CS_MXFP4_BLOCKS, name).text))
        return cs_fail(CS_UNSUPPORTED, "%s is for %s, which is in MXFP4 and so needs a {dtype}",
                       self->key, name);
    if (!change)
        return cs_fail(CS_REFUSED,
                       "%s matches nothing: %s has no %s. Name the base that the adapter was "
                       "trained on",
                       self->key, self->adapter->base->contents.path, name);
    if (!self->tensor)
        return CS_OK;
    const cs_shape *own = &self->adapter->catalog->tensors[change->base].shape;
    if (shape && !cs_shape_equal(own, shape))
        return cs_fail(CS_DAMAGED, "the base's %s has the shape %s, but its config calls for %s",
                       name, cs_shape_label(own).text, cs_shape_label(shape).text);
    bool is_factor = self->factor < CS_LENGTH(factors);
    const cs_tensor **slot = !is_factor                   ? &change->replacement
                             : factors[self->factor].is_b ? &change->b
                                                          : &change->a;
    if (*slot)
        return cs_fail(CS_DAMAGED, "%s and %s are both for %s", (*slot)->name, self->key,
                       change->name);
    *slot = self->tensor;
    change->wraps_replacement |= self->is_wrapped;
    change->place = place;
    change->in_memory = shape ? self->in_base.shape : *own;
    if (place.is_transposed && own->ndim == 3)
        change->in_memory = (cs_shape){3, {own->dims[0], own->dims[2], own->dims[1]}};
    if (!is_factor || change->module)
        return CS_OK;
    change->is_embedding = factors[self->factor].is_embedding;
    return cs_copy_string(&change->module, self->module.text);
}

static cs_status give_to_all(entry *self) {
    const cs_model *in_memory = &self->adapter->in_memory;
    cs_forms forms = {in_memory, .to = &self->adapter->base->model};
    const char *name = self->target.text;
    /* It may have been trained on the language model alone. */
    cs_label nested = cs_label_printf("model.language_model%s", name + strcspn(name, "."));
    if (cs_starts_with(name, "model.") && !cs_rule_match(in_memory, name).rule &&
        !find(self->adapter, name) && cs_rule_match(in_memory, nested.text).rule)
        name = nested.text;
    self->in_base = cs_rule_match(in_memory, name).rule ? cs_counterpart_of(&forms, name)
                                                        : (cs_counterpart){.kind = CS_UNCHANGED};
    if (self->in_base.kind == CS_DIVIDED)
        return cs_for_each_part(&forms, name, give, self);
    cs_part_place place = {.is_transposed = self->in_base.kind == CS_TRANSPOSED};
    bool has_name = self->in_base.kind == CS_RENAMED || place.is_transposed;
    return give(self, has_name ? self->in_base.name.text : name, NULL, place);
}

/* ---- From a key to a name in memory ---- */

/* For target_parameters, PEFT wraps a module once for each, in the module's order, and the key
 * shows only how many wrappers lie outside the one that it belongs to. Without such a parameter,
 * the target stays the module's weight. */
static cs_status choose_parameter(entry *self) {
    static const char *const last_first[] = {"weight",  "down_proj_bias",    "down_proj",
                                             "up_proj", "gate_up_proj_bias", "gate_up_proj"};
    entry trial = {self->adapter, self->key, .module = self->module};
    int outside = 0;
    for (; cs_ends_with(trial.module.text, WRAPPED); outside++)
        trial.module.text[strlen(trial.module.text) - strlen(WRAPPED)] = '\0';
    for (size_t i = 0; i < CS_LENGTH(last_first); i++) {
        CS_TRY(cs_path_printf(&trial.target, "%s.%s", trial.module.text, last_first[i]));
        if (cs_lora_targets_parameter(&self->adapter->config, trial.target.text) &&
            give_to_all(&trial) != CS_REFUSED && outside-- == 0) {
            self->module = self->target = trial.target;
            break;
        }
    }
    return CS_OK;
}

cs_status cs_adapter_take(cs_adapter *adapter, const char *key, const cs_tensor *tensor) {
    const char *name = cs_starts_with(key, CS_PEFT_PREFIX) ? key + strlen(CS_PEFT_PREFIX) : key;
    entry self = {adapter, key, .tensor = tensor};
    while (self.factor < CS_LENGTH(factors) && !cs_ends_with(name, factors[self.factor].suffix))
        self.factor++;
    if (self.factor < CS_LENGTH(factors)) {
        int length = (int)(strlen(name) - strlen(factors[self.factor].suffix));
        CS_TRY(cs_path_printf(&self.module, "%.*s", length, name));
        CS_TRY(cs_path_printf(&self.target, "%s.weight", self.module.text));
        CS_TRY(choose_parameter(&self));
        return give_to_all(&self);
    }
    CS_TRY(cs_path_printf(&self.target, "%s", name));
    for (char *at; (at = strstr(self.target.text, WRAPPED ".")); self.is_wrapped = true)
        memmove(at, at + strlen(WRAPPED), strlen(at + strlen(WRAPPED)) + 1);
    return give_to_all(&self);
}
