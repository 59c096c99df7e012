#include "train/data/passage.h"

#include "base/memory.h"
#include "train/data/record.h"

#include <ctype.h>
#include <inttypes.h>
#include <string.h>

void cs_tally_add(cs_tally *tally, cs_tally later) {
    if (tally->count == 0)
        tally->first_line = later.first_line;
    tally->count += later.count;
}

/* A chat template, or whoever wrote the text, may have put the special tokens in it already. The
 * next three functions add only those that are missing. */

/* For the text whose ids start at `first`. Sets `*added` to the number of ids that it puts there.
 */
static cs_status add_opening(size_t *added, cs_tokens *tokens, size_t first,
                             const cs_special_tokens *specials) {
    size_t length = tokens->count - first, size = specials->before_count * sizeof *tokens->ids;
    bool has_it = size == 0 || (length >= specials->before_count &&
                                memcmp(tokens->ids + first, specials->before, size) == 0);
    *added = has_it ? 0 : specials->before_count;
    if (has_it)
        return CS_OK;
    CS_TRY(cs_tokens_append(tokens, specials->before, *added));
    memmove(tokens->ids + first + *added, tokens->ids + first, length * sizeof *tokens->ids);
    memcpy(tokens->ids + first, specials->before, size);
    return CS_OK;
}

/* The last id of a text, or -1, leaving out the line end that templates put after the end token.
 * Special tokens are found before anything else is, so the text's tail is enough to see one. */
static cs_status find_last_id(int32_t *id, cs_passage *self, cs_str text) {
    enum { TAIL = 128 };
    while (text.length > 0 && isspace((unsigned char)text.data[text.length - 1]))
        text.length--;
    size_t start = text.length - CS_MIN(text.length, TAIL);
    while (start < text.length && (text.data[start] & 0xc0) == 0x80) /* inside a character */
        start++;
    cs_tokens *tail = &self->tail;
    tail->count = 0;
    CS_TRY(cs_encode(tail, self->encoder, text.data + start, text.length - start, false));
    *id = tail->count > 0 ? tail->ids[tail->count - 1] : -1;
    return CS_OK;
}

/* Follows `text` with `count` ids of what the tokenizer puts after a text, and the end token. */
static cs_status add_closing(cs_tokens *tokens, cs_passage *self, cs_str text, size_t count) {
    const cs_special_tokens *specials = &self->rules->specials;
    int32_t last;
    CS_TRY(find_last_id(&last, self, text));
    if (last >= 0 && last == specials->end)
        return CS_OK;
    if (count > 0 && last != specials->after[count - 1])
        CS_TRY(cs_tokens_append(tokens, specials->after, count));
    bool lacks_end = count == 0 || specials->after[count - 1] != specials->end;
    return cs_tokens_append(tokens, &specials->end, lacks_end && specials->end >= 0);
}

static cs_status check_ids(const cs_tokens *tokens, size_t first, int64_t vocab) {
    for (size_t i = first; i < tokens->count; i++)
        if (tokens->ids[i] >= vocab)
            return cs_fail(CS_DAMAGED,
                           "the tokenizer gives token %" PRId32
                           ", outside the model's vocabulary of %" PRId64,
                           tokens->ids[i], vocab);
    return CS_OK;
}

/* `text` is a document, or a part of one that `starts` it, `ends` it or neither. */
static cs_status add_document(cs_passage *self, cs_str text, bool starts, bool ends) {
    const cs_special_tokens *specials = &self->rules->specials;
    cs_tokens *tokens = &self->documents;
    size_t first = tokens->count, added;
    CS_TRY(cs_encode(tokens, self->encoder, text.data, text.length, !starts));
    if (starts)
        CS_TRY(add_opening(&added, tokens, first, specials));
    if (ends)
        CS_TRY(add_closing(tokens, self, text, specials->after_count));
    return check_ids(tokens, first, self->rules->vocab);
}

static cs_status add_pair(cs_passage *self, const cs_record *record, int64_t line) {
    const cs_text_rules *rules = self->rules;
    cs_tokens *tokens = &self->pair_ids;
    size_t first = tokens->count, added;
    CS_TRY(cs_encode(tokens, self->encoder, record->prompt.data, record->prompt.length, false));
    int64_t prompt = (int64_t)(tokens->count - first);
    CS_TRY(cs_encode(tokens, self->encoder, record->completion.data, record->completion.length,
                     false));
    CS_TRY(add_opening(&added, tokens, first, &rules->specials));
    prompt += (int64_t)added;
    CS_TRY(add_closing(tokens, self, record->completion, 0));
    CS_TRY(check_ids(tokens, first, rules->vocab));

    int64_t whole = (int64_t)(tokens->count - first);
    cs_pair pair = {(int64_t)first, CS_MIN(whole, rules->seq_len + 1), CS_MAX(prompt, 1)};
    cs_tally this_one = {1, line};
    if (record->ignores_text)
        cs_tally_add(&self->remarks[CS_TEXT_IGNORED], this_one);
    if (pair.masked >= pair.length) {
        cs_tally_add(&self->remarks[CS_DROPPED], this_one);
        tokens->count = first;
        return CS_OK;
    }
    if (pair.length < whole)
        cs_tally_add(&self->remarks[CS_TRUNCATED], this_one);
    tokens->count = first + (size_t)pair.length;
    CS_TRY(CS_GROW(self->pairs, self->pair_count));
    self->pairs[self->pair_count++] = pair;
    return CS_OK;
}

static cs_status add_record(cs_passage *self, cs_str text, int64_t line) {
    cs_record record;
    cs_status status = cs_record_parse(&record, text.data, text.length);
    if (status == CS_OK && record.prompt.data)
        status = add_pair(self, &record, line);
    else if (status == CS_OK && record.text.data)
        status = add_document(self, record.text, true, true);
    cs_record_free(&record);
    return status;
}

static cs_status try_alone(cs_passage *self, cs_str text, int64_t line) {
    (void)line;
    return add_document(self, text, false, false);
}

static cs_status for_each_line(cs_passage *self, cs_status step(cs_passage *, cs_str, int64_t)) {
    int64_t line = self->first_line;
    for (size_t at = 0; at < self->text.length; line++) {
        const char *start = self->text.data + at;
        const char *newline = memchr(start, '\n', self->text.length - at);
        size_t length = newline ? (size_t)(newline - start) : self->text.length - at;
        cs_status status = step(self, (cs_str){start, length}, line);
        CS_TRY(cs_blame(status, "line %" PRId64, line));
        at += length + 1;
    }
    return CS_OK;
}

cs_status cs_passage_encode(cs_passage *passage) {
    passage->documents.count = passage->pair_ids.count = passage->pair_count = 0;
    memset(passage->remarks, 0, sizeof passage->remarks);
    if (passage->rules->is_jsonl)
        return for_each_line(passage, add_record);

    cs_str text = {passage->text.data, passage->text.length};
    cs_status status = add_document(passage, text, passage->is_first, passage->is_last);
    /* Tokens do not know their line, so the one at fault is found by trying each. */
    if (status == CS_DAMAGED)
        CS_TRY(for_each_line(passage, try_alone));
    return cs_blame(status, "line %" PRId64 " or later", passage->first_line);
}

void cs_passage_free(cs_passage *passage) {
    cs_encoder_free(passage->encoder);
    cs_text_free(&passage->text);
    free(passage->documents.ids);
    free(passage->pair_ids.ids);
    free(passage->tail.ids);
    free(passage->pairs);
}
