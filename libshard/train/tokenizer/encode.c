/* Runs the steps depth first, so that each needs one buffer and no list of segments is kept. */
#include "train/tokenizer/pipeline.h"

#include "base/memory.h"

struct cs_encoder {
    const cs_tokenizer *tokenizer;
    cs_matcher *matcher;
    cs_merger *merger;
    cs_text buffers[CS_MAX_STEPS];
    cs_tokens *tokens; /* this and the next are those of the call in progress */
    size_t source_length;
};

/* A split in progress. The part from `start` to `end` may still grow. */
typedef struct {
    size_t step;
    cs_segment whole;
    size_t start, end;
    bool ends_in_delimiter;
} split_state;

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

static cs_status run_from(cs_encoder *encoder, size_t step, cs_segment segment);

static cs_status pass_on(cs_encoder *encoder, size_t step, cs_segment whole, size_t start,
                         size_t end) {
    if (start >= end)
        return CS_OK;
    cs_segment part = {{whole.text.data + start, end - start},
                       start == 0 ? whole.origin : CS_FURTHER_ON};
    return run_from(encoder, step + 1, part);
}

static cs_status split_at_added(cs_encoder *encoder, size_t step, cs_segment segment) {
    const cs_added_set *set = &encoder->tokenizer->steps[step].added;
    size_t done = 0;
    for (cs_added_match match = {0}; cs_added_next(&match, set, segment.text); done = match.end) {
        CS_TRY(pass_on(encoder, step, segment, done, match.start));
        CS_TRY(cs_tokens_append(encoder->tokens, &match.id, 1));
    }
    return pass_on(encoder, step, segment, done, segment.text.length);
}

static bool joins(cs_split_behavior behavior, bool first_is_delimiter, bool second_is_delimiter) {
    switch (behavior) {
    case CS_MERGED_WITH_PREVIOUS: return !first_is_delimiter && second_is_delimiter;
    case CS_MERGED_WITH_NEXT: return first_is_delimiter && !second_is_delimiter;
    case CS_CONTIGUOUS: return first_is_delimiter == second_is_delimiter;
    default: return false;
    }
}

/* Takes in the text up to `end`, which is one match or the gap between two. */
static cs_status advance(cs_encoder *encoder, split_state *split, size_t end, bool matched) {
    const cs_step *step = &encoder->tokenizer->steps[split->step];
    bool delimiter = matched != step->invert;
    if (!joins(step->behavior, split->ends_in_delimiter, delimiter)) {
        CS_TRY(pass_on(encoder, split->step, split->whole, split->start, split->end));
        split->start = delimiter && step->behavior == CS_REMOVED ? end : split->end;
    }
    split->end = end;
    split->ends_in_delimiter = delimiter;
    return CS_OK;
}

static cs_status split_at_pattern(cs_encoder *encoder, size_t step, cs_segment segment) {
    const cs_pattern *pattern = encoder->tokenizer->steps[step].pattern;
    split_state split = {.step = step, .whole = segment};
    for (cs_match match = {0};;) {
        CS_TRY(cs_pattern_next(&match, encoder->matcher, pattern, segment.text));
        size_t gap_end = match.found ? match.start : segment.text.length;
        if (gap_end > split.end)
            CS_TRY(advance(encoder, &split, gap_end, false));
        if (!match.found)
            return pass_on(encoder, step, segment, split.start, split.end);
        CS_TRY(advance(encoder, &split, match.end, true));
    }
}

static cs_status run_from(cs_encoder *encoder, size_t step, cs_segment segment) {
    const cs_tokenizer *tokenizer = encoder->tokenizer;
    for (; segment.text.length > 0; step++) {
        if (step == tokenizer->step_count)
            return cs_merge_word(encoder->tokens, encoder->merger, segment.text);
        if (tokenizer->steps[step].kind == CS_STEP_ADDED)
            return split_at_added(encoder, step, segment);
        if (tokenizer->steps[step].kind == CS_STEP_SPLIT)
            return split_at_pattern(encoder, step, segment);
        CS_TRY(cs_rewrite(&segment, &encoder->buffers[step], encoder->matcher,
                          &tokenizer->steps[step], encoder->source_length));
    }
    return CS_OK;
}

cs_status cs_encode(cs_tokens *tokens, cs_encoder *encoder, const char *text, size_t length,
                    bool continues) {
    encoder->tokens = tokens;
    encoder->source_length = length;
    return run_from(encoder, 0, (cs_segment){{text, length}, continues ? CS_AT_CUT : CS_AT_START});
}

cs_status cs_encoder_create(cs_encoder **encoder, const cs_tokenizer *tokenizer) {
    CS_TRY(CS_NEW(*encoder, 1));
    (*encoder)->tokenizer = tokenizer;
    CS_TRY(cs_matcher_create(&(*encoder)->matcher));
    return cs_merger_create(&(*encoder)->merger, &tokenizer->bpe);
}

void cs_encoder_free(cs_encoder *encoder) {
    if (!encoder)
        return;
    for (size_t step = 0; step < CS_MAX_STEPS; step++)
        cs_text_free(&encoder->buffers[step]);
    cs_matcher_free(encoder->matcher);
    cs_merger_free(encoder->merger);
    free(encoder);
}
