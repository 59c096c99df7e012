/* Tokenizers' patterns are written for Oniguruma. They are translated and run by PCRE2, with whose
 * JIT compiler tokenizing takes half the time. Oniguruma would need a translation too: Debian's
 * knows an older Unicode than the one in `tokenizers`, and gives other ids for recent letters. */
#include "train/tokenizer/pattern.h"

#include "base/memory.h"
#include "train/tokenizer/fields.h"

#include <ctype.h>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

/* Backtracking steps that one search may take: a base, and more for each byte of the text. */
enum { BASE_EFFORT = 10000000, EFFORT_PER_BYTE = 16 };

struct cs_pattern {
    pcre2_code *code;
    bool jit;
};

struct cs_matcher {
    pcre2_match_data *data;
    pcre2_match_context *context;
};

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

static size_t span_through(const char *at, char last) {
    const char *end = strchr(at, last);
    return end ? (size_t)(end - at) + 1 : 0;
}

/* The length of an escape that both libraries read alike, or 0. */
static size_t common_escape(const char *at) {
    if (at[1] && strchr("pPx", at[1]) && at[2] == '{')
        return span_through(at, '}');
    if (at[1] == 'x') /* above 0x7f it is a byte to one and a character to the other */
        return at[2] >= '0' && at[2] <= '7' && isxdigit((uint8_t)at[3]) ? 4 : 0;
    return at[1] && (!isalnum((uint8_t)at[1]) || strchr("dDfnrtAzZ", at[1])) ? 2 : 0;
}

/* \p{L} also gets the recent characters of every category that starts with L. */
static void add_property(cs_text *out, cs_str escape, bool in_class) {
    cs_str name = {escape.data + strlen("\\p{"), escape.length - strlen("\\p{}")};
    cs_text_add(out, in_class ? "" : "[");
    cs_text_append(out, escape.data, escape.length);
    for (const cs_char_category *range = cs_recent_chars; range < cs_recent_chars + cs_recent_count;
         range++)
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

/* `source` must end in a NUL, beyond its length. */
static cs_status translate(cs_text *out, cs_str source) {
    cs_text_add(out, "(*LF)");
    bool in_class = false;
    for (const char *at = source.data; at < source.data + source.length;) {
        size_t length = *at == '\\' ? translate_escape(out, at, in_class) : is_common(at, in_class);
        if (length == 0)
            return cs_not_implemented("the pattern syntax at \"%.12s\"", at);
        if (*at != '\\')
            cs_text_append(out, at, 1);
        in_class = *at == '[' || (in_class && *at != ']');
        at += length;
    }
    return cs_text_status(out);
}

static cs_label error_label(int error) {
    cs_label label = {0};
    pcre2_get_error_message(error, (PCRE2_UCHAR *)label.text, sizeof label.text);
    return label;
}

static cs_status compile(cs_pattern *pattern, cs_str source, uint32_t options) {
    int error;
    PCRE2_SIZE offset;
    pattern->code =
        pcre2_compile((PCRE2_SPTR)source.data, source.length, options, &error, &offset, NULL);
    if (!pattern->code)
        return cs_fail(CS_DAMAGED, "its pattern is invalid: %s", error_label(error).text);
    pattern->jit = pcre2_jit_compile(pattern->code, PCRE2_JIT_COMPLETE) == 0;
    return CS_OK;
}

cs_status cs_pattern_compile(cs_pattern **pattern, cs_str source, bool literal) {
    CS_TRY(CS_NEW(*pattern, 1));
    if (literal)
        return compile(*pattern, source, PCRE2_UTF | PCRE2_LITERAL);
    CS_SCOPED(cs_text) translated = {0};
    CS_TRY(translate(&translated, source));
    return compile(*pattern, cs_str_of(&translated),
                   PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C);
}

void cs_pattern_free(cs_pattern *pattern) {
    if (pattern)
        pcre2_code_free(pattern->code);
    free(pattern);
}

cs_status cs_matcher_create(cs_matcher **matcher) {
    CS_TRY(CS_NEW(*matcher, 1));
    (*matcher)->data = pcre2_match_data_create(1, NULL);
    (*matcher)->context = pcre2_match_context_create(NULL);
    if ((*matcher)->data && (*matcher)->context)
        return CS_OK;
    cs_matcher_free(*matcher);
    *matcher = NULL;
    return cs_out_of_memory();
}

void cs_matcher_free(cs_matcher *matcher) {
    if (!matcher)
        return;
    pcre2_match_data_free(matcher->data);
    pcre2_match_context_free(matcher->context);
    free(matcher);
}

static cs_status search(cs_match *match, cs_matcher *matcher, const cs_pattern *pattern,
                        cs_str text, size_t from) {
    uint64_t effort = BASE_EFFORT + (uint64_t)EFFORT_PER_BYTE * text.length;
    pcre2_set_match_limit(matcher->context, (uint32_t)CS_MIN(effort, UINT32_MAX));
    int result = (pattern->jit ? pcre2_jit_match : pcre2_match)(
        pattern->code, (PCRE2_SPTR)text.data, text.length, from, PCRE2_NO_UTF_CHECK, matcher->data,
        matcher->context);
    const PCRE2_SIZE *bounds = pcre2_get_ovector_pointer(matcher->data);
    *match = result >= 0 ? (cs_match){bounds[0], bounds[1], true} : (cs_match){0};
    if (result < 0 && result != PCRE2_ERROR_NOMATCH)
        return cs_fail(CS_UNSUPPORTED, "the tokenizer's pattern fails on this text: %s",
                       error_label(result).text);
    return CS_OK;
}

cs_status cs_pattern_next(cs_match *match, cs_matcher *matcher, const cs_pattern *pattern,
                          cs_str text) {
    cs_match last = *match;
    if (last.found && last.end == text.length) {
        match->found = false;
        return CS_OK;
    }
    CS_TRY(search(match, matcher, pattern, text, last.end));
    bool empty_after_last = last.found && match->found && match->end == last.end;
    if (empty_after_last)
        return search(match, matcher, pattern, text,
                      last.end + cs_char_length(text.data[last.end]));
    return CS_OK;
}
