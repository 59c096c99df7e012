/* Which tensors a plan takes, and what it calls them. */
#include "plan/plan.h"

#include "base/input_limits.h"
#include "base/memory.h"

#include <fnmatch.h>
#include <string.h>

bool cs_glob_matches(const char *glob, const char *name) {
    return strcmp(glob, name) == 0 || fnmatch(glob, name, 0) == 0;
}

static bool matches_tensor(const char *glob, const cs_catalog *catalog, const char *name) {
    const cs_pairs *ties = &catalog->ties;
    for (size_t i = 0; i < ties->keys.count; i++)
        if (strcmp(ties->values.items[i], name) == 0 && cs_glob_matches(glob, ties->keys.items[i]))
            return true;
    return cs_glob_matches(glob, name);
}

static bool any_matches(cs_strings globs, const cs_catalog *catalog, const char *name) {
    for (size_t i = 0; i < globs.count; i++)
        if (matches_tensor(globs.items[i], catalog, name))
            return true;
    return false;
}

cs_status cs_globs_check(cs_strings globs, const cs_catalog *catalog, const char *flag) {
    for (size_t g = 0; g < globs.count; g++) {
        size_t i = 0;
        while (i < catalog->count &&
               !matches_tensor(globs.items[g], catalog, catalog->tensors[i].name))
            i++;
        if (i == catalog->count)
            return cs_fail(CS_INVALID,
                           "%s \"%s\" matches no tensor; `coloshard inspect` lists them", flag,
                           globs.items[g]);
    }
    return CS_OK;
}

static cs_status check_rule(const char *rule) {
    if (!strchr(rule, '=') || rule[0] == '=')
        return cs_fail(CS_INVALID, "{rename} \"%s\" is not of the form FROM=TO", rule);
    if (cs_utf8_valid_length((cs_str){rule, strlen(rule)}) < strlen(rule))
        return cs_fail(CS_INVALID, "{rename} \"%s\" is not UTF-8", rule);
    return CS_OK;
}

typedef struct {
    cs_strings rules;
    bool *used;
    cs_text name;
} renaming;

/* Leaves the result in `self->name`. */
static cs_status rename_one(renaming *self, const char *name) {
    self->name.length = 0;
    cs_text_add(&self->name, name);
    for (size_t i = 0; i < self->rules.count && !self->name.failed; i++) {
        const char *rule = self->rules.items[i], *old = self->name.data;
        size_t length = strcspn(rule, "=");
        const char *found = memmem(old, self->name.length, rule, length);
        if (!found)
            continue;
        cs_text renamed = {0};
        cs_text_printf(&renamed, "%.*s%s%s", (int)(found - old), old, rule + length + 1,
                       found + length);
        cs_text_free(&self->name);
        self->name = renamed;
        self->used[i] = true;
    }
    CS_TRY(cs_text_status(&self->name));
    if (strcmp(self->name.data, "__metadata__") == 0 || (*name && self->name.length == 0))
        return cs_fail(CS_INVALID, "%s cannot be renamed to \"%s\"", name, self->name.data);
    return self->name.length > CS_MAX_NAME ? cs_refuse_long_name(self->name.data) : CS_OK;
}

bool cs_plan_keeps_dtype(const cs_plan *plan, const cs_tensor *stored) {
    const cs_catalog *source = &plan->source->contents.catalog;
    return any_matches(plan->options.keep_dtype, source, stored->name);
}

bool cs_plan_selects(const cs_plan *plan, size_t index) {
    const cs_catalog *source = &plan->source->contents.catalog;
    cs_strings select = plan->options.select;
    const char *name = source->tensors[index].name;
    size_t weight;
    return select.count == 0 || any_matches(select, source, name) ||
           (cs_find_scaled_weight(&weight, source, name) &&
            any_matches(select, source, source->tensors[weight].name));
}

static cs_status take_tensors(cs_plan *plan, renaming *names) {
    cs_catalog *target = &plan->target;
    for (size_t i = 0; i < plan->input->count; i++) {
        cs_tensor tensor = plan->input->tensors[i];
        if (!cs_plan_selects(plan, cs_plan_stored(plan, i).index))
            continue;
        tensor.origin = i;
        CS_TRY(rename_one(names, tensor.name));
        CS_TRY(cs_catalog_add(target, names->name.data, &tensor));
    }
    size_t twice;
    if (cs_catalog_sort(target, &twice))
        return CS_OK;
    const cs_tensor *pair = &target->tensors[twice];
    return cs_fail(CS_INVALID, "{rename} would give both %s and %s the name %s",
                   cs_plan_origin(plan, pair)->name, cs_plan_origin(plan, pair + 1)->name,
                   pair->name);
}

static cs_status take_ties(cs_plan *plan, renaming *names) {
    const cs_pairs *ties = &plan->input->ties;
    cs_catalog *target = &plan->target;
    for (size_t t = 0; t < ties->keys.count; t++) {
        for (size_t i = 0, other; i < target->count; i++) {
            if (strcmp(cs_plan_origin(plan, &target->tensors[i])->name, ties->values.items[t]) != 0)
                continue;
            CS_TRY(rename_one(names, ties->keys.items[t]));
            /* Renaming a tensor to its alias, or over it, ends the tie. */
            if (!cs_catalog_find(target, names->name.data, &other))
                CS_TRY(cs_pairs_add(&target->ties, names->name.data, target->tensors[i].name));
        }
    }
    return CS_OK;
}

static cs_status take_all(cs_plan *plan, renaming *names) {
    CS_TRY(take_tensors(plan, names));
    CS_TRY(take_ties(plan, names));
    /* A rule that matches only tensors which a transform drops is no mistake. */
    const cs_catalog *source = &plan->source->contents.catalog;
    for (size_t i = 0; plan->input != source && i < source->count; i++)
        if (cs_plan_selects(plan, i))
            CS_TRY(rename_one(names, source->tensors[i].name));
    for (size_t i = 0; i < plan->options.rename.count; i++)
        if (!names->used[i])
            return cs_fail(CS_INVALID, "{rename} \"%s\" matches no tensor",
                           plan->options.rename.items[i]);
    return CS_OK;
}

cs_status cs_plan_names(cs_plan *plan) {
    const cs_catalog *source = &plan->source->contents.catalog;
    CS_TRY(cs_globs_check(plan->options.select, source, CS_NAME_OPTIONS("{select}")));
    for (size_t i = 0; i < plan->options.rename.count; i++)
        CS_TRY(check_rule(plan->options.rename.items[i]));

    renaming names = {.rules = plan->options.rename};
    CS_TRY(CS_NEW(names.used, plan->options.rename.count));
    cs_status status = take_all(plan, &names);
    free(names.used);
    cs_text_free(&names.name);
    /* Names that the user has chosen, now or for the source, stay as they are. */
    bool is_named = source->is_excerpt || plan->options.rename.count > 0;
    plan->target.is_excerpt = is_named || plan->target.count < plan->input->count;
    return status == CS_OK && !is_named ? cs_plan_unwrap(plan) : status;
}
