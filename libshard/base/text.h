/* Strings: a growing buffer, a list, comparisons, and numbers as people read them. */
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

/* `words` ends in NULL. A `word` that is NULL is not among them. */
bool cs_is_among(const char *word, const char *const *words);
bool cs_starts_with(const char *text, const char *prefix);
bool cs_ends_with(const char *text, const char *suffix);
/* What follows the last dot of a tensor's name: "weight". */
const char *cs_leaf_name(const char *name);
/* Like strcmp, but runs of digits compare by length first: "expert.2" precedes "expert.10". */
int cs_compare_names(const char *a, const char *b);

/* A longer text is cut short. */
cs_label cs_label_printf(const char *format, ...) CS_PRINTF(1, 2);
cs_label cs_size_label(uint64_t bytes);         /* "13.3 GB" */
cs_label cs_count_label(uint64_t count);        /* "6,658,473,984" */
cs_label cs_shape_label(const cs_shape *shape); /* "[768, 2304]" */

#endif
