#include "train/model/lora.h"

#include "base/context.h"
#include "base/json_write.h"
#include "base/memory.h"
#include "transform/adapter.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#define ALL_LINEAR "all-linear" /* PEFT's word for the default */
#define WEIGHT ".weight"
#define SEPARATORS ", "
#define MAX_ALPHA 1e6

/* ---- Modules and their names ---- */

static bool is_linear(const cs_rule *rule) {
    unsigned others = CS_IS_BUFFER | CS_IS_OPTIONAL | CS_IS_ABSENT | CS_IS_EXPERT | CS_IN_TOWER;
    return rule->shape.ndim == 2 && !(rule->traits & others) && cs_ends_with(rule->node, WEIGHT) &&
           rule->slot != CS_TOKENS && rule->slot != CS_POSITIONS && rule->slot != CS_HEAD;
}

/* Within its layer: "self_attn.q_proj". */
static cs_label module_of(const cs_rule *rule) {
    const char *number = strchr(rule->node, '#'), *name = number ? number + 2 : rule->node;
    return cs_label_printf("%.*s", (int)(strlen(name) - strlen(WEIGHT)), name);
}

static cs_label full_name_of(const cs_lora *self, const cs_rule *rule, int64_t layer) {
    const char *number = strchr(rule->node, '#');
    cs_label stack = {""};
    if (number)
        stack = cs_label_printf("%.*s%" PRId64 ".", (int)(number - rule->node), rule->node, layer);
    return cs_label_printf("%s%s%s", self->prefix.text, stack.text, module_of(rule).text);
}

cs_label cs_lora_factor_name(const cs_lora *lora, const cs_rule *rule, int64_t layer, char factor) {
    return cs_label_printf(CS_PEFT_PREFIX "%s.lora_%c" WEIGHT, full_name_of(lora, rule, layer).text,
                           factor);
}

/* Takes the next name off a list. False at its end. */
static bool take_name(cs_label *name, const char **list) {
    *list += strspn(*list, SEPARATORS);
    size_t length = strcspn(*list, SEPARATORS);
    *name = cs_label_printf("%.*s", (int)length, *list);
    *list += length;
    return length > 0;
}

/* As in PEFT, a target is the last segments of a module's name. */
static bool is_listed(const char *targets, const cs_rule *rule) {
    cs_label module = cs_label_printf(".%s", module_of(rule).text);
    for (cs_label name; take_name(&name, &targets);)
        if (strcmp(name.text, ALL_LINEAR) == 0 ||
            cs_ends_with(module.text, cs_label_printf(".%s", name.text).text))
            return true;
    return false;
}

bool cs_lora_adapts(const cs_lora *lora, const cs_rule *rule) {
    return lora->rank > 0 && rule && is_linear(rule) && is_listed(lora->targets.text, rule);
}

float cs_lora_scale(const cs_lora *lora) {
    return (float)(lora->alpha / (lora->is_rank_stabilized ? sqrt(lora->rank) : lora->rank));
}
