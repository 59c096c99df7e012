/* Expanding a family's tree into rules. A module whose name has a capture is expanded for each of
 * its numbers, and a run of numbers with the same outcome shares one set of rules. If nothing in
 * the module reads the number, the first expansion stands for all. */
#include "models/schema/rules.h"

#include "base/memory.h"

#include <assert.h>
#include <stdio.h>
#include <string.h>

typedef struct {
    cs_rules *rules;
    const cs_expansion *options;
} expander;

static const struct {
    const char *segment, *variable, *count;
} captures[] = {
    [CS_CAPTURE_LAYER] = {"{layer}", "layer", "layers"},
    [CS_CAPTURE_EXPERT] = {"{expert}", "expert", "experts"},
    [CS_CAPTURE_BLOCK] = {"{block}", "block", "blocks"},
};

/* ---- Tensors ---- */

static int64_t greatest_common_divisor(int64_t a, int64_t b) {
    return b == 0 ? a : greatest_common_divisor(b, a % b);
}

/* Reads what is between the brackets, and gives its size. A split has one head size, so for
 * sections whose heads differ it is their common divisor; the module's other tensors then limit tp.
 */
static double read_sections(cs_split *split, const char **text, cs_scope *scope) {
    double total = 0;
    do {
        double size = cs_evaluate_next(scope, text);
        if (cs_accept(text, "of")) {
            double head = cs_evaluate_next(scope, text);
            split->head_size = greatest_common_divisor(split->head_size, cs_size_of(head));
            split->repeat[split->section_count] = cs_accept(text, "repeat");
            size *= head;
        } else if (split->section_count == 0 && cs_accept(text, "]")) {
            return size;
        }
        assert(split->section_count < CS_MAX_SECTIONS);
        split->section_axis = CS_TP;
        split->sections[split->section_count++] = cs_size_of(size);
        total += size;
    } while (cs_accept(text, "|"));
    bool is_closed = cs_accept(text, "]");
    assert(is_closed);
    return total;
}

static void read_shape(cs_rule *rule, const char *text, cs_scope *scope) {
    for (bool has_more = *text; has_more; has_more = cs_accept(&text, ",")) {
        bool is_divided = cs_accept(&text, "[");
        if (is_divided)
            cs_split_add(&rule->split, CS_TP, rule->shape.ndim);
        rule->shape.dims[rule->shape.ndim++] =
            cs_size_of(is_divided ? read_sections(&rule->split, &text, scope)
                                  : cs_evaluate_next(scope, &text));
    }
    assert(*text == '\0');
}

static cs_start read_start(const char *text, cs_scope *scope) {
    cs_start start = {.distribution = cs_accept(&text, "normal")        ? CS_NORMAL
                                      : cs_accept(&text, "uniform")     ? CS_UNIFORM
                                      : cs_accept(&text, "log_uniform") ? CS_LOG_UNIFORM
                                                                        : CS_FILLED};
    if (start.distribution != CS_FILLED)
        cs_accept(&text, "(");
    start.parameters[0] = (float)cs_evaluate_next(scope, &text);
    if (cs_accept(&text, ","))
        start.parameters[1] = (float)cs_evaluate_next(scope, &text);
    return start;
}

static void set_name(cs_rule *rule, const char *name) {
    assert(strlen(name) < sizeof rule->name);
    memset(rule->name, 0, sizeof rule->name);
    memcpy(rule->name, name, strlen(name) + 1);
}

static cs_status add_tensor(expander *self, cs_rule rule, const cs_node *node, cs_scope *scope) {
    const cs_expansion *options = self->options;
    const char *prefix = rule.slot == CS_HEAD ? options->head_prefix : options->prefix;
    memcpy(rule.node, rule.name, sizeof rule.node);
    set_name(&rule, cs_label_printf("%s%s", prefix, rule.name).text);
    if (node->shape)
        read_shape(&rule, node->shape, scope);
    else
        rule.traits |= CS_HAS_ANY_SHAPE;
    if (options->with_starts && !(rule.traits & (CS_IS_ABSENT | CS_IS_OPTIONAL)))
        rule.start = read_start(node->start                       ? node->start
                                : cs_ends_with(rule.name, "bias") ? "0"
                                                                  : "normal(deviation)",
                                scope);
    CS_TRY(CS_GROW(self->rules->items, self->rules->count));
    self->rules->items[self->rules->count++] = rule;
    return CS_OK;
}

/* ---- Modules ---- */

static cs_status add_nodes(expander *self, const cs_rule *parent, const cs_node *nodes,
                           cs_scope *outer);

/* Whether two rules that come from one node, for other numbers, say the same. */
static bool are_alike(const cs_rule *a, const cs_rule *b, int position) {
    for (int n = position + 1; n < a->number_count; n++)
        if (a->numbers[n].begin != b->numbers[n].begin || a->numbers[n].end != b->numbers[n].end)
            return false;
    return strcmp(a->name, b->name) == 0 && a->traits == b->traits &&
           cs_shape_equal(&a->shape, &b->shape) && cs_split_equal(&a->split, &b->split) &&
           a->start.parameters[0] == b->start.parameters[0];
}

/* Drops the rules from `added` on if they repeat those from `run` up to them. */
static bool drop_repeated(cs_rules *rules, size_t run, size_t added, int position) {
    if (rules->count - added != added - run)
        return false;
    for (size_t i = 0; i < added - run; i++)
        if (!are_alike(&rules->items[run + i], &rules->items[added + i], position))
            return false;
    rules->count = added;
    return true;
}

