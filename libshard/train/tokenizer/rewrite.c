#include "train/tokenizer/pipeline.h"

/* NFKD makes a text up to 11 times as long, and spelling its bytes doubles that. */
enum { MAX_GROWTH = 32, GROWTH_ALLOWANCE = 4096 };

static bool is_too_long(const cs_text *result, size_t source_length) {
    return result->length > MAX_GROWTH * source_length + GROWTH_ALLOWANCE;
}

static void strip(cs_segment *segment, const cs_step *step) {
    cs_str kept = step->strip_left ? cs_trim_left(segment->text) : segment->text;
    if (kept.data != segment->text.data)
        segment->origin = CS_FURTHER_ON;
    segment->text = step->strip_right ? cs_trim_right(kept) : kept;
}

static bool wants_prefix(const cs_segment *segment, const cs_step *step) {
    if (segment->origin == CS_AT_CUT || (step->only_at_start && segment->origin != CS_AT_START))
        return false;
    return !step->unless_present || segment->text.length < step->content.length ||
           memcmp(segment->text.data, step->content.data, step->content.length) != 0;
}

static cs_status replace(cs_text *out, cs_segment *segment, cs_matcher *matcher,
                         const cs_step *step, size_t source_length) {
    cs_str text = segment->text;
    size_t copied = 0;
    for (cs_match match = {0}; !is_too_long(out, source_length); copied = match.end) {
        CS_TRY(cs_pattern_next(&match, matcher, step->pattern, text));
        if (!match.found)
            break;
        cs_text_append(out, text.data + copied, match.start - copied);
        cs_text_append(out, step->content.data, step->content.length);
        /* `tokenizers` places a replacement at the last character that it replaces. */
        if (match.start == 0 && match.end > 0 &&
            (out->length == 0 || match.end > cs_char_length(*text.data)))
            segment->origin = CS_FURTHER_ON;
    }
    cs_text_append(out, text.data + copied, text.length - copied);
    return CS_OK;
}

cs_status cs_rewrite(cs_segment *segment, cs_text *buffer, cs_matcher *matcher, const cs_step *step,
                     size_t source_length) {
    buffer->length = 0;
    switch (step->kind) {
    case CS_STEP_ADDED:
    case CS_STEP_SPLIT: return CS_OK;
    case CS_STEP_STRIP: strip(segment, step); return CS_OK;
    case CS_STEP_NORMALIZE: CS_TRY(cs_normalize(buffer, segment->text, step->form)); break;
    case CS_STEP_LOWERCASE: cs_lowercase(buffer, segment->text); break;
    case CS_STEP_SPELL_BYTES: cs_spell_bytes(buffer, segment->text); break;
    case CS_STEP_REPLACE: CS_TRY(replace(buffer, segment, matcher, step, source_length)); break;
    case CS_STEP_PREPEND:
        if (!wants_prefix(segment, step))
            return CS_OK;
        cs_text_append(buffer, step->content.data, step->content.length);
        cs_text_append(buffer, segment->text.data, segment->text.length);
        break;
    }
    if (is_too_long(buffer, source_length))
        return cs_fail(CS_UNSUPPORTED, "the tokenizer makes the text over %d times as long",
                       MAX_GROWTH);
    segment->text = cs_str_of(buffer);
    return cs_text_status(buffer);
}
