/* From a config to a model. A family may be like another, and a multimodal one holds a family of
 * language models, so its description is first gathered from all of those. */
#include "models/model.h"

#include "base/memory.h"
#include "models/families/families.h"
#include "storage/file.h"

#include <assert.h>
#include <string.h>

#define MAX_LIKENESS 6

typedef struct {
    const cs_family *base;    /* the one that has the language model's nodes */
    const cs_family *wrapper; /* the multimodal family around it, or NULL */
    cs_form saved_form, memory_form, other_forms;
    /* The usual settings, the form's, the default sizes, each family's settings from the most
     * general on, and the wrapper's. */
    cs_scope scopes[MAX_LIKENESS + 4];
    cs_scope *text, *whole;
    const char *form_settings[5];
} description;

const cJSON *cs_model_text_config(const cs_model *model) {
    const cJSON *text = cs_json_get(model->config, "text_config");
    return cJSON_IsObject(text) ? text : model->config;
}

/* NULL if a multimodal model's language model has no rules. */
static const cs_family *text_family(const cs_model *model, const cs_family *family) {
    if (!family || !family->text_type)
        return family;
    const char *type = cs_json_string(cs_json_get(cs_model_text_config(model), "model_type"));
    const cs_family *named = cs_family_find(type);
    return type && !(named && named->text_type) ? named : cs_family_find(family->text_type);
}

static void add_forms(description *self, const cs_family *family) {
    self->saved_form |= family->saved_form;
    self->memory_form |= family->memory_form | (family->saved_names ? (cs_form)CS_MEMORY_NAMES : 0);
    self->other_forms |= family->other_forms;
}

static void add_family(description *self, const cs_family *family) {
    if (family->like)
        add_family(self, cs_family_find(family->like));
    if (family->nodes) {
        self->base = family;
        self->saved_form = self->memory_form = self->other_forms = 0;
    }
    add_forms(self, family);
    assert(self->text + 2 < self->scopes + CS_LENGTH(self->scopes));
    self->text[1] = cs_scope_in(self->text, family->settings);
    self->whole = ++self->text;
}

/* Without a text_config, a multimodal family may have other sizes than its language model's own. */
static const char *const *default_sizes(const cs_model *model) {
    const char *const *own = cs_family_default_sizes(model->family);
    return own && cs_model_text_config(model) == model->config
               ? own
               : cs_family_default_sizes(text_family(model, model->family));
}

static void describe(description *self, cs_model *model) {
    *self = (description){
        .form_settings = {model->form & CS_OLDER_FORM ? "older = 1" : "older = 0",
                          model->form & CS_MEMORY_NAMES ? "in_memory = 1" : "in_memory = 0",
                          model->form & CS_STACKED_EXPERTS ? "stacked = 1" : "stacked = 0",
                          model->form & CS_TRANSPOSED_EXPERTS ? "transposed = 1"
                                                              : "transposed = 0"}};
    self->scopes[0] = (cs_scope){.settings = cs_usual_settings,
                                 .config = cs_model_text_config(model),
                                 .problem = &model->problem};
    self->scopes[1] = cs_scope_in(self->scopes, self->form_settings);
    self->scopes[2] = cs_scope_in(self->scopes + 1, default_sizes(model));
    self->text = self->scopes + 2;
    add_family(self, text_family(model, model->family));
    if (!model->family->text_type)
        return;
    self->wrapper = model->family;
    self->other_forms &= ~(cs_form)CS_OTHER_PREFIXES;
    add_forms(self, self->wrapper);
    self->whole = self->text + 1;
    *self->whole = cs_scope_in(self->text, self->wrapper->settings);
    self->whole->config = model->config;
}

static cs_status make_rules(cs_model *model, bool with_starts) {
    description self;
    describe(&self, model);
    const cs_family *outer = self.wrapper ? self.wrapper : self.base;
    cs_prefixes prefixes = outer->prefixes[model->form & CS_OTHER_PREFIXES ? 1 : 0];
    const char *text = prefixes.text ? prefixes.text : "model.";
    model->prefix = self.wrapper ? prefixes.towers : text;
    cs_rules *rules = &model->rules;
    CS_TRY(cs_rules_expand(rules, self.base->nodes, self.text,
                           &(cs_expansion){text + strlen(model->prefix),
                                           prefixes.head ? prefixes.head : "",
                                           .with_starts = with_starts}));
    if (!(model->form & CS_MEMORY_NAMES))
        cs_rules_rename(rules, self.base->saved_names);
    if (outer->towers)
        CS_TRY(cs_rules_expand(rules, outer->towers, self.whole,
                               &(cs_expansion){"", "", CS_IN_TOWER, with_starts}));
    if (model->form & CS_OLDER_FORM)
        cs_rules_rename(rules, outer->older_names);
    CS_FOR_EACH_RULE (rule, model)
        if (rule->number_count > 0 && rule->captures[0] == CS_CAPTURE_LAYER)
            model->stack = cs_label_printf("%.*s", (int)strcspn(rule->name, "#"), rule->name);
    cs_rules_sort(rules);
    return CS_OK;
}

