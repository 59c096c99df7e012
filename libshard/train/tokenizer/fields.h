/* Reading the JSON of a tokenizer's files. */
#ifndef CS_TOKENIZER_FIELDS_H
#define CS_TOKENIZER_FIELDS_H

#include "base/json_read.h"
#include "train/tokenizer/tables.h"

#define CS_MAX_TOKEN_ID ((1 << 30) - 1)

/* Fails for something valid that is not implemented, which the arguments name. */
#define cs_not_implemented(...)                                                                    \
    cs_fail(CS_UNSUPPORTED,                                                                        \
            "%s is not supported; tokenize the data yourself and give token files (.bin or .npy)", \
            cs_label_printf(__VA_ARGS__).text)

/* NULL for a member that is absent or null. */
const cJSON *cs_field(const cJSON *object, const char *key);
bool cs_field_is(const cJSON *object, const char *key, const char *value);
/* These fail on a value of the wrong type. Only a flag may be absent. */
cs_status cs_field_flag(bool *flag, const cJSON *object, const char *key, bool fallback);
cs_status cs_field_string(const char **string, const cJSON *object, const char *key);
cs_status cs_field_list(const cJSON **list, const cJSON *object, const char *key);
/* The index of the string in `choices`, which ends in NULL. */
cs_status cs_field_choice(int *choice, const cJSON *object, const char *key,
                          const char *const *choices);
cs_status cs_token_id(int32_t *id, const cJSON *item);

/* Sets `text` to a JSON string, with its NULs restored. */
cs_status cs_token_text(cs_text *text, const char *string);

#endif
