#include "train/tokenizer/pattern.h"

#include "base/memory.h"
#include "train/tokenizer/dialect.h"
#include "train/tokenizer/fields.h"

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
    cs_text translated = {0};
    cs_status status = literal ? compile(*pattern, source, PCRE2_UTF | PCRE2_LITERAL)
                               : cs_translate_pattern(&translated, source);
    if (status == CS_OK && !literal)
        status = compile(*pattern, cs_str_of(&translated),
                         PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C);
    cs_text_free(&translated);
    if (status != CS_OK) {
        cs_pattern_free(*pattern);
        *pattern = NULL;
    }
    return status;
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
