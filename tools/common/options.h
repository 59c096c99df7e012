/* Tables of options: reading a command line by them, and listing them as help. */
#ifndef TOOLS_OPTIONS_H
#define TOOLS_OPTIONS_H

#include "common/values.h"

#include <stdio.h>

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
