/* Evaluates a formula as it parses it, by recursive descent. */
#include "models/schema/formula.h"

#include "base/input_limits.h"
#include "base/memory.h"

#include <assert.h>
#include <ctype.h>
#include <string.h>

/* Small enough that the product of two sizes is a valid element count. */
#define MAX_CONFIG_SIZE ((int64_t)1 << 23)
/* Of an object or a list that is searched. Each layer searches again, so this bounds the time. */
#define MAX_MEMBERS 1024

typedef struct {
    const char *at;
    cs_scope *scope;
    const cJSON *config;
    bool skips; /* a branch that is not taken, whose keys may hold anything */
} parser;

cs_scope cs_scope_in(cs_scope *outer, const char *const *settings) {
    return (cs_scope){outer, settings, outer->config, .problem = outer->problem};
}

static bool is_in_name(char c) {
    return isalnum((unsigned char)c) || c == '_' || c == '.' || c == '-';
}

bool cs_accept(const char **text, const char *token) {
    const char *at = *text + strspn(*text, " ");
    size_t length = strlen(token);
    if (strncmp(at, token, length) != 0 || (is_in_name(*token) && is_in_name(at[length])))
        return false;
    *text = at + length;
    return true;
}

static void expect(parser *self, const char *token) {
    bool is_there = cs_accept(&self->at, token);
    assert(is_there);
}

static cs_str take_name(parser *self) {
    cs_str name = {self->at + strspn(self->at, " "), 0};
    while (is_in_name(name.data[name.length]))
        name.length++;
    assert(name.length > 0);
    self->at = name.data + name.length;
    return name;
}

static bool equals(cs_str name, const char *text) {
    return text && *text == *name.data && strncmp(text, name.data, name.length) == 0 &&
           text[name.length] == '\0';
}

static double expression(parser *self);

/* ---- Settings ---- */

/* Finds what `name` is set to by `sign`, which is " = " or " ?= ". */
static bool find_setting(double *value, cs_scope *used_in, cs_str name, const char *sign) {
    for (cs_scope *scope = used_in; scope; scope = scope->outer) {
        if (equals(name, scope->variable)) {
            scope->was_read = true;
            *value = scope->value;
            return true;
        }
        for (const char *const *line = scope->settings; line && *line; line++) {
            if (**line != *name.data || strncmp(*line, name.data, name.length) != 0 ||
                !cs_starts_with(*line + name.length, sign))
                continue;
            parser inner = {*line + name.length + strlen(sign), used_in, .config = scope->config};
            *value = expression(&inner);
            assert(*inner.at == '\0');
            return true;
        }
    }
    return false;
}

/* ---- Keys of the config ---- */

static double complain(const parser *self, cs_str key, const char *what) {
    if (!*self->scope->problem->text)
        *self->scope->problem =
            cs_label_printf("%.*s in config.json is %s", (int)key.length, key.data, what);
    return NAN;
}

/* Whether a search goes on to `member`, which is at `position` in its object or list. */
static bool reaches(const parser *self, const cJSON *member, int position) {
    if (member && position == MAX_MEMBERS)
        *self->scope->problem = cs_label_printf(
            "config.json: " CS_PAST_LIMIT("keys in an object, or items in a list", MAX_MEMBERS));
    return member && position < MAX_MEMBERS;
}

static const cJSON *find_in(const parser *self, const cJSON *object, cs_str key) {
    const char *dot = memchr(key.data, '.', key.length);
    cs_str first = {key.data, dot ? (size_t)(dot - key.data) : key.length};
    const cJSON *item = cJSON_IsObject(object) ? object->child : NULL;
    for (int i = 0; reaches(self, item, i); i++, item = item->next)
        if (equals(first, item->string))
            return dot ? find_in(self, item, (cs_str){dot + 1, key.length - first.length - 1})
                       : item;
    return NULL;
}

static const cJSON *find_key(const parser *self, cs_str key) {
    return find_in(self, self->config, key);
}

static const cJSON *first_member(const cJSON *container) {
    return container ? container->child : NULL;
}

static bool is_given(const cJSON *item) {
    return item && !cJSON_IsNull(item);
}

static double default_of(const parser *self, cs_str key) {
    double value;
    return find_setting(&value, self->scope, key, " ?= ") ? value : NAN;
}

static double read_size(const parser *self, cs_str key, const cJSON *item, int least) {
    int64_t size;
    if (!is_given(item))
        return item ? NAN : default_of(self, key);
    if (cs_json_count(item, &size) && size >= least && size <= MAX_CONFIG_SIZE)
        return (double)size;
    cs_label most = cs_count_label(MAX_CONFIG_SIZE);
    return complain(self, key,
                    cs_label_printf("not a whole number from %d to %s", least, most.text).text);
}

static int this_layer(const parser *self) {
    return (int)cs_evaluate(self->scope, "layer");
}

/* The item for this layer, if `item` is a list. */
static const cJSON *for_layer(const parser *self, cs_str key, const cJSON *item) {
    if (cJSON_IsArray(item) && !(item = cJSON_GetArrayItem(item, this_layer(self))))
        complain(self, key, "too short for the number of layers");
    return item;
}

static double read_own(const parser *self, cs_str key) {
    int layer = this_layer(self);
    static const char all[] = "per_layer_config";
    const cJSON *own = first_member(find_key(self, (cs_str){all, sizeof all - 1}));
    for (int i = 0; reaches(self, own, i); i++, own = own->next)
        if (own->string && strnlen(own->string, 8) < 8 && strtol(own->string, NULL, 10) == layer) {
            const cJSON *item = find_in(self, own, key);
            return item ? read_size(self, key, item, 1) : NAN;
        }
    return NAN;
}

