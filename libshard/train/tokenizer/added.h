/* Added tokens: strings that become one id wherever they occur, before the text is split. */
#ifndef CS_TOKENIZER_ADDED_H
#define CS_TOKENIZER_ADDED_H

#include "train/tokenizer/unicode.h"

typedef struct {
    int32_t id;
    bool left_strip, right_strip; /* it takes the white space on that side */
    bool single_word;             /* it does not match inside a word */
} cs_added_token;

/* Starts zeroed. */
typedef struct {
    cs_added_token *tokens;
    size_t count;
    cs_pair_map trie;    /* from a node and a byte to the next node; the root is 0 */
    cs_pair_map bigrams; /* the neighbouring characters in tokens, and at their edges */
    bool starts[256];
} cs_added_set;

/* The first token with a given text stays. */
cs_status cs_added_insert(cs_added_set *set, cs_str text, cs_added_token token);
void cs_added_free(cs_added_set *set);

typedef struct {
    size_t start, end; /* with the white space that the token takes */
    size_t resume;
    int32_t id;
} cs_added_match;

/* Moves `match`, which starts zeroed, to the next token in `text`: the leftmost, and then the
 * longest. Returns false if there is none. */
bool cs_added_next(cs_added_match *match, const cs_added_set *set, cs_str text);

/* Whether the same tokens are found when a text is cut between two characters. */
bool cs_added_separates(const cs_added_set *set, cs_char left, cs_char right);
bool cs_added_may_end_in(const cs_added_set *set, cs_char last);

#endif
