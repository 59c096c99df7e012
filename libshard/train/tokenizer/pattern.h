/* Regular expressions as tokenizer.json has them. */
#ifndef CS_TOKENIZER_PATTERN_H
#define CS_TOKENIZER_PATTERN_H

#include "train/tokenizer/unicode.h"

typedef struct cs_pattern cs_pattern;

/* Syntax that Oniguruma and PCRE2 read differently is translated or refused. Free the pattern
 * even after a failure. */
cs_status cs_pattern_compile(cs_pattern **pattern, cs_str source, bool literal);
void cs_pattern_free(cs_pattern *pattern);

/* One thread's working memory, for any pattern. */
typedef struct cs_matcher cs_matcher;

cs_status cs_matcher_create(cs_matcher **matcher);
void cs_matcher_free(cs_matcher *matcher);

typedef struct {
    size_t start, end;
    bool found;
} cs_match;

/* Moves `match`, which starts zeroed, to the next one in `text`. */
cs_status cs_pattern_next(cs_match *match, cs_matcher *matcher, const cs_pattern *pattern,
                          cs_str text);

#endif
