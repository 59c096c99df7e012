/* From a tensor's name to its rule, and from a rule to its tensors' names, shape and split. */
#include "models/model.h"

#include "base/input_limits.h"
#include "base/memory.h"

#include <assert.h>
#include <ctype.h>
#include <inttypes.h>
#include <string.h>

/* Each capture takes the values from 0 up to, but not, its `count`. */
static const struct {
    const char *mark;
    cs_size count;
} captures[] = {
    [CS_CAPTURE_LAYER] = {"{layer}", CS_SIZE_LAYERS},
    [CS_CAPTURE_EXPERT] = {"{expert}", CS_SIZE_EXPERTS},
};

static cs_capture capture_at(const char *pattern) {
    cs_capture capture = 0;
    while (!cs_starts_with(pattern, captures[capture].mark)) {
        capture++;
        assert(capture < CS_CAPTURE_COUNT);
    }
    return capture;
}

static int64_t value_count(const cs_model *model, cs_capture capture) {
    return CS_MIN(cs_model_size(model, captures[capture].count), CS_MAX_CAPTURE_VALUES);
}

/* Fills in `numbers` unless that is NULL, which is faster. */
static bool matches(const char *pattern, const char *name, int64_t *numbers) {
    for (; *pattern; pattern++) {
        if (*pattern == '{' && isdigit((unsigned char)*name)) {
            if (numbers)
                numbers[capture_at(pattern)] = strtoll(name, NULL, 10);
            pattern = strchr(pattern, '}');
            while (isdigit((unsigned char)*name))
                name++;
        } else if (*pattern == '{' || *pattern != *name++) {
            return false;
        }
    }
    return *name == '\0';
}

/* Drops one leading segment after another. A number ends the search: what follows it belongs to a
 * layer, and must not be taken for one of the model's own tensors. */
cs_name_match cs_rule_match(const cs_model *model, const char *name) {
    cs_name_match match = {0};
    for (int capture = 0; capture < CS_CAPTURE_COUNT; capture++)
        match.numbers[capture] = -1;
    for (const char *rest = name; model->family && !isdigit((unsigned char)*rest); rest++) {
        for (const cs_rule *rule = model->family->rules; rule->name; rule++) {
            if (matches(rule->name, rest, NULL)) {
                matches(rule->name, rest, match.numbers);
                match.rule = rule;
                match.prefix_length = (size_t)(rest - name);
                return match;
            }
        }
        if (!(rest = strchr(rest, '.')))
            break;
    }
    return match;
}

bool cs_match_is_in_range(const cs_model *model, const cs_name_match *match) {
    for (cs_capture capture = 0; capture < CS_CAPTURE_COUNT; capture++)
        if (match->numbers[capture] >= value_count(model, capture))
            return false;
    return true;
}

/* The count stops just above what a catalog can hold, since a config can claim anything. */
int64_t cs_rule_count(const cs_model *model, const cs_rule *rule) {
    int64_t count = 1;
    for (const char *mark = strchr(rule->name, '{'); mark; mark = strchr(mark + 1, '{'))
        count = CS_MIN(count * value_count(model, capture_at(mark)), CS_MAX_TENSORS + 1);
    return count;
}

/* The captures are the digits of `instance`, the lowest first. */
cs_label cs_rule_name(const cs_model *model, const cs_rule *rule, const char *prefix,
                      int64_t instance) {
    const char *rest = rule->name;
    cs_label name = cs_label_printf("%s", rule->traits & CS_IS_HEAD ? "" : prefix);
    for (const char *mark; (mark = strchr(rest, '{')); rest = strchr(mark, '}') + 1) {
        int64_t values = value_count(model, capture_at(mark));
        name = cs_label_printf("%s%.*s%" PRId64, name.text, (int)(mark - rest), rest,
                               instance % values);
        instance /= values;
    }
    return cs_label_printf("%s%s", name.text, rest);
}

cs_shape cs_rule_shape(const cs_model *model, const cs_rule *rule) {
    cs_shape shape = {0};
    for (; shape.ndim < CS_MAX_RULE_DIMS && rule->shape[shape.ndim] != CS_SIZE_NONE; shape.ndim++)
        shape.dims[shape.ndim] = cs_model_size(model, rule->shape[shape.ndim]);
    return shape;
}

static void add_section(cs_split *split, int64_t size, bool repeat) {
    split->repeat[split->section_count] = repeat;
    split->sections[split->section_count++] = size;
}

static void add_sections(cs_split *split, const cs_model *model, cs_size size) {
    switch (size) {
    case CS_SIZE_GATE_UP:
        add_section(split, model->mlp, false);
        add_section(split, model->mlp, false);
        break;
    case CS_SIZE_QUERIES:
    case CS_SIZE_KV:
        split->head_size = model->head_size;
        add_section(split, cs_model_size(model, size), size == CS_SIZE_KV);
        break;
    case CS_SIZE_QKV_BLOCKS:
        add_sections(split, model, CS_SIZE_QUERIES);
        add_sections(split, model, CS_SIZE_KV);
        add_sections(split, model, CS_SIZE_KV);
        break;
    case CS_SIZE_QKV_BY_HEAD:
        split->head_size = 3 * model->head_size;
        add_section(split, cs_model_size(model, size), false);
        break;
    default: break;
    }
}

cs_status cs_rule_split(cs_split *split, const cs_model *model, const cs_rule *rule,
                        const char *name, const cs_shape *shape, int tp) {
    *split = (cs_split){0};
    if (shape->ndim > 0)
        cs_split_add(split, CS_DP, 0);
    if (!rule || rule->tp_dim == CS_NO_DIM)
        return CS_OK;

    cs_split divided = {.section_axis = CS_TP};
    cs_split_add(&divided, CS_TP, rule->tp_dim);
    cs_split_add(&divided, CS_DP, 0);
    add_sections(&divided, model, rule->shape[rule->tp_dim]);
    if (shape->ndim == cs_rule_shape(model, rule).ndim &&
        cs_split_check_shape(&divided, shape) == CS_OK)
        *split = divided;
    else if (tp > 1)
        return cs_fail(CS_INVALID,
                       "%s has the shape %s, which the sizes and heads in config.json do not "
                       "give; name the model's own config with {base}",
                       name, cs_shape_label(shape).text);
    return CS_OK;
}
