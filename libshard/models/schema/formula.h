/* Formulas: how a family's tables say what a config implies.
 *
 *     head = head_dim or hidden // heads
 *     is_sparse = layer >= count(first_k_dense_replace)
 *
 * The operators are Python's, but for C's `a ? b : c`. A name is a setting, which a table defines
 * as above, or else a key of the config that holds a size. Dots lead into the config's objects. A
 * key that is null or absent is unknown, unless a setting such as `head_dim ?= 256` stands in for
 * an absent one. Arithmetic on an unknown is unknown, and as a condition it is false.
 *
 * Keys that are not sizes are read by functions:
 *
 *     flag(key)        true or false
 *     count(key)       a size, or 0
 *     number(key)      any number
 *     given(key)       whether it is there, and not null
 *     length(key)      of a list; 1 for anything else
 *     has(key, x)      whether a list has the number x
 *     is(key, word)    whether it is that string; of a list, whether this layer's item is
 *     each(key)        a count, or this layer's in a list of them
 *     own(key)         this layer's size in per_layer_config
 *
 * There is also sqrt(x). Formulas are the project's own text, so a wrong one fails an assertion. */
#ifndef CS_MODELS_SCHEMA_FORMULA_H
#define CS_MODELS_SCHEMA_FORMULA_H

#include "base/json_read.h"

#include <math.h>

/* A name means its innermost definition, seen from where the formula is used. So a block can be
 * written once, and each place that uses it can say what `mlp` is there. A key belongs to the
 * config of the scope whose setting names it. */
typedef struct cs_scope {
    struct cs_scope *outer;
    const char *const *settings; /* ends with NULL; or NULL */
    const cJSON *config;
    /* A name that has a plain value here, such as `layer`; or NULL. */
    const char *variable;
    double value;
    bool was_read;
    cs_label *problem; /* gets the first complaint about a value of the config */
} cs_scope;

/* A scope within `outer`, on the same config. */
cs_scope cs_scope_in(cs_scope *outer, const char *const *settings);

/* NAN stands for unknown. */
double cs_evaluate(cs_scope *scope, const char *formula);
/* These two read a text that has formulas in it, and move `*text` past what they have read. */
double cs_evaluate_next(cs_scope *scope, const char **text);
bool cs_accept(const char **text, const char *token);

static inline bool cs_is_true(double value) {
    return !isnan(value) && value != 0;
}

/* 0 unless the value is known and positive. */
static inline int64_t cs_size_of(double value) {
    return isfinite(value) && value >= 1 ? (int64_t)fmin(value, 0x1p53) : 0;
}

#endif
