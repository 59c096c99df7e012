/* The values of options. Each parser writes its result to `field`, whose type it names. */
#ifndef TOOLS_VALUES_H
#define TOOLS_VALUES_H

#include "base/status.h"

typedef cs_status value_parser(void *field, const char *text);

value_parser parse_text;           /* const char *: an input or an output, so given only once */
value_parser parse_off;            /* bool: for a switch that undoes another */
value_parser parse_list_item;      /* cs_strings, which grows by one */
value_parser parse_count;          /* int64_t, from 0 */
value_parser parse_positive_count; /* int64_t, from 1 */
value_parser parse_seed;           /* uint64_t */
value_parser parse_threads;        /* int */
value_parser parse_seconds;        /* double */
value_parser parse_non_negative;   /* double */
value_parser parse_positive;       /* double */
value_parser parse_size;           /* uint64_t */
value_parser parse_memory;         /* uint64_t */
value_parser parse_dtype;          /* cs_dtype */

/* "fp32", "fp16" or "bf16", as parse_dtype reads them. */
const char *dtype_word(cs_dtype dtype);

/* For a program's own parsers. */

cs_status expected(const char *what, const char *text);
/* `words` ends with NULL, and `*index` becomes the place of `text` in it. */
cs_status parse_choice(int *index, const char *text, const char *const *words);
cs_status parse_int_within(int *value, const char *text, int least, int most);
/* These return what follows the number, or NULL if there is none. */
const char *take_number(double *number, const char *text); /* finite, and not negative */
const char *take_whole(uint64_t *number, const char *text);

#endif
