/* Rules: what a family's nodes come to, for one config and in one form. */
#ifndef CS_MODELS_SCHEMA_RULES_H
#define CS_MODELS_SCHEMA_RULES_H

#include "layout/split.h"
#include "models/schema/family.h"
#include "models/schema/formula.h"

#define CS_MAX_RULE_NAME 128
#define CS_MAX_RULE_NUMBERS 2
#define CS_MAX_CAPTURE_VALUES 65536
#define CS_MAX_UNLIKE_LAYERS 1024 /* in a model whose layers differ from each other */

/* What a number in a name counts. */
typedef enum { CS_CAPTURE_LAYER, CS_CAPTURE_EXPERT, CS_CAPTURE_BLOCK, CS_CAPTURE_COUNT } cs_capture;

typedef enum { CS_FILLED, CS_NORMAL, CS_UNIFORM, CS_LOG_UNIFORM } cs_distribution;

/* A new tensor's values. A constant, a deviation or a bound is the first parameter. */
typedef struct {
    cs_distribution distribution;
    float parameters[2];
} cs_start;

/* Tensors that differ only in the numbers in their names. It holds no pointers, since ranks send it
 * to each other. */
typedef struct {
    char name[CS_MAX_RULE_NAME]; /* with # for each number: "layers.#.mlp.experts.#.up_proj.weight"
                                  */
    char node[CS_MAX_RULE_NAME]; /* that name as the tree has it: the same in every form */
    int number_count;
    cs_capture captures[CS_MAX_RULE_NUMBERS];
    cs_range numbers[CS_MAX_RULE_NUMBERS];
    cs_shape shape; /* a dimension that the config does not give is 0 */
    cs_split split; /* over tp alone */
    cs_slot slot;
    unsigned traits;
    cs_start start;
    size_t order; /* its place in the family's tree */
} cs_rule;

typedef struct {
    cs_rule *items;
    size_t count;
} cs_rules;

/* Appends the rules of `nodes`, with `traits` and under `prefix`. The head's go under `head_prefix`
 * instead. Starts are left out unless `with_starts`, so that nothing else minds the keys they read.
 */
typedef struct {
    const char *prefix, *head_prefix;
    unsigned traits;
    bool with_starts;
} cs_expansion;

cs_status cs_rules_expand(cs_rules *rules, const cs_node *nodes, cs_scope *scope,
                          const cs_expansion *expansion);
void cs_rules_rename(cs_rules *rules, const cs_renaming *renamings);
/* By name, as cs_rules_find needs them. */
void cs_rules_sort(cs_rules *rules);
/* The rule for a name that has # in place of the `count` numbers, or NULL. If several have that
 * name, it is the one that covers the numbers, or else the last. */
const cs_rule *cs_rules_find(const cs_rules *rules, const char *name, const int64_t *numbers,
                             int count);
bool cs_rule_covers(const cs_rule *rule, const int64_t *numbers);

#endif