static int64_t size(const description *self, const char *setting) {
    return cs_size_of(cs_evaluate(self->text, setting));
}

static void read_settings(cs_model *model) {
    description self;
    describe(&self, model);
    model->layers = size(&self, "layers");
    model->hidden = size(&self, "hidden");
    model->embedding = size(&self, "embedding");
    model->vocab = size(&self, "vocab");
    model->positions = size(&self, "positions");
    model->mlp = size(&self, "mlp");
    model->heads = size(&self, "heads");
    model->kv_heads = size(&self, "kv_heads");
    model->head_size = size(&self, "head");
    model->experts = size(&self, "experts");
    model->active_experts = size(&self, "experts and active_experts");
    model->tied = cs_is_true(cs_evaluate(self.whole, "tied"));
    model->has_padding_row = size(&self, "has_padding_row") > 0;
    double padding = cs_evaluate(self.text, "default_padding");
    model->default_padding = isnan(padding) ? CS_NO_PADDING : (int64_t)padding;
    model->form = model->saved_form = self.saved_form;
    model->memory_form = self.memory_form;
    model->is_published_as_in_memory = self.base->is_published_as_in_memory;
    model->varying_forms = (self.saved_form ^ self.memory_form) | self.other_forms;
}

static cs_dtype read_dtype(const cJSON *config, cs_dtype otherwise) {
    const char *name = cs_json_string(cs_json_get(config, "dtype"));
    if (!name)
        name = cs_json_string(cs_json_get(config, "torch_dtype"));
    cs_dtype dtype = name ? cs_dtype_parse_torch(name) : CS_NO_DTYPE;
    return dtype == CS_NO_DTYPE ? otherwise : dtype;
}

cs_status cs_model_from_config(cs_model *model, cJSON *config) {
    *model = (cs_model){.config = config, .fp32_rules = cs_fp32_rules_of(config)};
    model->dtype = read_dtype(config, read_dtype(cs_model_text_config(model), CS_F32));
    cs_quantization_read_config(&model->quantization, config);
    model->quantized = model->quantization.is_declared;
    cs_outline_read(&model->outline, config);
    model->has_cross_attention = cJSON_IsTrue(cs_json_get(config, "add_cross_attention"));

    const cs_family *family = cs_family_find(cs_json_string(cs_json_get(config, "model_type")));
    const cs_family *text = text_family(model, family);
    const char *class = model->outline.architecture;
    bool is_causal = cs_ends_with_any(class, CS_WORDS("ForCausalLM", "LMHeadModel"));
    model->has_head =
        !*class || is_causal || (text != family && cs_ends_with(class, "ForConditionalGeneration"));
    /* A causal model under a multimodal config is the language model alone. */
    model->family = !text || is_causal ? text : family;
    if (!model->family)
        return CS_OK;
    read_settings(model);
    return make_rules(model, false);
}

cs_status cs_model_load(cs_model *model, const char *config_path) {
    cJSON *config;
    *model = (cs_model){0};
    CS_TRY(cs_json_load_object(&config, config_path));
    return cs_model_from_config(model, config);
}

cs_status cs_model_in_form(cs_model *copy, const cs_model *model, cs_form form, bool with_starts) {
    assert(model->family);
    *copy = *model;
    copy->form = form;
    copy->rules = (cs_rules){0};
    copy->config = cJSON_Duplicate(model->config, true);
    if (!copy->config)
        return cs_out_of_memory();
    return make_rules(copy, with_starts);
}

void cs_model_free(cs_model *model) {
    cJSON_Delete(model->config);
    free(model->rules.items);
    *model = (cs_model){0};
}

cs_status cs_model_check_config(const cs_model *model) {
    return *model->problem.text ? cs_fail(CS_DAMAGED, "%s", model->problem.text) : CS_OK;
}
