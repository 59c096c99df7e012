#include "train/tokenizer/pipeline.h"

/* NFKD makes a text up to 11 times as long, and spelling its bytes doubles that. */
enum { MAX_GROWTH = 32, GROWTH_ALLOWANCE = 4096 };

static bool is_too_long(const cs_text *result, size_t source_length) {
    return result->length > MAX_GROWTH * source_length + GROWTH_ALLOWANCE;
}

static void strip(cs_piece *piece, const cs_step *step) {
    cs_span kept = step->strip_left ? cs_trim_left(piece->text) : piece->text;
    if (kept.data != piece->text.data)
        piece->origin = CS_FURTHER_ON;
    piece->text = step->strip_right ? cs_trim_right(kept) : kept;
}

static bool wants_prefix(const cs_piece *piece, const cs_step *step) {
    if (piece->origin == CS_AT_CUT || (step->only_at_start && piece->origin != CS_AT_START))
        return false;
    return !step->unless_present || piece->text.length < step->content.length ||
           memcmp(piece->text.data, step->content.data, step->content.length) != 0;
}

static cs_status replace(cs_text *out, cs_piece *piece, cs_matcher *matcher, const cs_step *step,
                         size_t source_length) {
    cs_span text = piece->text;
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
            piece->origin = CS_FURTHER_ON;
    }
    cs_text_append(out, text.data + copied, text.length - copied);
    return CS_OK;
}

cs_status cs_rewrite(cs_piece *piece, cs_text *buffer, cs_matcher *matcher, const cs_step *step,
                     size_t source_length) {
    buffer->length = 0;
    switch (step->kind) {
    case CS_STEP_ADDED:
    case CS_STEP_SPLIT: return CS_OK;
    case CS_STEP_STRIP: strip(piece, step); return CS_OK;
    case CS_STEP_NORMALIZE: CS_TRY(cs_normalize(buffer, piece->text, step->form)); break;
    case CS_STEP_LOWERCASE: cs_lowercase(buffer, piece->text); break;
    case CS_STEP_SPELL_BYTES: cs_spell_bytes(buffer, piece->text); break;
    case CS_STEP_REPLACE: CS_TRY(replace(buffer, piece, matcher, step, source_length)); break;
    case CS_STEP_PREPEND:
        if (!wants_prefix(piece, step))
            return CS_OK;
        cs_text_append(buffer, step->content.data, step->content.length);
        cs_text_append(buffer, piece->text.data, piece->text.length);
        break;
    }
    if (is_too_long(buffer, source_length))
        return cs_fail(CS_UNSUPPORTED, "the tokenizer makes the text over %d times as long",
                       MAX_GROWTH);
    piece->text = cs_span_of(buffer);
    return cs_text_status(buffer);
}
