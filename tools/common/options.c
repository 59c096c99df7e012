#include "common/options.h"

#include "base/memory.h"
#include "base/text.h"
#include "tensor/catalog.h"

#include <string.h>

#define FIELD(member) offsetof(common_arguments, member)

const option common_options[] = {
    {"--json", NULL, ANY, NULL, FIELD(json), "print the result as JSON"},
    {"--quiet", NULL, ANY, NULL, FIELD(quiet), "no progress, notes or reports of success"},
    {"--threads", "N", ANY, parse_threads, FIELD(context.threads),
     "worker threads (default: the cores, from 4 to 16)"},
    {"--max-memory", "SIZE", ANY, parse_memory, FIELD(context.max_memory),
     "memory for data in flight (default 128MiB, least 16MiB)"},
    {"--timeout", "SECONDS", ANY, parse_seconds, FIELD(context.timeout),
     "give up after this long without progress (default 600)"},
    {"--help", NULL, ANY, NULL, FIELD(help), "show this text"},
    {0},
};

common_arguments common_defaults(char *const *words) {
    common_arguments defaults = {.context.timeout = CS_DEFAULT_TIMEOUT};
    for (; *words; words++)
        defaults.json |= strcmp(*words, "--json") == 0;
    return defaults;
}

/* `*offset` is that of the option's field in the program's arguments. */
static const option *find_option(size_t *offset, const grammar *syntax, const char *word) {
    static const char *const short_forms[][2] = {
        {"-o", "--output"}, {"-q", "--quiet"}, {"-h", "--help"}};
    for (size_t i = 0; i < CS_LENGTH(short_forms); i++)
        if (strcmp(word, short_forms[i][0]) == 0)
            word = short_forms[i][1];
    size_t length = strcspn(word, "=");
    for (const option_group *group = syntax->groups; group->table; group++) {
        for (const option *entry = group->table; entry->name; entry++) {
            if ((group->commands & entry->commands & syntax->command) &&
                strlen(entry->name) == length && strncmp(word, entry->name, length) == 0) {
                *offset = group->offset + entry->field;
                return entry;
            }
        }
    }
    return NULL;
}

/* A later setting replaces an earlier one, as scripts expect. But two inputs or outputs are more
 * likely both meant, and dropping one would go unnoticed. `paths` has those given so far. */
static cs_status check_given_once(cs_pairs *paths, const char *name, const char *value) {
    const char *earlier = cs_pairs_get(paths, name);
    if (earlier && strcmp(earlier, value) != 0)
        return cs_fail(CS_INVALID, "%s is given twice, as %s and as %s, and takes only one", name,
                       earlier, value);
    return cs_pairs_add(paths, name, value);
}

/* Leaves `*words` at the option's last word. */
static cs_status parse_option(void *parsed, cs_pairs *paths, const grammar *syntax,
                              char *const **words) {
    const char *word = **words, *equals = strchr(word, '=');
    size_t offset;
    const option *found = find_option(&offset, syntax, word);
    if (!found)
        return cs_fail(CS_INVALID, "%s is not an option of this command", word);
    void *field = (char *)parsed + offset;
    if (!found->value) {
        *(bool *)field = true;
        if (equals)
            return cs_fail(CS_INVALID, "%s takes no value", found->name);
        return found->parse ? found->parse(field, "") : CS_OK;
    }
    const char *value = equals ? equals + 1 : (*words)[1];
    if (!value || (!equals && cs_starts_with(value, "--")))
        return cs_fail(CS_INVALID, "%s needs a value: %s %s", word, found->name, found->value);
    *words += !equals;
    if (found->parse == parse_text)
        CS_TRY(check_given_once(paths, found->name, value));
    cs_status status = found->parse(field, value);
    return cs_blame(status, "%s", found->name);
}

cs_status refuse_operand(const char *word) {
    return cs_fail(CS_INVALID, "one argument too many: %s", word);
}

static cs_status parse_words(void *parsed, cs_pairs *paths, const grammar *syntax,
                             char *const *words) {
    for (bool options_ended = false; *words; words++) {
        if (!options_ended && strcmp(*words, "--") == 0)
            options_ended = true;
        else if (!options_ended && **words == '-')
            CS_TRY(parse_option(parsed, paths, syntax, &words));
        else if (syntax->take_operand)
            CS_TRY(syntax->take_operand(parsed, syntax->command, *words));
        else
            return refuse_operand(*words);
    }
    return CS_OK;
}

cs_status parse_options(void *parsed, const grammar *syntax, char *const *words) {
    cs_pairs paths = {0};
    cs_status status = parse_words(parsed, &paths, syntax, words);
    cs_pairs_free(&paths);
    return status;
}

bool gives_any_option(const grammar *syntax, char *const *words) {
    size_t offset;
    for (; *words && strcmp(*words, "--") != 0; words++)
        if (find_option(&offset, syntax, *words))
            return true;
    return false;
}

void print_options(FILE *stream, const grammar *syntax) {
    size_t offset;
    for (const option_group *group = syntax->groups; group->table; group++)
        for (const option *entry = group->table; entry->name; entry++)
            if (find_option(&offset, syntax, entry->name) == entry)
                fprintf(
                    stream, "  %-22s %s\n",
                    cs_label_printf("%s %s", entry->name, entry->value ? entry->value : "").text,
                    entry->help);
}
