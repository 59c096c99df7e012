/* A stretch of a text file that one thread turns into tokens. */
#ifndef CS_DATA_TEXT_CHUNK_H
#define CS_DATA_TEXT_CHUNK_H

#include "base/text.h"
#include "train/tokenizer/tokenizer.h"

/* A prompt with its completion: `length` ids from `first`, of which the first `masked` are no
 * targets. 1 <= masked < length <= seq_len + 1. */
typedef struct {
    int64_t first, length, masked;
} cs_pair;

/* What can happen to a record that is worth a note. */
typedef enum { CS_TRUNCATED, CS_DROPPED, CS_TEXT_IGNORED, CS_RECORD_NOTE_COUNT } cs_record_note;

typedef struct {
    int64_t count, first_line;
} cs_tally;

typedef struct {
    bool is_jsonl;
    int64_t seq_len, vocab;
    cs_special_tokens specials;
} cs_text_rules;

typedef struct {
    const cs_text_rules *rules;
    cs_encoder *encoder;
    cs_tokens tail; /* scratch, for looking at the end of a text */

    cs_text text; /* whole lines of JSONL, or a part of one document */
    int64_t first_line;
    bool is_first, is_last; /* in the file */

    cs_tokens documents, pair_ids;
    cs_pair *pairs;
    size_t pair_count;
    cs_tally notes[CS_RECORD_NOTE_COUNT];
} cs_text_chunk;

/* Replaces the last group of fields. Messages give the line; the caller adds the file. */
cs_status cs_text_chunk_encode(cs_text_chunk *chunk);
void cs_text_chunk_free(cs_text_chunk *chunk);

void cs_tally_add(cs_tally *tally, cs_tally later);

#endif
