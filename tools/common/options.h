/* Options: their values, reading a command line by tables of them, and listing those as help. */
#ifndef TOOLS_OPTIONS_H
#define TOOLS_OPTIONS_H

#include "base/text.h"

#include <stdio.h>

/* ---- Values (values.c). Each parser writes its result to `field`, whose type it names ---- */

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

/* ---- Mistyped words (spelling.c) ---- */

typedef struct {
    const char *typed;
    const char *name; /* the closest so far, or NULL */
    size_t distance;
} suggestion;

/* Suggests `name` if the typed word is close to this spelling of it, and closer than to the rest.
 */
void consider_spelling(suggestion *best, const char *spelling, const char *name);
/* " (did you mean --steps?)", or nothing. */
cs_label did_you_mean(const suggestion *best);

/* ---- Tables (options.c) ---- */

/* A program gives each of its commands a bit. */
#define ANY (~0)

typedef struct {
    const char *name;  /* NULL ends a table */
    const char *value; /* NULL for a switch, which sets a bool unless its parser clears it */
    int commands;
    value_parser *parse;
    size_t field; /* its offset in the struct that the table fills */
    const char *help;
} option;

/* A table, and where in a program's arguments its struct lies. */
typedef struct {
    const option *table; /* NULL ends a list of groups */
    size_t offset;
    int commands;
    size_t is_used; /* unless 0, the offset of a bool that each of its options sets */
} option_group;

typedef struct {
    const option_group *groups; /* of two options with one name, the first counts */
    int command;
    /* Takes a word that is not an option, if there is room. NULL if the command has none. */
    bool (*take_operand)(void *parsed, int command, const char *word);
} grammar;

/* `words` are the rest of main's argv, from argv[1] or later. From here on, the library's messages
 * name its options by their flags. */
cs_status parse_options(void *parsed, const grammar *syntax, char *const *words);
void print_options(FILE *stream, const grammar *syntax);

/* What every command of every program takes. */
typedef struct {
    bool help, json, quiet;
    cs_context context;
} common_arguments;

extern const option common_options[];
/* Looks ahead for --json, so that it is known even if an earlier word is wrong. */
common_arguments common_defaults(char *const *words);

#endif
