/* Strings: a growing buffer, a list, comparisons, numbers as people read them, and UTF-8. */
#ifndef CS_BASE_TEXT_H
#define CS_BASE_TEXT_H

#include "base/status.h"

#define CS_WORD_CHARACTERS "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_"

/* Starts zeroed, and ends in a NUL once it holds anything. Running out of memory is remembered
 * rather than returned: ask cs_text_status before using the result. */
typedef struct {
    char *data;
    size_t length, capacity;
    bool failed;
} cs_text;

/* Makes an empty text `length` zero bytes long, as a buffer to read into. */
cs_status cs_text_allocate(cs_text *text, size_t length);
void cs_text_append(cs_text *text, const void *data, size_t length);
void cs_text_add(cs_text *text, const char *string);
void cs_text_printf(cs_text *text, const char *format, ...) CS_PRINTF(2, 3);
/* Adds a path as one word of a command that can be pasted into a shell. */
void cs_text_add_shell_path(cs_text *text, const char *path);
cs_status cs_text_status(const cs_text *text);
void cs_text_free(cs_text *text);

/* Bytes that belong to someone else. They may hold NULs, and need not end in one. */
typedef struct {
    const char *data;
    size_t length;
} cs_str;

static inline cs_str cs_str_of(const cs_text *text) {
    return (cs_str){text->data, text->length};
}

/* Owns its strings. */
typedef struct {
    char **items;
    size_t count;
} cs_names;

cs_status cs_names_add(cs_names *names, const char *name);
/* The index of `name`, or the count if it is not there. */
size_t cs_names_find(const cs_names *names, const char *name);
bool cs_names_contain(const cs_names *names, const char *name);
void cs_names_sort(cs_names *names);
/* For a list that is kept sorted. Inserting a name that is there does nothing. */
bool cs_sorted_names_contain(const cs_names *names, const char *name);
cs_status cs_sorted_names_insert(cs_names *names, const char *name);
void cs_names_free(cs_names *names);

/* A list that ends in NULL, as the functions below take. It lasts until the end of the block. */
#define CS_WORDS(...) ((const char *const[]){__VA_ARGS__, NULL})
/* A `word` that is NULL is not among them. */
bool cs_is_among(const char *word, const char *const *words);
bool cs_starts_with(const char *text, const char *prefix);
bool cs_starts_with_any(const char *text, const char *const *prefixes);
bool cs_ends_with(const char *text, const char *suffix);
bool cs_ends_with_any(const char *text, const char *const *suffixes);
/* What follows the last dot of a tensor's name: "weight". */
const char *cs_leaf_name(const char *name);
/* Like strcmp, but runs of digits compare by length first: "expert.2" precedes "expert.10". */
int cs_compare_names(const char *a, const char *b);

/* A longer text is cut short. */
cs_label cs_label_printf(const char *format, ...) CS_PRINTF(1, 2);
cs_label cs_size_label(uint64_t bytes);         /* "13.3 GB" */
cs_label cs_count_label(uint64_t count);        /* "6,658,473,984" */
cs_label cs_shape_label(const cs_shape *shape); /* "[768, 2304]" */

/* ---- UTF-8, which utf8proc decodes, and what editors add to it: a byte order mark, and CRs ----
 */

#define CS_UTF8_BOM "\xef\xbb\xbf"

/* The length of the valid UTF-8 character at `text`, or 0. `text` must end in a NUL. */
size_t cs_utf8_length(const char *text);
/* The character of that length. */
uint32_t cs_utf8_code(const char *text, size_t length);
/* Whether a terminal would act on the character, or reorder or break the line for it. */
bool cs_is_control(uint32_t code);
/* How many of these bytes come before the first invalid or incomplete character. */
size_t cs_utf8_valid_length(cs_str text);

/* Given the start of a file, fails if it is in UTF-16, and says how to convert it. */
cs_status cs_refuse_utf16(cs_str start);
/* Turns CRLF and CR into LF, in place, and returns the new length. */
size_t cs_unify_line_ends(char *text, size_t length);
/* Does both to a whole file's text, and drops its byte order mark. */
cs_status cs_text_normalize(cs_text *text);

#endif
