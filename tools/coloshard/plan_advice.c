/* What `plan` says about a training run besides its figures: who can run it, what the estimate
 * assumes, and what would fit. */
#include "base/memory.h"
#include "commands.h"

#include <inttypes.h>
#include <string.h>

/* ---- What is assumed ---- */

typedef struct {
    cs_label lines[5];
    int count;
} assumptions;

/* What keeps colotrain from running the job on that mesh, or NULL. */
static const char *obstacle(const cs_estimate *estimate, cs_mesh mesh) {
    bool has_other_axes = mesh.pp > 1 || mesh.ep > 1;
    if (estimate->has_other_model)
        return has_other_axes ? "this model, nor on pp or ep" : "this model";
    return has_other_axes ? "on pp or ep" : NULL;
}

static assumptions assumptions_of(const cs_estimate *estimate) {
    assumptions list = {0};
    cs_mesh mesh = estimate->strategy.mesh;
    if (!obstacle(estimate, mesh) || estimate->certainty == CS_EXACT)
        return list;
    list.lines[list.count++] = cs_label_printf("AdamW, with the state sharded as colotrain would");
    if (estimate->certainty == CS_UNKNOWN)
        return list;
    list.lines[list.count++] = cs_label_printf(
        "activations of text alone, as transformers keeps them with fused attention");
    if (mesh.pp > 1)
        list.lines[list.count++] = cs_label_printf(
            "a 1F1B pipeline; the fullest stage is %d of 0-%d, with %" PRId64
            " micro-batch%s in flight",
            estimate->stage, mesh.pp - 1, estimate->in_flight, estimate->in_flight > 1 ? "es" : "");
    if (estimate->experts > 0)
        list.lines[list.count++] = cs_label_printf("a token visits %" PRId64 " of %" PRId64
                                                   " experts, and none is dropped",
                                                   estimate->active_experts, estimate->experts);
    if (estimate->experts > 0 && mesh.ep > 1)
        list.lines[list.count++] =
            cs_label_printf("uneven routing: the busiest rank's experts get %.3g times their share",
                            estimate->imbalance);
    return list;
}

void show_assumptions(const cs_estimate *estimate) {
    const char *what = obstacle(estimate, estimate->strategy.mesh);
    if (what)
        print_line("trainer   colotrain does not train %s; this sizes the job for another trainer",
                   what);
    assumptions list = assumptions_of(estimate);
    for (int i = 0; i < list.count; i++)
        print_line("%-9s %s", i == 0 ? "assumes" : "", list.lines[i].text);
}

void put_assumptions(cs_json_writer *json, const cs_estimate *estimate) {
    cs_json_put_bool(json, "trainable", !obstacle(estimate, estimate->strategy.mesh));
    cs_json_begin_array(json, "assumptions");
    assumptions list = assumptions_of(estimate);
    for (int i = 0; i < list.count; i++)
        cs_json_put_string(json, NULL, list.lines[i].text);
    cs_json_end_array(json);
}

/* ---- What would fit ---- */

#define PLAIN_IN_A_SHELL CS_WORD_CHARACTERS "-+=.,/:@%"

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
        CS_SCOPED(cs_text) command = command_for(remedy, parsed);
        print_line("%s", "");
        print_line("%s %s with `%s` (%s):",
                   plan->estimate.certainty == CS_UNKNOWN
                       ? "Without its unknown activations, it would fit"
                       : "It fits",
                   cs_remedy_label(remedy, kind, plan->options.device).text, remedy->flags,
                   peaks_label(remedy->peak, remedy->job_disk).text);
        print_line("  %s", command.failed ? remedy->flags : command.data);
    }
}

void put_remedies(cs_json_writer *json, const training_plan *plan, const arguments *parsed) {
    static const char *const kinds[] = {"options", "ranks", "memory"};
    cs_json_begin_array(json, "remedies");
    for (cs_remedy_kind kind = 0; kind < CS_REMEDY_COUNT; kind++) {
        const cs_remedy *remedy = &plan->estimate.remedies[kind];
        if (!remedy->flags[0])
            continue;
        CS_SCOPED(cs_text) command = command_for(remedy, parsed);
        cs_json_begin_object(json, NULL);
        cs_json_put_string(json, "kind", kinds[kind]);
        cs_json_put_string(json, "flags", remedy->flags);
        cs_json_put_string(json, "command", command.failed ? NULL : command.data);
        put_tiers(json, "peak_bytes", remedy->peak);
        cs_json_put_count(json, "job_disk_bytes", remedy->job_disk);
        cs_json_end_object(json);
    }
    cs_json_end_array(json);
}
