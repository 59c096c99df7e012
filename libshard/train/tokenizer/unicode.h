/* Characters as the `tokenizers` library sees them. All text is valid UTF-8. */
#ifndef CS_TOKENIZER_UNICODE_H
#define CS_TOKENIZER_UNICODE_H

#include "train/tokenizer/tables.h"

#include <utf8proc.h>

typedef int32_t cs_char;

typedef enum { CS_NFC, CS_NFD, CS_NFKC, CS_NFKD } cs_normal_form;

/* The letters, marks and numbers of Unicode 15 and 16, which `tokenizers` knows and PCRE2 and
 * utf8proc may not. They are in order. */
typedef struct {
    cs_char first, last;
    char category[3];
} cs_char_category;

extern const cs_char_category cs_recent_chars[];
extern const size_t cs_recent_count;

static inline bool cs_starts_char(char byte) {
    return ((uint8_t)byte & 0xc0) != 0x80;
}

static inline size_t cs_char_length(char first) {
    return (size_t)utf8proc_utf8class[(uint8_t)first];
}

static inline cs_char cs_char_at(const char *text) {
    cs_char code = (uint8_t)*text;
    if (code >= 0x80)
        utf8proc_iterate((const uint8_t *)text, -1, &code);
    return code;
}

/* The start of the character that ends at `end`. */
static inline const char *cs_previous_char(const char *end) {
    while (!cs_starts_char(*--end))
        continue;
    return end;
}

static inline bool cs_is_one_char(cs_str text) {
    return text.length > 0 && cs_char_length(*text.data) == text.length;
}

/* Writes up to four bytes, and returns how many. */
size_t cs_char_write(char *out, cs_char code);

bool cs_is_space(cs_char code);
bool cs_is_word_char(cs_char code);
cs_str cs_trim_left(cs_str text);
cs_str cs_trim_right(cs_str text);

/* These append to `out`. */
cs_status cs_normalize(cs_text *out, cs_str text, cs_normal_form form);
void cs_lowercase(cs_text *out, cs_str text);
/* Gives each byte as the printable character that stands for it in a byte-level vocabulary. */
void cs_spell_bytes(cs_text *out, cs_str text);

/* Whether the form leaves a character alone, and never joins it to what comes before it. */
bool cs_is_stable(cs_char code, cs_normal_form form);
/* -1 where the lower case is several characters. */
cs_char cs_lower_char(cs_char code);

#endif
