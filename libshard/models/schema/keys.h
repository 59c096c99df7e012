/* How formulas read the keys of a config. formula.h says what each way of reading means. A value of
 * the wrong kind reads as unknown, and becomes the scope's problem. */
#ifndef CS_MODELS_SCHEMA_KEYS_H
#define CS_MODELS_SCHEMA_KEYS_H

#include "models/schema/formula.h"

#include <string.h>

typedef struct {
    cs_str name;
    const cJSON *config;
    cs_scope *scope; /* where the formula is used */
} cs_key;

double cs_key_size(const cs_key *key);
/* For the functions that take only the key. */
double cs_key_read(const cs_key *key, cs_str function);
bool cs_key_has(const cs_key *key, double number);
bool cs_key_is(const cs_key *key, cs_str word);

/* What a setting gives in place of the key when it is absent, or NAN. (formula.c) */
double cs_key_default(const cs_key *key);

/* `name` is not empty, and `text` may be NULL. */
static inline bool cs_name_is(cs_str name, const char *text) {
    return text && *text == *name.data && strncmp(text, name.data, name.length) == 0 &&
           text[name.length] == '\0';
}

#endif
