#include "train/tokenizer/dialect.h"

#include "base/memory.h"
#include "train/tokenizer/fields.h"
#include "train/tokenizer/unicode.h"

#include <ctype.h>

/* Escapes that PCRE2 gives another meaning, as the members of a class. Its \s includes U+180E. */
static const struct {
    const char *escape, *members;
} classes[] = {
    {"\\s", "\\t-\\r \\x{85}\\x{a0}\\x{1680}\\x{2000}-\\x{200a}\\x{2028}\\x{2029}\\x{202f}"
            "\\x{205f}\\x{3000}"},
    {"\\S", "\\x00-\\x08\\x0e-\\x1f!-\\x{84}\\x{86}-\\x{9f}\\x{a1}-\\x{167f}\\x{1681}-\\x{1fff}"
            "\\x{200b}-\\x{2027}\\x{202a}-\\x{202e}\\x{2030}-\\x{205e}\\x{2060}-\\x{2fff}"
            "\\x{3001}-\\x{10ffff}"},
};

static const char *const common_groups[] = {"(?:", "(?=", "(?!", "(?>", "(?i:", "(?<=", "(?<!"};

static cs_status refuse(const char *at) {
    return cs_not_implemented("the pattern syntax at \"%.12s\"", at);
}

static size_t span_through(const char *at, char last) {
    const char *end = strchr(at, last);
    return end ? (size_t)(end - at) + 1 : 0;
}

/* The length of an escape that both dialects read alike, or 0. */
static size_t common_escape(const char *at) {
    if (at[1] && strchr("pPx", at[1]) && at[2] == '{')
        return span_through(at, '}');
    if (at[1] == 'x') /* above 0x7f it is a byte to one and a character to the other */
        return at[2] >= '0' && at[2] <= '7' && isxdigit((uint8_t)at[3]) ? 4 : 0;
    return at[1] && (!isalnum((uint8_t)at[1]) || strchr("dDfnrtAzZ", at[1])) ? 2 : 0;
}

/* \p{L} takes in the newcomers of every category that starts with L. */
static void add_property(cs_text *out, cs_str escape, bool in_class) {
    cs_str name = {escape.data + strlen("\\p{"), escape.length - strlen("\\p{}")};
    cs_text_add(out, in_class ? "" : "[");
    cs_text_append(out, escape.data, escape.length);
    for (const cs_newcomer *range = cs_newcomers; range->first; range++)
        if (strncmp(range->category, name.data, name.length) == 0)
            cs_text_printf(out, "\\x{%x}-\\x{%x}", (unsigned)range->first, (unsigned)range->last);
    cs_text_add(out, in_class ? "" : "]");
}

/* Returns the length that it has translated, or 0. */
static size_t translate_escape(cs_text *out, const char *at, bool in_class) {
    for (size_t i = 0; i < CS_LENGTH(classes); i++) {
        if (cs_starts_with(at, classes[i].escape)) {
            cs_text_printf(out, in_class ? "%s" : "[%s]", classes[i].members);
            return strlen(classes[i].escape);
        }
    }
    if (at[1] == 'u' && strspn(at + 2, "0123456789abcdefABCDEF") >= 4) {
        cs_text_printf(out, "\\x{%.4s}", at + 2);
        return 6;
    }
    size_t length = common_escape(at);
    if (length > 0 && at[1] == 'p')
        add_property(out, (cs_str){at, length}, in_class);
    else
        cs_text_append(out, at, length);
    return length;
}

static bool is_common_group(const char *at) {
    for (size_t i = 0; i < CS_LENGTH(common_groups); i++)
        if (cs_starts_with(at, common_groups[i]))
            return true;
    return at[1] != '?' && at[1] != '*';
}

/* To Oniguruma, {,n} is a count, and both {n,m}+ and {n}? repeat a repetition. */
static bool is_common_count(const char *at) {
    size_t inside = strspn(at + 1, "0123456789,");
    const char *end = at + 1 + inside;
    if (inside == 0 || *end != '}')
        return true;
    return at[1] != ',' && end[1] != '+' && (end[1] != '?' || memchr(at, ',', inside + 1));
}

static bool is_common(const char *at, bool in_class) {
    if (in_class)
        return *at != '[' && !cs_starts_with(at, "&&");
    if (*at == '[')
        return !cs_starts_with(at, "[]") && !cs_starts_with(at, "[^]");
    return *at == '(' ? is_common_group(at) : *at != '{' || is_common_count(at);
}

cs_status cs_translate_pattern(cs_text *out, cs_str source) {
    cs_text_add(out, "(*LF)");
    bool in_class = false;
    for (const char *at = source.data; at < source.data + source.length;) {
        size_t length = *at == '\\' ? translate_escape(out, at, in_class) : is_common(at, in_class);
        if (length == 0)
            return refuse(at);
        if (*at != '\\')
            cs_text_append(out, at, 1);
        in_class = *at == '[' || (in_class && *at != ']');
        at += length;
    }
    return cs_text_status(out);
}