/* A word of one letter may be this layer's in a string that has one for each layer. */
static bool read_is(const parser *self, cs_str key, const cJSON *item, cs_str word) {
    const char *text = cs_json_string(for_layer(self, key, item));
    size_t length = text ? strnlen(text, MAX_MEMBERS) : 0;
    if (word.length == 1 && length > 1)
        return (size_t)this_layer(self) < length && text[this_layer(self)] == *word.data;
    return equals(word, text);
}

static bool read_has(const parser *self, const cJSON *list, double wanted) {
    const cJSON *item = first_member(list);
    for (int i = 0; reaches(self, item, i); i++, item = item->next)
        if (cJSON_IsNumber(item) && item->valuedouble == wanted)
            return true;
    return false;
}

static double read_key(const parser *self, cs_str function, cs_str key) {
    const cJSON *item = find_key(self, key);
    if (equals(function, "given"))
        return is_given(item);
    if (equals(function, "count"))
        return read_size(self, key, item, 0);
    if (equals(function, "each"))
        return read_size(self, key, for_layer(self, key, item), 0);
    if (equals(function, "own"))
        return read_own(self, key);
    if (!is_given(item))
        return default_of(self, key);
    if (equals(function, "length"))
        return cJSON_IsArray(item) ? cJSON_GetArraySize(item) : 1;
    if (equals(function, "number"))
        return cJSON_IsNumber(item) ? item->valuedouble : complain(self, key, "not a number");
    assert(equals(function, "flag"));
    return cJSON_IsBool(item) ? cJSON_IsTrue(item) : complain(self, key, "neither true nor false");
}

/* ---- The grammar, from what binds most tightly ---- */

static double call(parser *self, cs_str function) {
    if (equals(function, "sqrt"))
        return sqrt(expression(self));
    cs_str key = take_name(self);
    if (!cs_accept(&self->at, ","))
        return self->skips ? NAN : read_key(self, function, key);
    if (equals(function, "has")) {
        double wanted = expression(self);
        return !self->skips && read_has(self, find_key(self, key), wanted);
    }
    assert(equals(function, "is"));
    cs_str word = take_name(self);
    return !self->skips && read_is(self, key, find_key(self, key), word);
}

/* strtod would take its decimal point from the locale of the program that we are linked into. */
static double literal(cs_str digits) {
    double value = 0, divisor = 1;
    bool is_fraction = false;
    for (size_t i = 0; i < digits.length; i++) {
        if (digits.data[i] == '.') {
            is_fraction = true;
        } else {
            value = 10 * value + (digits.data[i] - '0');
            divisor *= is_fraction ? 10 : 1;
        }
    }
    return value / divisor;
}

static double operand(parser *self) {
    double value;
    if (cs_accept(&self->at, "(")) {
        value = expression(self);
    } else {
        cs_str name = take_name(self);
        if (isdigit((unsigned char)*name.data))
            return literal(name);
        if (!cs_accept(&self->at, "(")) {
            if (self->skips)
                return NAN;
            return find_setting(&value, self->scope, name, " = ")
                       ? value
                       : read_size(self, name, find_key(self, name), 1);
        }
        value = call(self, name);
    }
    expect(self, ")");
    return value;
}

static double product(parser *self) {
    for (double value = operand(self);;) {
        if (cs_accept(&self->at, "*"))
            value *= operand(self);
        else if (cs_accept(&self->at, "//"))
            value = floor(value / operand(self));
        else if (cs_accept(&self->at, "/"))
            value /= operand(self);
        else if (cs_accept(&self->at, "%"))
            value = fmod(value, operand(self));
        else
            return value;
    }
}

static double sum(parser *self) {
    for (double value = product(self);;) {
        if (cs_accept(&self->at, "+"))
            value += product(self);
        else if (cs_accept(&self->at, "-"))
            value -= product(self);
        else
            return value;
    }
}

static double comparison(parser *self) {
    if (cs_accept(&self->at, "not"))
        return !cs_is_true(comparison(self));
    double value = sum(self);
    return cs_accept(&self->at, "==")   ? value == sum(self)
           : cs_accept(&self->at, "<=") ? value <= sum(self)
           : cs_accept(&self->at, ">=") ? value >= sum(self)
           : cs_accept(&self->at, "<")  ? value < sum(self)
           : cs_accept(&self->at, ">")  ? value > sum(self)
                                        : value;
}

/* Parses a branch, and evaluates it if it is taken. Otherwise the result is `untaken`. */
static double branch(parser *self, double (*parse)(parser *), bool is_taken, double untaken) {
    bool skips = self->skips;
    self->skips |= !is_taken;
    double value = parse(self);
    self->skips = skips;
    return is_taken ? value : untaken;
}

static double conjunction(parser *self) {
    double value = comparison(self);
    while (cs_accept(&self->at, "and"))
        value = branch(self, comparison, cs_is_true(value), value);
    return value;
}

static double expression(parser *self) {
    double value = conjunction(self);
    while (cs_accept(&self->at, "or"))
        value = branch(self, conjunction, !cs_is_true(value), value);
    if (!cs_accept(&self->at, "?"))
        return value;
    double first = branch(self, expression, cs_is_true(value), NAN);
    expect(self, ":");
    return branch(self, expression, !cs_is_true(value), first);
}

double cs_evaluate_next(cs_scope *scope, const char **text) {
    parser self = {*text, scope, .config = scope->config};
    double value = expression(&self);
    *text = self.at;
    return value;
}

double cs_evaluate(cs_scope *scope, const char *formula) {
    double value = cs_evaluate_next(scope, &formula);
    assert(*formula == '\0');
    return value;
}
