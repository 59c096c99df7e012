#include "train/data/text_chunk.h"

#include "base/memory.h"
#include "train/tokenizer/fields.h"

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

/* For the text whose ids start at `first`. `*added` gets the number of ids that it inserts. */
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
static cs_status find_last_id(int32_t *id, cs_text_chunk *self, cs_str text) {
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
static cs_status add_closing(cs_tokens *tokens, cs_text_chunk *self, cs_str text, size_t count) {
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
static cs_status add_document(cs_text_chunk *self, cs_str text, bool starts, bool ends) {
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

static cs_status add_pair(cs_text_chunk *self, cs_str prompt, cs_str completion, int64_t line) {
    const cs_text_rules *rules = self->rules;
    cs_tokens *tokens = &self->pair_ids;
    size_t first = tokens->count, added;
    CS_TRY(cs_encode(tokens, self->encoder, prompt.data, prompt.length, false));
    int64_t masked = (int64_t)(tokens->count - first);
    CS_TRY(cs_encode(tokens, self->encoder, completion.data, completion.length, false));
    CS_TRY(add_opening(&added, tokens, first, &rules->specials));
    masked += (int64_t)added;
    CS_TRY(add_closing(tokens, self, completion, 0));
    CS_TRY(check_ids(tokens, first, rules->vocab));

    int64_t whole = (int64_t)(tokens->count - first);
    cs_pair pair = {(int64_t)first, CS_MIN(whole, rules->seq_len + 1), CS_MAX(masked, 1)};
    cs_tally this_one = {1, line};
    if (pair.masked >= pair.length) {
        cs_tally_add(&self->notes[CS_DROPPED], this_one);
        tokens->count = first;
        return CS_OK;
    }
    if (pair.length < whole)
        cs_tally_add(&self->notes[CS_TRUNCATED], this_one);
    tokens->count = first + (size_t)pair.length;
    CS_TRY(CS_GROW(self->pairs, self->pair_count));
    self->pairs[self->pair_count++] = pair;
    return CS_OK;
}

static cs_status parse_json(cJSON **json, const char *line, const char *end) {
    static const char own_place[] = "invalid JSON at line 1: ";
    CS_SCOPED(cs_text) text = {0};
    cs_text_append(&text, line, (size_t)(end - line));
    CS_TRY(cs_text_status(&text));
    cs_status status = cs_json_parse(json, &text, CS_ALLOW_NULS);
    if (status == CS_OK || !cs_starts_with(cs_last_error(), own_place))
        return status;
    return cs_fail(status, "invalid JSON: %s; each line must be one whole record",
                   cs_last_error() + strlen(own_place));
}

static const char *type_name(const cJSON *item) {
    if (cJSON_IsArray(item))
        return "a list";
    if (cJSON_IsObject(item))
        return "an object";
    return cJSON_IsBool(item) ? "a boolean" : "a number";
}

static cs_status take_field(cs_str *field, const cJSON *json, const char *key) {
    const cJSON *item = cs_json_get(json, key);
    if (!cJSON_IsString(item))
        return cs_fail(CS_DAMAGED, "\"%s\" is %s, not a string", key, type_name(item));
    *field = cs_json_restore_nuls(item->valuestring);
    return CS_OK;
}

static cs_status refuse_keys(const cJSON *json) {
    if (cs_field(json, "messages"))
        return cs_fail(CS_UNSUPPORTED, "chat records (\"messages\") are not supported; apply the "
                                       "chat template and write \"prompt\" and \"completion\"");
    enum { LISTED_KEYS = 12 };
    CS_SCOPED(cs_text) keys = {0};
    const cJSON *member = json->child;
    for (int i = 0; member && i < LISTED_KEYS; i++, member = member->next)
        cs_text_printf(&keys, "%s\"%.60s\"%s", i ? ", " : "", member->string,
                       cJSON_IsNull(member) ? " (null)" : "");
    return cs_fail(CS_DAMAGED,
                   "a record needs \"text\", or \"prompt\" and \"completion\"; this one has %s%s",
                   keys.data ? keys.data : "no keys", member ? " and more" : "");
}

/* A JSONL record has a "prompt" and a "completion", or else a "text". */
static cs_status add_record(cs_text_chunk *self, const cJSON *json, int64_t line) {
    cs_str text, completion;
    if (cs_field(json, "prompt") && cs_field(json, "completion")) {
        CS_TRY(take_field(&text, json, "prompt"));
        CS_TRY(take_field(&completion, json, "completion"));
        if (cs_field(json, "text"))
            cs_tally_add(&self->notes[CS_TEXT_IGNORED], (cs_tally){1, line});
        return add_pair(self, text, completion, line);
    }
    if (!cs_field(json, "text"))
        return refuse_keys(json);
    CS_TRY(take_field(&text, json, "text"));
    return add_document(self, text, true, true);
}

static cs_status add_json_line(cs_text_chunk *self, cs_str text, int64_t line) {
    const char *start = text.data, *end = start + text.length;
    if (cs_starts_with(start, CS_UTF8_BOM)) /* joining files with `cat` leaves these */
        start += strlen(CS_UTF8_BOM);
    start += strspn(start, " \t");
    if (start == end)
        return CS_OK;
    if (*start == '[')
        return cs_fail(CS_UNSUPPORTED, "a JSON array, where each line must be one object; "
                                       "`jq -c '.[]'` converts an array of records");
    CS_SCOPED_JSON json = NULL;
    CS_TRY(parse_json(&json, start, end));
    return add_record(self, json, line);
}

static cs_status try_alone(cs_text_chunk *self, cs_str text, int64_t line) {
    (void)line;
    return add_document(self, text, false, false);
}

static cs_status for_each_line(cs_text_chunk *self,
                               cs_status step(cs_text_chunk *, cs_str, int64_t)) {
    int64_t line = self->first_line;
    for (size_t at = 0; at < self->text.length; line++) {
        const char *start = self->text.data + at;
        const char *newline = memchr(start, '\n', self->text.length - at);
        size_t length = newline ? (size_t)(newline - start) : self->text.length - at;
        CS_TRY(cs_blame(step(self, (cs_str){start, length}, line), "line %" PRId64, line));
        at += length + 1;
    }
    return CS_OK;
}

cs_status cs_text_chunk_encode(cs_text_chunk *chunk) {
    chunk->documents.count = chunk->pair_ids.count = chunk->pair_count = 0;
    memset(chunk->notes, 0, sizeof chunk->notes);
    if (chunk->rules->is_jsonl)
        return for_each_line(chunk, add_json_line);

    cs_status status =
        add_document(chunk, cs_str_of(&chunk->text), chunk->is_first, chunk->is_last);
    /* Tokens do not know their line, so the one at fault is found by trying each. */
    if (status == CS_DAMAGED)
        CS_TRY(for_each_line(chunk, try_alone));
    return cs_blame(status, "line %" PRId64 " or later", chunk->first_line);
}

void cs_text_chunk_free(cs_text_chunk *chunk) {
    cs_encoder_free(chunk->encoder);
    cs_text_free(&chunk->text);
    free(chunk->documents.ids);
    free(chunk->pair_ids.ids);
    free(chunk->tail.ids);
    free(chunk->pairs);
}
