/* Text to token ids, as a model's Hugging Face tokenizer gives them. */
#ifndef CS_TOKENIZER_TOKENIZER_H
#define CS_TOKENIZER_TOKENIZER_H

#include "base/status.h"

typedef struct cs_tokenizer cs_tokenizer;

/* Starts zeroed; free `ids`. */
typedef struct {
    int32_t *ids;
    size_t count, capacity;
} cs_tokens;

cs_status cs_tokens_append(cs_tokens *tokens, const int32_t *ids, size_t count);

typedef struct {
    const int32_t *before, *after; /* what the tokenizer puts around a text */
    size_t before_count, after_count;
    int32_t end; /* the token that ends a document, or -1 if the model names none */
} cs_special_tokens;

/* From a model's folder: tokenizer.json, or vocab.json with merges.txt. A step that is not
 * implemented is refused by name. */
cs_status cs_tokenizer_open(cs_tokenizer **tokenizer, const char *folder);
void cs_tokenizer_free(cs_tokenizer *tokenizer);
cs_special_tokens cs_tokenizer_specials(const cs_tokenizer *tokenizer);

/* One thread's state for a tokenizer, which must outlive it. */
typedef struct cs_encoder cs_encoder;

/* Free it even after a failure. */
cs_status cs_encoder_create(cs_encoder **encoder, const cs_tokenizer *tokenizer);
void cs_encoder_free(cs_encoder *encoder);
/* Appends the ids of valid UTF-8, which may hold NULs, without the special tokens around them.
 * With `continues`, the text is the rest of one that was cut by cs_tokenizer_cut. */
cs_status cs_encode(cs_tokens *tokens, cs_encoder *encoder, const char *text, size_t length,
                    bool continues);
/* For a text that goes on after `length` bytes: a late place where cutting it changes none of its
 * ids, or 0 if there is none. */
size_t cs_tokenizer_cut(const cs_tokenizer *tokenizer, const char *text, size_t length);

#endif
