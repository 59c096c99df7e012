#include "models/counterpart.h"

#include "models/inventory.h"

#include <inttypes.h>
#include <string.h>

#define MTP_LAYERS "mtp.layers."
/* A longer name is no family's, and might not fit a label once it has changed. */
#define LONGEST_NAME (sizeof(cs_label) - 48)

/* ---- Rules ---- */

static const cs_rule *same_node(const cs_model *model, const cs_rule *other) {
    CS_FOR_EACH_RULE (rule, model)
        if (strcmp(rule->node, other->node) == 0 && !((rule->traits ^ other->traits) & CS_IN_TOWER))
            return rule;
    return NULL;
}

/* The slots that fill a slot, in the order of their rows. */
static cs_range parts_of(cs_slot slot) {
    return slot == CS_QKV       ? (cs_range){CS_QUERY, CS_VALUE + 1}
           : slot == CS_GATE_UP ? (cs_range){CS_GATE, CS_UP + 1}
                                : (cs_range){slot, slot + 1};
}

static bool is_whole(const cs_rule *rule) {
    return rule->traits & CS_IS_STACK || cs_range_length(parts_of(rule->slot)) > 1;
}

/* Of the rules that `to` has and `from` lacks, the one for that slot or for a slot around it. */
static const cs_rule *rearranged(const cs_forms *forms, int64_t slot) {
    CS_FOR_EACH_RULE (rule, forms->to) {
        cs_range parts = parts_of(rule->slot);
        if (rule->slot && parts.begin <= slot && slot < parts.end &&
            !(rule->traits & CS_IS_ABSENT) && !same_node(forms->from, rule))
            return rule;
    }
    return NULL;
}

/* Of the rules that have this one's name, the one for the layer, whose shape may be its own. */
static const cs_rule *in_layer(const cs_model *model, const cs_rule *rule, int64_t layer) {
    return cs_rules_find(&model->rules, rule->name, (const int64_t[]){layer, 0},
                         rule->number_count);
}

/* ---- Names ---- */

/* A wrapper's part of the prefix stays, and so does all of a bare model's. */
static cs_label change_prefix(const cs_forms *forms, cs_label prefix) {
    const char *old = forms->from->prefix;
    if (!cs_ends_with(cs_label_printf(".%s", prefix.text).text, cs_label_printf(".%s", old).text))
        return prefix;
    return cs_label_printf("%.*s%s", (int)(strlen(prefix.text) - strlen(old)), prefix.text,
                           forms->to->prefix);
}

/* What becomes of `name`, which has matched as `match`, under a rule of `to`. */
static cs_label name_by(const cs_forms *forms, const cs_rule *rule, const char *name,
                        const cs_name_match *match) {
    const char *rest = rule->name, *mtp = strstr(name, MTP_LAYERS);
    cs_label made = cs_label_printf("%.*s", (int)match->prefix_length, name);
    if (mtp && cs_starts_with(rest, forms->to->stack.text)) {
        made = cs_label_printf("%.*s" MTP_LAYERS, (int)(mtp - name), name);
        rest += strlen(forms->to->stack.text);
    } else if (rule->slot != CS_HEAD) {
        made = change_prefix(forms, made);
    }
    for (int n = 0; n < rule->number_count; n++) {
        int length = (int)strcspn(rest, "#");
        made = cs_label_printf("%s%.*s%" PRId64, made.text, length, rest,
                               match->numbers[rule->captures[n]]);
        rest += length + 1;
    }
    return cs_label_printf("%s%s", made.text, rest);
}

/* ---- Counterparts ---- */

