/* Which side files an output gets, and who may read it. */
#include "plan/plan.h"

#include "base/context.h"
#include "base/memory.h"
#include "source/output.h"
#include "source/side_checks.h"

#include <fnmatch.h>
#include <string.h>

typedef struct {
    cs_plan *plan;
    cs_strings include;
    bool *is_used; /* by glob */
} choice;

static size_t count_slashes(const char *text) {
    size_t count = 0;
    for (; *text; text++)
        count += *text == '/';
    return count;
}

/* A glob that matches a folder takes all in it that is not hidden. Weights, which may be the
 * source's own, are taken from the top only by their exact name. */
static bool is_included(const choice *self, const char *name) {
    bool is_found = false;
    for (size_t i = 0; i < self->include.count && cs_is_side_file_name(name); i++) {
        const char *glob = self->include.items[i];
        bool needs_name = !strchr(name, '/') && cs_format_claims(name);
        bool hides = strstr(name, "/.") && !strstr(glob, "/.");
        if (strcmp(glob, name) == 0 ||
            (!needs_name && !hides &&
             fnmatch(glob, name, FNM_PATHNAME | FNM_PERIOD | FNM_LEADING_DIR) == 0))
            is_found = self->is_used[i] = true;
    }
    return is_found;
}

/* A folder may hold a data set, so it is listed only if something in it can travel. */
static bool is_worth_listing(const choice *self, const char *name) {
    for (size_t i = 0; i < self->include.count; i++)
        if (count_slashes(self->include.items[i]) > count_slashes(name) ||
            fnmatch(self->include.items[i], name, FNM_PATHNAME | FNM_PERIOD | FNM_LEADING_DIR) == 0)
            return true;
    const cs_names *names = &self->plan->side_files.names;
    for (size_t i = 0; i < names->count; i++)
        if (cs_path_within(names->items[i], name))
            return true;
    return false;
}

/* The readers speak of the weights that they pass over, and the rest is git's or the Hub's. */
static bool goes_without_saying(const char *name) {
    return (!strchr(name, '/') && cs_format_claims(name)) || cs_starts_with(name, ".git") ||
           cs_role_parse(name) != CS_ROLE_COUNT || strcmp(name, ".cache") == 0 ||
           strcmp(name, ".metadata") == 0;
}

static cs_status sift_folder(const choice *self, const char *root, const char *prefix);

static cs_status sift_entry(const choice *self, const char *root, const char *name) {
    cs_plan *plan = self->plan;
    cs_path path, prefix;
    CS_TRY(cs_path_join(&path, root, name));
    bool is_folder = cs_path_is_folder(path.text);
    if (is_folder && cs_role_parse(name) == CS_ROLE_COUNT && is_worth_listing(self, name)) {
        CS_TRY(cs_path_printf(&prefix, "%s/", name));
        return sift_folder(self, root, prefix.text);
    }
    if (!is_folder && is_included(self, name))
        return cs_side_files_put(&plan->side_files, name, path.text);
    bool has_weights = strcmp(path.text, plan->source->contents.path) == 0;
    if (has_weights || goes_without_saying(name) || cs_side_files_find(&plan->side_files, name))
        return CS_OK;
    return cs_names_add(&plan->left_out, path.text);
}

static cs_status sift_folder(const choice *self, const char *root, const char *prefix) {
    cs_path folder, name;
    cs_names entries;
    CS_TRY(cs_path_join(&folder, root, prefix));
    cs_status status = cs_folder_list(&entries, folder.text);
    for (size_t i = 0; status == CS_OK && i < entries.count; i++)
        if ((status = cs_path_printf(&name, "%s%s", prefix, entries.items[i])) == CS_OK)
            status = sift_entry(self, root, name.text);
    cs_names_free(&entries);
    return status;
}

/* A checkpoint keeps all the files that it was written with. A merge makes the folder that people
 * publish, and so takes only the model's own. */
static cs_status take_sources_files(const choice *self, bool only_own) {
    cs_plan *plan = self->plan;
    const cs_side_files *files = &plan->source->side_files;
    const cs_contents *contents = &plan->source->contents;
    only_own &= contents->catalog.side_files.count > 0;
    cs_names own = {0};
    cs_status status = only_own ? cs_model_files_choose(&own, files) : CS_OK;
    for (size_t i = 0; status == CS_OK && i < files->names.count; i++) {
        const char *name = files->names.items[i];
        if (is_included(self, name) || !only_own || cs_sorted_names_contain(&own, name))
            status = cs_side_files_put(&plan->side_files, name, files->paths.items[i]);
        else if (contents->holds_side_files)
            status = cs_names_add(&plan->left_out, name);
    }
    cs_names_free(&own);
    return status;
}

