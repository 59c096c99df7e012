/* Evaluates a formula as it parses it, by recursive descent. */
#include "models/schema/formula.h"

#include "models/schema/keys.h"

#include <assert.h>
#include <ctype.h>
#include <string.h>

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

static double expression(parser *self);

/* ---- Settings ---- */

/* Finds what `name` is set to by `sign`, which is " = " or " ?= ". */
static bool find_setting(double *value, cs_scope *used_in, cs_str name, const char *sign) {
    for (cs_scope *scope = used_in; scope; scope = scope->outer) {
        if (cs_name_is(name, scope->variable)) {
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

double cs_key_default(const cs_key *key) {
    double value;
    return find_setting(&value, key->scope, key->name, " ?= ") ? value : NAN;
}

/* ---- The grammar, from what binds most tightly ---- */

static double call(parser *self, cs_str function) {
    if (cs_name_is(function, "sqrt"))
        return sqrt(expression(self));
    cs_key key = {take_name(self), self->config, self->scope};
    if (!cs_accept(&self->at, ","))
        return self->skips ? NAN : cs_key_read(&key, function);
    if (cs_name_is(function, "has")) {
        double number = expression(self);
        return !self->skips && cs_key_has(&key, number);
    }
    assert(cs_name_is(function, "is"));
    cs_str word = take_name(self);
    return !self->skips && cs_key_is(&key, word);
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
                       : cs_key_size(&(cs_key){name, self->config, self->scope});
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