static cs_status add_numbered(expander *self, cs_rule *module, const cs_node *block,
                              cs_scope *outer) {
    int position = module->number_count - 1;
    cs_capture capture = module->captures[position];
    int64_t count =
        CS_MIN(cs_size_of(cs_evaluate(outer, captures[capture].count)), CS_MAX_CAPTURE_VALUES);
    cs_rules *rules = self->rules;
    size_t run = rules->count;
    /* Without a count, the rules still tell how the tensors are split. */
    for (int64_t number = 0; number == 0 || number < count; number++) {
        cs_scope scope = cs_scope_in(outer, NULL);
        scope.variable = captures[capture].variable;
        scope.value = (double)number;
        module->numbers[position].begin = number;
        size_t added = rules->count;
        CS_TRY(add_nodes(self, module, block, &scope));
        if (!drop_repeated(rules, run, added, position))
            run = added;
        if (scope.was_read && count > CS_MAX_UNLIKE_LAYERS)
            *outer->problem = cs_label_printf(
                "config.json: " CS_PAST_LIMIT("layers, for this family", CS_MAX_UNLIKE_LAYERS));
        if (!scope.was_read || count > CS_MAX_UNLIKE_LAYERS)
            number = CS_MAX(number, count - 1);
        for (size_t i = run; i < rules->count; i++)
            rules->items[i].numbers[position].end = CS_MIN(number + 1, count);
    }
    return CS_OK;
}

/* Adds the segments of `name` to the rule's. Returns whether the last is a capture. */
static bool extend_name(cs_rule *rule, const char *name) {
    bool is_capture = false;
    for (size_t length; (length = strcspn(name, ".")) > 0; name += length + (name[length] == '.')) {
        assert(!is_capture);
        is_capture = *name == '{';
        bool is_number = is_capture || strspn(name, "0123456789") == length;
        size_t used = strlen(rule->name);
        snprintf(rule->name + used, sizeof rule->name - used, "%s%.*s", used > 0 ? "." : "",
                 is_number ? 1 : (int)length, is_number ? "#" : name);
        if (!is_number)
            continue;
        cs_capture capture = 0;
        while (capture < CS_CAPTURE_BLOCK && strcmp(name, captures[capture].segment) != 0)
            capture++;
        assert(rule->number_count < CS_MAX_RULE_NUMBERS);
        int64_t number = strtoll(name, NULL, 10);
        rule->captures[rule->number_count] = capture;
        rule->numbers[rule->number_count++] = (cs_range){number, number + 1};
    }
    return is_capture;
}

static cs_status add_nodes(expander *self, const cs_rule *parent, const cs_node *nodes,
                           cs_scope *outer) {
    for (const cs_node *node = nodes; node->name; node++) {
        bool exists = !node->when || cs_is_true(cs_evaluate(outer, node->when));
        if (!exists && node->block)
            continue;
        cs_scope inner = cs_scope_in(outer, node->settings);
        cs_scope *scope = node->settings ? &inner : outer;
        cs_rule rule = *parent;
        rule.traits |= node->traits | (exists ? 0 : CS_IS_ABSENT);
        rule.slot = node->slot ? node->slot : rule.slot;
        bool is_numbered = extend_name(&rule, node->name);
        CS_TRY(is_numbered   ? add_numbered(self, &rule, node->block, scope)
               : node->block ? add_nodes(self, &rule, node->block, scope)
                             : add_tensor(self, rule, node, scope));
    }
    return CS_OK;
}

cs_status cs_rules_expand(cs_rules *rules, const cs_node *nodes, cs_scope *scope,
                          const cs_expansion *expansion) {
    return add_nodes(&(expander){rules, expansion}, &(cs_rule){.traits = expansion->traits}, nodes,
                     scope);
}

void cs_rules_rename(cs_rules *rules, const cs_renaming *renamings) {
    for (const cs_renaming *renaming = renamings; renaming && renaming->from; renaming++) {
        for (size_t i = 0; i < rules->count; i++) {
            const char *name = rules->items[i].name, *found = strstr(name, renaming->from);
            if (found)
                set_name(&rules->items[i],
                         cs_label_printf("%.*s%s%s", (int)(found - name), name, renaming->to,
                                         found + strlen(renaming->from))
                             .text);
        }
    }
}

/* ---- Looking rules up ---- */

static int compare_rules(const void *first, const void *second) {
    const cs_rule *a = first, *b = second;
    int order = strcmp(a->name, b->name);
    return order != 0 ? order : (a->order > b->order) - (a->order < b->order);
}

void cs_rules_sort(cs_rules *rules) {
    for (size_t i = 0; i < rules->count; i++)
        rules->items[i].order = i;
    qsort(rules->items, rules->count, sizeof *rules->items, compare_rules);
}

bool cs_rule_covers(const cs_rule *rule, const int64_t *numbers) {
    for (int n = 0; n < rule->number_count; n++)
        if (numbers[n] < rule->numbers[n].begin || numbers[n] >= rule->numbers[n].end)
            return false;
    return true;
}

const cs_rule *cs_rules_find(const cs_rules *rules, const char *name, const int64_t *numbers,
                             int count) {
    size_t low = 0;
    for (size_t high = rules->count; low < high;) {
        size_t middle = (low + high) / 2;
        if (strcmp(rules->items[middle].name, name) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    const cs_rule *found = NULL;
    for (; low < rules->count && strcmp(rules->items[low].name, name) == 0; low++) {
        if (rules->items[low].number_count != count)
            break;
        found = &rules->items[low];
        if (cs_rule_covers(found, numbers))
            break;
    }
    return found;
}