static cs_status choose(const choice *self, cs_goal goal) {
    const cs_checkpoint *source = self->plan->source;
    const cs_contents *contents = &source->contents;
    CS_TRY(take_sources_files(self, goal == CS_MERGE));
    if (source->base)
        CS_TRY(sift_folder(self, source->base, ""));
    bool is_lone_config = source->init.enabled && !cs_path_is_folder(contents->path);
    if (contents->side_folder && (!is_lone_config || self->include.count > 0))
        CS_TRY(sift_folder(self, contents->side_folder, ""));
    for (size_t i = 0; i < self->include.count; i++)
        if (!self->is_used[i])
            return cs_fail(CS_INVALID,
                           "{include} %s matches no file that can travel; give its path from the "
                           "model's folder",
                           self->include.items[i]);
    return CS_OK;
}

/* The safetensors library makes every file private, whatever its user wants. So weights count as
 * private only as far as the files beside them are too. */
static mode_t access_to_weights(const cs_checkpoint *source) {
    const cs_store *store = source->contents.store;
    mode_t access = 0;
    for (size_t i = 0; store && i < store->file_count; i++)
        access |= store->files[i].file.opened.mode;
    for (size_t i = 0; !source->contents.holds_side_files && i < source->side_files.paths.count;
         i++)
        access |= cs_path_mode(source->side_files.paths.items[i]);
    return access ? access : ACCESSPERMS;
}

cs_status cs_plan_side_files(cs_plan *plan, const cs_plan_options *options) {
    const cs_checkpoint *source = plan->source;
    choice self = {plan, options->include, NULL};
    CS_TRY(CS_NEW(self.is_used, self.include.count));
    cs_status status = choose(&self, options->goal);
    free(self.is_used);
    CS_TRY(status);
    const char *path = source->contents.path;
    plan->access = (cs_output_access){cs_path_is_folder(path) ? cs_path_mode(path) : ACCESSPERMS,
                                      access_to_weights(source)};
    return CS_OK;
}

/* Loaders make do without most of these files, and then give another model. Without its config a
 * folder does not load at all, so that is how to get the bare weights. */
static bool is_needed(const char *name) {
    cs_file_kind kind = cs_file_kind_of(name);
    return (kind == CS_SETTINGS_FILE || kind == CS_WEIGHTS_FILE) &&
           strcmp(name, CS_CONFIG_NAME) != 0;
}

cs_status cs_plan_check_side_files(const cs_plan *plan) {
    const cs_checkpoint *source = plan->source;
    const cs_names *listed = &source->contents.catalog.side_files;
    for (size_t i = 0; !source->base && i < listed->count; i++)
        if (is_needed(listed->items[i]) &&
            !cs_side_files_find(&source->side_files, listed->items[i]))
            return cs_fail(CS_DAMAGED,
                           "%s/%s: this side file has gone missing; copy it from the original "
                           "model, or give coloshard the files to use with {base}",
                           source->contents.path, listed->items[i]);
    return cs_side_files_check(&plan->side_files, source, NULL);
}

cs_status cs_plan_check_apart(const cs_plan *plan, const char *path) {
    for (size_t i = 0; i < plan->side_files.paths.count; i++)
        CS_TRY(cs_check_apart(path, plan->side_files.paths.items[i]));
    /* Inside an output folder, a layout file is kept like any other file of the user's. */
    return cs_path_is_folder(path) ? CS_OK : cs_check_apart(path, plan->layout_file);
}

cs_status cs_plan_check_replacing(const cs_plan *plan, const char *path) {
    if (!plan->source || !cs_path_is_folder(path))
        return CS_OK;
    cs_path config;
    CS_TRY(cs_path_join(&config, path, CS_CONFIG_NAME));
    /* Whoever put a config beside these weights before may have no other copy of it. */
    if (!cs_names_contain(&plan->target.side_files, CS_CONFIG_NAME) && cs_path_exists(config.text))
        return cs_fail(CS_REFUSED,
                       "%s would lose its config.json and tokenizer, since %s has none to replace "
                       "them; give a folder that has them with {base}, or name a new folder",
                       path, plan->source->contents.path);
    return cs_output_check_kept(path, &plan->side_files.names, plan->target.layout != CS_UNSHARDED);
}

cs_status cs_plan_write_side_files(cs_plan *plan, const char *folder, bool has_manifest) {
    CS_TRY(cs_side_files_write(&plan->side_files, folder, plan->dtype, plan->config_edits));
    return has_manifest ? cs_side_files_record(&plan->target, folder) : CS_OK;
}

void cs_plan_note_left_out(const cs_plan *plan) {
    const cs_names *paths = &plan->left_out;
    cs_text list = {0};
    for (size_t i = 0; i < paths->count; i++) {
        cs_text_printf(&list, "%s%s", list.length > 0 ? ", " : "", paths->items[i]);
        if (list.failed || (i + 1 < paths->count && list.length < CS_MESSAGE_SIZE / 2))
            continue;
        cs_note(&plan->source->context,
                "not copying what is not the model's own ({include} adds it): %s", list.data);
        list.length = 0;
    }
    cs_text_free(&list);
}