static cs_counterpart by_rule(const cs_forms *forms, const char *name, const cs_name_match *match) {
    const cs_rule *own = match->rule, *other = same_node(forms->to, own);
    if (other) {
        bool is_turned = own->traits & CS_IS_STACK &&
                         (forms->from->form ^ forms->to->form) & CS_TRANSPOSED_EXPERTS;
        return (cs_counterpart){is_turned ? CS_TRANSPOSED : CS_RENAMED,
                                .name = name_by(forms, other, name, match)};
    }
    if (own->traits & CS_IS_ABSENT || !(other = rearranged(forms, parts_of(own->slot).begin)))
        return (cs_counterpart){.kind = CS_UNCHANGED};
    if (is_whole(own))
        return (cs_counterpart){CS_DIVIDED, .shape = own->shape};
    return (cs_counterpart){CS_JOINED, name_by(forms, other, name, match),
                            in_layer(forms->to, other, match->numbers[CS_CAPTURE_LAYER])->shape};
}

/* What stands between the prefix and the language model's own names. */
static cs_label text_root(const cs_model *model) {
    const cs_rule *rule = cs_inventory_rule(model, CS_TOKENS);
    return cs_label_printf("%.*s", (int)(strlen(rule->name) - strlen(rule->node)), rule->name);
}

/* Outside any known module, only the start of a name can change. */
static cs_counterpart by_prefix(const cs_forms *forms, const char *name) {
    cs_label prefix = change_prefix(forms, forms->prefix);
    cs_label root = cs_label_printf("%s%s", forms->prefix.text, text_root(forms->from).text);
    if (*root.text && cs_starts_with(name, root.text))
        return (cs_counterpart){CS_RENAMED, .name = cs_label_printf("%s%s%s", prefix.text,
                                                                    text_root(forms->to).text,
                                                                    name + strlen(root.text))};
    if (*forms->prefix.text && cs_starts_with(name, forms->prefix.text))
        return (cs_counterpart){
            CS_RENAMED,
            .name = cs_label_printf("%s%s", prefix.text, name + strlen(forms->prefix.text))};
    return (cs_counterpart){.kind = CS_UNCHANGED};
}

/* A quantizer's tensors are in their weight's module, or extend the name of a stack. */
static cs_counterpart by_module(const cs_forms *forms, const char *name) {
    for (int end = (int)strlen(name); end-- > 0;) {
        if (name[end] != '.' && name[end] != '_')
            continue;
        const char *leaf = name[end] == '.' ? ".weight" : "";
        cs_label weight = cs_label_printf("%.*s%s", end, name, leaf);
        cs_name_match match = cs_rule_match(forms->from, weight.text);
        if (!match.rule)
            continue;
        cs_counterpart found = by_rule(forms, weight.text, &match);
        if (found.kind != CS_RENAMED)
            return (cs_counterpart){.kind = found.kind == CS_UNCHANGED ? CS_UNCHANGED : CS_ENCODED};
        int module = (int)(strlen(found.name.text) - strlen(leaf));
        found.name = cs_label_printf("%.*s%s", module, found.name.text, name + end);
        return found;
    }
    return by_prefix(forms, name);
}

cs_counterpart cs_counterpart_of(const cs_forms *forms, const char *name) {
    if (strlen(name) > LONGEST_NAME)
        return (cs_counterpart){.kind = CS_UNCHANGED};
    cs_name_match match = cs_rule_match(forms->from, name);
    return match.rule ? by_rule(forms, name, &match) : by_module(forms, name);
}

cs_status cs_for_each_part(const cs_forms *forms, const char *whole, cs_part_fn *visit,
                           void *user) {
    cs_name_match match = cs_rule_match(forms->from, whole);
    const cs_rule *own = match.rule;
    bool is_stack = own->traits & CS_IS_STACK;
    cs_part_place place = {.is_transposed = is_stack && forms->from->form & CS_TRANSPOSED_EXPERTS};
    cs_range slots = parts_of(own->slot);
    for (int64_t slot = slots.begin; slot < slots.end; slot++) {
        const cs_rule *part =
            in_layer(forms->to, rearranged(forms, slot), match.numbers[CS_CAPTURE_LAYER]);
        for (place.index = 0; place.index < (is_stack ? own->shape.dims[0] : 1); place.index++) {
            match.numbers[CS_CAPTURE_EXPERT] = place.index;
            CS_TRY(visit(user, name_by(forms, part, whole, &match).text, &part->shape, place));
        }
        place.row += part->shape.dims[0];
    }
    return CS_OK;
}
