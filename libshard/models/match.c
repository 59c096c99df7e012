/* From a tensor's name to its rule and its place in the model, and from a rule to its tensors. */
#include "models/model.h"

#include "base/input_limits.h"
#include "base/memory.h"

#include <inttypes.h>
#include <string.h>

#define DIGITS "0123456789"

/* What follows `segments` in a name, where it has them at its start or after a dot; or NULL. */
static const char *after(const char *name, const char *segments) {
    for (const char *at = name; (at = strstr(at, segments)); at++)
        if (at == name || at[-1] == '.')
            return at + strlen(segments);
    return NULL;
}

/* The number that is the first segment of `rest`, or -1. */
static int64_t leading_number(const char *rest) {
    size_t length = rest ? strspn(rest, DIGITS) : 0;
    return length > 0 && (rest[length] == '.' || !rest[length]) ? strtoll(rest, NULL, 10) : -1;
}

/* A name as rules have it, with # in place of its numbers. */
typedef struct {
    char text[CS_MAX_NAME + 1];
    int64_t numbers[CS_MAX_RULE_NUMBERS];
    int count;
} pattern;

static bool make_pattern(pattern *self, const char *name) {
    char *end = self->text;
    self->count = 0;
    if (strlen(name) > CS_MAX_NAME)
        return false;
    for (bool starts_segment = true; *name; starts_segment = end[-1] == '.') {
        int64_t number = starts_segment ? leading_number(name) : -1;
        if (number < 0) {
            *end++ = *name++;
            continue;
        }
        if (self->count == CS_MAX_RULE_NUMBERS)
            return false;
        self->numbers[self->count++] = number;
        *end++ = '#';
        name += strspn(name, DIGITS);
    }
    *end = '\0';
    return true;
}

/* Drops one leading segment after another. A number ends the search: what follows it belongs to a
 * layer, and must not be taken for one of the model's own tensors. */
static cs_name_match match_any_prefix(const cs_model *model, const char *name) {
    cs_name_match match = {.numbers = {-1, -1, -1}};
    pattern wanted;
    if (!model->family || !make_pattern(&wanted, name))
        return match;
    for (const char *rest = wanted.text; *rest != '#'; rest++) {
        if ((match.rule = cs_rules_find(&model->rules, rest, wanted.numbers, wanted.count))) {
            for (int n = 0; n < wanted.count; n++)
                match.numbers[match.rule->captures[n]] = wanted.numbers[n];
            match.is_in_range = cs_rule_covers(match.rule, wanted.numbers);
            match.prefix_length = (size_t)(rest - wanted.text);
            break;
        }
        if (!(rest = strchr(rest, '.')))
            break;
    }
    return match;
}

/* Layers for multi-token prediction are named as ordinary ones, under a prefix of their own. */
cs_name_match cs_rule_match(const cs_model *model, const char *name) {
    const char *rest = after(name, "mtp.layers.");
    cs_name_match match = match_any_prefix(
        model, rest ? cs_label_printf("%s%s", model->stack.text, rest).text : name);
    match.is_in_range &= !after(name, "mtp");
    return match;
}

/* The count stops just above what a catalog can hold, since a config can claim anything. */
int64_t cs_rule_count(const cs_rule *rule) {
    int64_t count = 1;
    for (int n = 0; n < rule->number_count; n++)
        count = CS_MIN(count * cs_range_length(rule->numbers[n]), CS_MAX_TENSORS + 1);
    return count;
}

/* The numbers are the digits of `instance`, the lowest first. */
cs_label cs_rule_name(const cs_rule *rule, const char *prefix, int64_t instance) {
    const char *rest = rule->name;
    cs_label name = cs_label_printf("%s", rule->slot == CS_HEAD ? "" : prefix);
    for (int n = 0; n < rule->number_count; n++) {
        int length = (int)strcspn(rest, "#");
        int64_t values = CS_MAX(cs_range_length(rule->numbers[n]), 1);
        name = cs_label_printf("%s%.*s%" PRId64, name.text, length, rest,
                               rule->numbers[n].begin + instance % values);
        instance /= values;
        rest += length + 1;
    }
    return cs_label_printf("%s%s", name.text, rest);
}

cs_status cs_rule_split(cs_split *split, const cs_rule *rule, const char *name,
                        const cs_shape *shape, int tp) {
    *split = (cs_split){0};
    if (!rule || rule->split.count == 0)
        return CS_OK;
    if (shape->ndim == rule->shape.ndim && cs_split_check_shape(&rule->split, shape) == CS_OK)
        *split = rule->split;
    else if (tp > 1)
        return cs_fail(CS_INVALID,
                       "%s has the shape %s, which the sizes and heads in config.json do not "
                       "give; name the model's own config with {base}",
                       name, cs_shape_label(shape).text);
    return CS_OK;
}

cs_location cs_model_locate(const cs_model *model, const char *name, const cs_shape *shape) {
    const cs_rule *rule = cs_rule_match(model, name).rule;
    const char *in_experts = after(name, "experts.");
    cs_location at = {CS_BEFORE_LAYERS, -1, .expert = leading_number(in_experts)};
    at.is_stack = (rule ? rule->traits & CS_IS_STACK : in_experts && at.expert < 0) &&
                  shape->ndim > 0 && shape->dims[0] == model->experts;
    /* What a quantizer adds to a module goes with the module's weight. */
    if (!rule) {
        int module = (int)(cs_leaf_name(name) - name);
        rule = cs_rule_match(model, cs_label_printf("%.*sweight", module, name).text).rule;
    }
    if (rule && (rule->traits & CS_IN_TOWER))
        return at;
    bool is_prediction = cs_model_is_prediction(model, name);
    at.layer = is_prediction ? -1 : leading_number(after(name, model->stack.text));
    bool is_last = rule ? rule->traits & CS_IS_LAST
                        : after(name, "lm_head.") || after(name, "score.") ||
                              after(name, "classifier.") || after(name, "qa_outputs.") ||
                              after(name, "v_head.");
    at.part = at.layer >= 0 ? CS_IN_LAYER : is_prediction || is_last ? CS_AFTER_LAYERS : at.part;
    return at;
}
