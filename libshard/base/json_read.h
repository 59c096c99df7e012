/* All JSON is parsed here. cJSON alone would accept duplicate keys, trailing text and invalid
 * UTF-8, refuse Python's NaN, cut strings at \u0000, round large integers and ignore case. */
#ifndef CS_BASE_JSON_READ_H
#define CS_BASE_JSON_READ_H

#include "base/input_limits.h"
#include "base/text.h"

#include <cjson/cJSON.h>

bool cs_is_json_name(const char *name);

/* Also takes Python's NaN and Infinity, as null. Messages give the line; the caller adds the
 * file. Free the result with cJSON_Delete. */
cs_status cs_json_parse_object(cJSON **object, const cs_text *text);
/* The same, but `allowed` admits more: a list in place of the object, and \u0000 in a string. That
 * becomes CS_JSON_NUL, which UTF-8 never has. */
enum { CS_ALLOW_LIST = 1, CS_ALLOW_NULS = 2 };
#define CS_JSON_NUL "\xc0\x80"
cs_status cs_json_parse(cJSON **object, const cs_text *text, unsigned allowed);
/* Turns each CS_JSON_NUL back into a NUL, in place. */
cs_str cs_json_restore_nuls(char *string);

/* As CS_SCOPED, for the result. */
#define CS_SCOPED_JSON __attribute__((cleanup(cs_json_free))) cJSON *
static inline void cs_json_free(cJSON **object) {
    cJSON_Delete(*object);
}

/* These find places in JSON text, and check nothing. Both stop at the end of the text.
 * The first gives what follows the string that opens at `quote`. The second gives the comma or
 * bracket that ends a member, so that a huge object can be parsed one member at a time. */
const char *cs_json_string_end(const char *quote);
const char *cs_json_member_end(const char *member);

/* These take NULL and values of the wrong type, and then return NULL or false. A look-up is
 * linear: iterate over large objects. */
const cJSON *cs_json_get(const cJSON *object, const char *key);
const char *cs_json_string(const cJSON *item);
/* A whole number from 0 to 2^53 - 1. */
bool cs_json_count(const cJSON *item, int64_t *count);
/* Eight hexadecimal digits. */
bool cs_json_hex(const cJSON *item, uint32_t *value);
bool cs_parse_hex(const char *digits, uint32_t *value);

/* A list of dimensions whose product is small enough for any dtype's bit count. */
cs_status cs_json_shape(const cJSON *item, cs_shape *shape);

#endif
