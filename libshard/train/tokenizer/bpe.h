/* Byte-pair encoding: the model that turns one word into ids. */
#ifndef CS_TOKENIZER_BPE_H
#define CS_TOKENIZER_BPE_H

#include "train/tokenizer/fields.h"
#include "train/tokenizer/tokenizer.h"
#include "train/tokenizer/unicode.h"

enum { CS_NO_UNKNOWN = -1, CS_UNKNOWN_NOT_IN_VOCABULARY = -2 };

typedef struct {
    cs_string_map vocabulary;
    cs_pair_map ranks; /* of the merge of two ids */
    int32_t *merged;   /* by rank, the id that a merge gives */
    size_t merge_count;
    cs_pair_map bigrams;   /* the pairs of characters that meet in some merge */
    int32_t byte_ids[256]; /* of <0x00> and so on; -1 without byte fallback */
    int32_t unknown;
    bool bytes_stand_alone; /* every byte has such a token, and none of them merges */
    bool fuse_unknown, ignore_merges;
} cs_bpe;

/* From the "model" of tokenizer.json. */
cs_status cs_bpe_read(cs_bpe *bpe, const cJSON *model);
/* From vocab.json, then merges.txt, which this changes. */
cs_status cs_bpe_read_vocabulary(cs_bpe *bpe, const cJSON *vocabulary);
cs_status cs_bpe_read_merge_lines(cs_bpe *bpe, cs_text *lines);
void cs_bpe_free(cs_bpe *bpe);

/* Whether no merge can cross between two neighbouring characters. */
bool cs_bpe_separates(const cs_bpe *bpe, cs_char left, cs_char right);

/* One thread's working memory and cache of words, for one model. */
typedef struct cs_merger cs_merger;

cs_status cs_merger_create(cs_merger **merger, const cs_bpe *bpe);
void cs_merger_free(cs_merger *merger);
cs_status cs_merge_word(cs_tokens *tokens, cs_merger *merger, cs_str word);

#endif
