/* Showing what would fit, as commands to paste. */
#include "plan.h"

#include <string.h>

#define PLAIN_IN_A_SHELL "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-+=.,/:@%"

static void add_word(cs_text *line, const char *word) {
    bool is_plain = word[strspn(word, PLAIN_IN_A_SHELL)] == '\0';
    cs_text_add(line, is_plain ? " " : " '");
    for (; *word; word++)
        cs_text_append(line, *word == '\'' ? "'\\''" : word, *word == '\'' ? 4 : 1);
    cs_text_add(line, is_plain ? "" : "'");
}

/* Whether `word` is an option that `flags` gives a value to. */
static bool is_replaced(const char *word, const char *flags) {
    return cs_starts_with(word, "--") &&
           strstr(flags, cs_label_printf("%.*s ", (int)strcspn(word, "="), word).text);
}

/* The user's own command, with the remedy's flags in place of those that they replace. */
static cs_text command_for(const cs_remedy *remedy, const arguments *parsed) {
    int ranks = cs_mesh_size(remedy->strategy.mesh), gpus = parsed->training.gpus;
    cs_label flags = gpus > 0 && gpus != ranks
                         ? cs_label_printf("--gpus %d %s", ranks, remedy->flags)
                         : cs_label_printf("%s", remedy->flags);
    cs_text line = {0};
    cs_text_add(&line, "coloshard plan");
    char *const *word = parsed->words;
    for (; *word && strcmp(*word, "--") != 0; word++) {
        if (is_replaced(*word, flags.text))
            word += !strchr(*word, '=');
        else if (strcmp(*word, "--json") != 0)
            add_word(&line, *word);
    }
    cs_text_printf(&line, " %s", flags.text);
    for (; *word; word++)
        add_word(&line, *word);
    return line;
}

void show_remedies(const training_plan *plan, const arguments *parsed) {
    for (cs_remedy_kind kind = 0; kind < CS_REMEDY_COUNT; kind++) {
        const cs_remedy *remedy = &plan->estimate.remedies[kind];
        if (!remedy->flags[0])
            continue;
        cs_text command = command_for(remedy, parsed);
        print_line("%s", "");
        print_line("%s %s with `%s` (%s):",
                   plan->estimate.certainty == CS_UNKNOWN
                       ? "Without its unknown activations, it would fit"
                       : "It fits",
                   cs_remedy_label(remedy, kind, plan->options.device).text, remedy->flags,
                   tiers_label(remedy->peak).text);
        print_line("  %s", command.failed ? remedy->flags : command.data);
        cs_text_free(&command);
    }
}

void put_remedies(cs_json_writer *json, const training_plan *plan, const arguments *parsed) {
    static const char *const kinds[] = {"options", "ranks", "memory"};
    cs_json_begin_array(json, "remedies");
    for (cs_remedy_kind kind = 0; kind < CS_REMEDY_COUNT; kind++) {
        const cs_remedy *remedy = &plan->estimate.remedies[kind];
        if (!remedy->flags[0])
            continue;
        cs_text command = command_for(remedy, parsed);
        cs_json_begin_object(json, NULL);
        cs_json_put_string(json, "kind", kinds[kind]);
        cs_json_put_string(json, "flags", remedy->flags);
        cs_json_put_string(json, "command", command.failed ? NULL : command.data);
        put_tiers(json, "peak_bytes", remedy->peak);
        cs_json_end_object(json);
        cs_text_free(&command);
    }
    cs_json_end_array(json);
}
