/* Finds where a long text can be cut, so that threads can encode its parts and get the ids of the
 * whole. The characters on both sides of a candidate place are followed through the steps. Each
 * step must treat the two sides apart as it treats them together, until one is sure to split there.
 * If none is, BPE must have no merge across the place. Whatever cannot be shown from those
 * characters counts as unsafe. */
#include "train/tokenizer/pipeline.h"

/* NEXT follows RIGHT. It shows that no accent will be composed with RIGHT. */
enum { LEFT, RIGHT, NEXT, WINDOW };

typedef struct {
    cs_char chars[WINDOW];
    bool normalized; /* NEXT may have changed since */
} place;

typedef enum { UNSAFE, UNAFFECTED, SPLITS } verdict;

static verdict unaffected_if(bool condition) {
    return condition ? UNAFFECTED : UNSAFE;
}

/* -1 if the search fails. */
static int matches(cs_matcher *matcher, const cs_pattern *pattern, const cs_char *chars,
                   size_t count) {
    char bytes[4 * WINDOW] = {0};
    cs_str text = {bytes, 0};
    for (size_t i = 0; i < count; i++)
        text.length += cs_char_write(bytes + text.length, chars[i]);
    cs_match match = {0};
    return cs_pattern_next(&match, matcher, pattern, text) == CS_OK ? match.found : -1;
}

static verdict after_split(const place *at, cs_matcher *matcher, const cs_step *step) {
    if (step->boundary)
        return matches(matcher, step->boundary, at->chars, 2) == 1 ? SPLITS : UNSAFE;
    if (!step->by_char || step->invert)
        return UNSAFE;
    int left = matches(matcher, step->pattern, &at->chars[LEFT], 1);
    int right = matches(matcher, step->pattern, &at->chars[RIGHT], 1);
    if (left == 0 && right == 0)
        return UNAFFECTED;
    if (left == 0 && right == 1 && step->behavior != CS_MERGED_WITH_PREVIOUS)
        return SPLITS;
    return left == 1 && step->behavior == CS_ISOLATED ? SPLITS : UNSAFE;
}

static verdict after_replace(place *at, const cs_step *step) {
    if (step->literal.length == 0)
        return UNSAFE;
    bool one_for_one = step->by_char && cs_is_one_char(cs_str_of(&step->content));
    for (size_t i = 0; i < WINDOW; i++) {
        char bytes[4];
        size_t length = cs_char_write(bytes, at->chars[i]);
        if (!memmem(step->literal.data, step->literal.length, bytes, length))
            continue;
        if (!one_for_one)
            return UNSAFE;
        at->chars[i] = cs_char_at(step->content.data);
    }
    return UNAFFECTED;
}

static verdict after_normalize(place *at, cs_normal_form form) {
    bool stable = !at->normalized;
    for (size_t i = 0; i < WINDOW; i++)
        stable = stable && cs_is_stable(at->chars[i], form);
    at->normalized = true;
    return unaffected_if(stable);
}

static verdict after_lowercase(place *at) {
    for (size_t i = 0; i < WINDOW; i++)
        if ((at->chars[i] = cs_lower_char(at->chars[i])) < 0)
            return UNSAFE;
    return UNAFFECTED;
}

/* Whether a step after `index` would prepend to a segment that starts at the place. It does not
 * when the segment starts at a cut. */
static bool prepends_after(const cs_tokenizer *tokenizer, size_t index) {
    while (++index < tokenizer->step_count)
        if (tokenizer->steps[index].kind == CS_STEP_PREPEND &&
            !tokenizer->steps[index].only_at_start)
            return true;
    return false;
}

static verdict after_step(place *at, cs_matcher *matcher, const cs_tokenizer *tokenizer,
                          size_t index) {
    const cs_step *step = &tokenizer->steps[index];
    cs_char left = at->chars[LEFT], right = at->chars[RIGHT];
    switch (step->kind) {
    case CS_STEP_ADDED:
        return unaffected_if(
            cs_added_separates(&step->added, left, right) &&
            !(cs_added_may_end_in(&step->added, left) && prepends_after(tokenizer, index)));
    case CS_STEP_SPLIT: return after_split(at, matcher, step);
    case CS_STEP_NORMALIZE: return after_normalize(at, step->form);
    case CS_STEP_LOWERCASE: return after_lowercase(at);
    case CS_STEP_STRIP: return unaffected_if(!cs_is_space(left) && !cs_is_space(right));
    case CS_STEP_PREPEND: return UNAFFECTED;
    case CS_STEP_REPLACE: return after_replace(at, step);
    default: return UNSAFE;
    }
}

static bool is_safe(place at, cs_matcher *matcher, const cs_tokenizer *tokenizer) {
    for (size_t index = 0; index < tokenizer->step_count; index++) {
        verdict result = after_step(&at, matcher, tokenizer, index);
        if (result != UNAFFECTED)
            return result == SPLITS && !prepends_after(tokenizer, index);
    }
    return !tokenizer->bpe.ignore_merges &&
           cs_bpe_separates(&tokenizer->bpe, at.chars[LEFT], at.chars[RIGHT]);
}

/* The text has not been checked, and may end inside a character. */
static bool read_place(place *at, const char *text, size_t cut, size_t length) {
    size_t offset = cut - 1;
    while (offset > 0 && cut - offset < 4 && !cs_starts_char(text[offset]))
        offset--;
    for (size_t i = 0; i < WINDOW; i++) {
        utf8proc_ssize_t size =
            utf8proc_iterate((const utf8proc_uint8_t *)text + offset,
                             (utf8proc_ssize_t)(length - offset), &at->chars[i]);
        if (size <= 0 || (i == RIGHT && offset != cut))
            return false;
        offset += (size_t)size;
    }
    return true;
}

size_t cs_tokenizer_cut(const cs_tokenizer *tokenizer, const char *text, size_t length) {
    cs_matcher *matcher;
    if (cs_matcher_create(&matcher) != CS_OK)
        return 0;
    size_t cut = length;
    for (; cut > 0; cut--) {
        place at = {0};
        if (read_place(&at, text, cut, length) && is_safe(at, matcher, tokenizer))
            break;
    }
    cs_matcher_free(matcher);
    return cut;
}
