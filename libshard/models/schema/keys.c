#include "models/schema/keys.h"

#include "base/input_limits.h"

#include <assert.h>
#include <stdlib.h>

/* Small enough that the product of two sizes is a valid element count. */
#define MAX_SIZE ((int64_t)1 << 23)
/* Of an object or a list that is searched. Each layer searches again, so this bounds the time. */
#define MAX_MEMBERS 1024
#define MAX_LAYER_DIGITS 8

static double complain(const cs_key *key, const char *what) {
    if (!*key->scope->problem->text)
        *key->scope->problem = cs_label_printf("%.*s in config.json is %s", (int)key->name.length,
                                               key->name.data, what);
    return NAN;
}

/* ---- Finding a key's value ---- */

static const cJSON *first_member(const cJSON *container) {
    return container ? container->child : NULL;
}

/* Whether a search goes on to `member`, which is at `position` in its object or list. */
static bool reaches(const cs_key *key, const cJSON *member, int position) {
    if (member && position == MAX_MEMBERS)
        *key->scope->problem = cs_label_printf(
            "config.json: " CS_PAST_LIMIT("keys in an object, or items in a list", MAX_MEMBERS));
    return member && position < MAX_MEMBERS;
}

static const cJSON *find_in(const cs_key *key, const cJSON *object, cs_str path) {
    const char *dot = memchr(path.data, '.', path.length);
    cs_str first = {path.data, dot ? (size_t)(dot - path.data) : path.length};
    const cJSON *item = first_member(object);
    for (int i = 0; reaches(key, item, i); i++, item = item->next)
        if (cs_name_is(first, item->string))
            return dot ? find_in(key, item, (cs_str){dot + 1, path.length - first.length - 1})
                       : item;
    return NULL;
}

static const cJSON *find(const cs_key *key) {
    return find_in(key, key->config, key->name);
}

static int this_layer(const cs_key *key) {
    return (int)cs_evaluate(key->scope, "layer");
}

/* Of a list, this layer's item. */
static const cJSON *find_for_layer(const cs_key *key) {
    const cJSON *item = find(key);
    if (cJSON_IsArray(item) && !(item = cJSON_GetArrayItem(item, this_layer(key))))
        complain(key, "too short for the number of layers");
    return item;
}

/* The keys of per_layer_config are the numbers of layers, which may have leading zeros. */
static const cJSON *find_own(const cs_key *key) {
    static const char all[] = "per_layer_config";
    int layer = this_layer(key);
    const cJSON *own = first_member(find_in(key, key->config, (cs_str){all, sizeof all - 1}));
    for (int i = 0; reaches(key, own, i); i++, own = own->next)
        if (own->string && strnlen(own->string, MAX_LAYER_DIGITS) < MAX_LAYER_DIGITS &&
            strtol(own->string, NULL, 10) == layer)
            return find_in(key, own, key->name);
    return NULL;
}

/* ---- Reading it ---- */

static bool is_given(const cJSON *item) {
    return item && !cJSON_IsNull(item);
}

static double whole_number(const cs_key *key, const cJSON *item, int least) {
    int64_t size;
    if (!is_given(item))
        return item ? NAN : cs_key_default(key);
    if (cs_json_count(item, &size) && size >= least && size <= MAX_SIZE)
        return (double)size;
    cs_label most = cs_count_label(MAX_SIZE);
    return complain(key,
                    cs_label_printf("not a whole number from %d to %s", least, most.text).text);
}

double cs_key_size(const cs_key *key) {
    return whole_number(key, find(key), 1);
}

double cs_key_read(const cs_key *key, cs_str function) {
    if (cs_name_is(function, "each"))
        return whole_number(key, find_for_layer(key), 0);
    if (cs_name_is(function, "own")) {
        const cJSON *own = find_own(key);
        return own ? whole_number(key, own, 1) : NAN;
    }
    const cJSON *item = find(key);
    if (cs_name_is(function, "given"))
        return is_given(item);
    if (cs_name_is(function, "count"))
        return whole_number(key, item, 0);
    if (!is_given(item))
        return cs_key_default(key);
    if (cs_name_is(function, "length"))
        return cJSON_IsArray(item) ? cJSON_GetArraySize(item) : 1;
    if (cs_name_is(function, "number"))
        return cJSON_IsNumber(item) ? item->valuedouble : complain(key, "not a number");
    assert(cs_name_is(function, "flag"));
    return cJSON_IsBool(item) ? cJSON_IsTrue(item) : complain(key, "neither true nor false");
}

bool cs_key_has(const cs_key *key, double number) {
    const cJSON *item = first_member(find(key));
    for (int i = 0; reaches(key, item, i); i++, item = item->next)
        if (cJSON_IsNumber(item) && item->valuedouble == number)
            return true;
    return false;
}

/* A word of one letter may be this layer's in a string that has one for each layer. */
bool cs_key_is(const cs_key *key, cs_str word) {
    const char *text = cs_json_string(find_for_layer(key));
    size_t length = text ? strnlen(text, MAX_MEMBERS) : 0;
    if (word.length == 1 && length > 1)
        return (size_t)this_layer(key) < length && text[this_layer(key)] == *word.data;
    return cs_name_is(word, text);
}
