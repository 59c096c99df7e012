/* Choosing each tensor's split: from a layout file, the family's rules, or storage sharding. */
#include "plan/plan.h"

#include "base/context.h"
#include "base/memory.h"
#include "storage/file.h"
#include "storage/staging.h"

#include <string.h>

/* ---- Layout files: a JSON object from name patterns to splits ---- */

/* The entry that matches a tensor best so far. */
typedef struct {
    const cJSON *entry;
    size_t weight;
} choice;

/* Of the patterns that match a tensor, its own name wins, then the one with the most literal
 * characters, then the later one. */
static cs_status match_pattern(choice *choices, const cs_catalog *catalog, const cJSON *entry) {
    const char *pattern = entry->string;
    size_t index, weight = 0;
    if (cs_catalog_find(catalog, pattern, &index)) {
        choices[index] = (choice){entry, SIZE_MAX};
        return CS_OK;
    }
    for (const char *at = pattern; *at; at++)
        weight += !strchr("*?", *at);
    bool matched = false;
    for (size_t i = 0; i < catalog->count; i++) {
        if (!cs_glob_matches(pattern, catalog->tensors[i].name))
            continue;
        matched = true;
        if (weight >= choices[i].weight)
            choices[i] = (choice){entry, weight};
    }
    return matched ? CS_OK : cs_fail(CS_INVALID, "\"%s\" matches no tensor", pattern);
}

static cs_status apply(cs_catalog *catalog, bool *overridden, const cJSON *root, choice *choices) {
    for (const cJSON *entry = root->child; entry; entry = entry->next)
        CS_TRY(match_pattern(choices, catalog, entry));
    for (size_t i = 0; i < catalog->count; i++) {
        cs_tensor *tensor = &catalog->tensors[i];
        const cJSON *entry = choices[i].entry;
        overridden[i] = entry != NULL;
        if (entry)
            CS_TRY(cs_blame(cs_split_from_json(&tensor->split, entry, &tensor->shape),
                            "\"%s\" for %s", entry->string, tensor->name));
    }
    return CS_OK;
}

/* Sets the split, and `overridden[i]`, of each tensor that the file has a pattern for. */
static cs_status apply_file(cs_catalog *catalog, bool *overridden, const char *path) {
    if (!cs_path_exists(path))
        return cs_fail(CS_INVALID, "{layout} %s: no such file; give a layout file, or storage",
                       path);
    CS_SCOPED_JSON root = NULL;
    cs_status status = cs_json_load_object(&root, path);
    if (status != CS_OK)
        return status == CS_DAMAGED ? CS_INVALID : status;
    choice *choices;
    CS_TRY(CS_NEW(choices, catalog->count));
    status = apply(catalog, overridden, root, choices);
    free(choices);
    return cs_blame(status, "%s", path);
}

static cs_status publish(cs_staging *staging, const cs_text *text) {
    const char *member = "layout";
    cs_path path;
    CS_TRY(cs_path_join(&path, staging->folder.text, member));
    CS_TRY(cs_file_save(path.text, text));
    return cs_staging_commit_file(staging, member);
}

cs_status cs_plan_write_layout(const cs_plan *plan, const char *path, bool overwrite) {
    if (cs_path_is_folder(path))
        return cs_fail(CS_REFUSED, "%s is a folder; name a file for the layout", path);
    CS_TRY(cs_checkpoint_check_output(plan->source, path, overwrite));
    CS_TRY(cs_plan_check_apart(plan, path));
    cs_json_writer json = {.line_depth = 1};
    cs_json_begin_object(&json, NULL);
    for (size_t i = 0; i < plan->target.count; i++) {
        const cs_tensor *tensor = &plan->target.tensors[i];
        /* An entry without "on" would be placed by the rules when it is read. */
        (cs_mesh_has_pp_or_ep(plan->target.mesh) ? cs_split_to_json_with_on : cs_split_to_json)(
            &json, tensor->name, &tensor->split, tensor->shape.ndim);
    }
    cs_json_end_object(&json);

    cs_staging staging;
    cs_status status = cs_staging_begin(&staging, path, overwrite, cs_staging_new_job());
    if (status == CS_OK)
        status = publish(&staging, &json.text);
    cs_staging_end(&staging);
    cs_text_free(&json.text);
    return status;
}

/* ---- Rules ---- */

/* The tensor's rule, or NULL. After a rename, the family may know it by either of its names. */
static const cs_rule *find_rule(const char **name, const cs_plan *plan, const cs_tensor *tensor) {
    const cs_rule *rule = cs_rule_match(&plan->source->model, *name = tensor->name).rule;
    if (!rule)
        rule = cs_rule_match(&plan->source->model, *name = cs_plan_origin(plan, tensor)->name).rule;
    return rule;
}

static cs_status choose_kind(cs_layout_kind *kind, const cs_plan *plan) {
    *kind = CS_BY_STORAGE;
    if (plan->options.layout && strcmp(plan->options.layout, "storage") == 0)
        return CS_OK;
    const char *name;
    for (size_t i = 0; i < plan->target.count && *kind != CS_BY_RULES; i++)
        if (find_rule(&name, plan, &plan->target.tensors[i]))
            *kind = CS_BY_RULES;
    if (*kind == CS_BY_RULES || plan->options.layout)
        return CS_OK;
    const char *path = plan->source->contents.path;
    if (cs_mesh_has_pp_or_ep(plan->options.mesh))
        return cs_fail(CS_INVALID,
                       "%s: the layers and experts of this model are not known, so they cannot be "
                       "placed on %s; place them with {layout} FILE, or split for storage only "
                       "with {layout} storage",
                       path, cs_mesh_label(plan->options.mesh).text);
    if (plan->options.mesh.tp == 1)
        return CS_OK;
    if (plan->options.require_tp)
        return cs_fail(CS_INVALID,
                       "%s: no tensor-parallel rules are known for this model; give them with "
                       "{layout} FILE, or split for storage only with {layout} storage",
                       path);
    cs_note(&plan->source->context,
            "no tensor-parallel rules are known for this model, so this is storage sharding only: "
            "dimension 0 by dp, then by tp");
    return CS_OK;
}

static cs_status check_heads(const cs_catalog *catalog, cs_mesh mesh) {
    for (size_t i = 0; i < catalog->count; i++)
        CS_TRY(cs_blame(cs_split_check_heads(&catalog->tensors[i].split, mesh), "%s",
                        catalog->tensors[i].name));
    return CS_OK;
}

static cs_status refuse_mesh(const cs_plan *plan) {
    const cs_catalog *catalog = &plan->target;
    int ranks = cs_mesh_size(catalog->mesh);
    cs_label meshes = cs_label_printf("%dx1", ranks);
    for (int tp = 2; tp <= ranks; tp++)
        if (ranks % tp == 0 && check_heads(catalog, (cs_mesh){.dp = ranks / tp, .tp = tp}) == CS_OK)
            meshes = cs_label_printf("%s, %dx%d", meshes.text, ranks / tp, tp);
    check_heads(catalog, catalog->mesh);
    return cs_fail(CS_INVALID, "%s. Meshes of %d ranks that work: %s%s", cs_last_error(), ranks,
                   meshes.text,
                   plan->training == CS_NO_TRAINING
                       ? CS_NAME_OPTIONS(". To split for storage only, pass {layout} storage")
                       : "");
}

static cs_status check_bytes(cs_plan *plan, const bool *overridden) {
    cs_catalog *target = &plan->target;
    for (size_t i = 0; i < target->count; i++) {
        cs_tensor *tensor = &target->tensors[i];
        cs_dtype dtype = tensor->dtype[CS_WORKING];
        if (cs_split_on_bytes(&tensor->split, &tensor->shape, dtype, target->mesh))
            continue;
        if (overridden[i])
            return cs_fail(CS_INVALID, "the layout would cut the %s values of %s inside a byte",
                           cs_dtype_name(dtype), tensor->name);
        cs_note(&plan->source->context, "replicating %s: its %s values cannot be cut inside a byte",
                tensor->name, cs_dtype_name(dtype));
        tensor->split = (cs_split){0};
    }
    return CS_OK;
}

/* A rank's part of an FP8 weight may start and end inside a block, so each gets all the scales. */
static cs_status replicate_scales(cs_plan *plan, bool *overridden) {
    for (size_t i = 0, weight; i < plan->target.count; i++) {
        cs_tensor *tensor = &plan->target.tensors[i];
        if (!cs_fp8_find_weight(&weight, plan->input, cs_plan_origin(plan, tensor)->name))
            continue;
        if (overridden[i] && tensor->split.count > 0)
            return cs_fail(CS_INVALID,
                           "the layout would split %s, but every rank needs the scales of an FP8 "
                           "weight; give it R in each dimension",
                           tensor->name);
        tensor->split = (cs_split){0};
        overridden[i] = true;
    }
    return CS_OK;
}

static cs_status apply_rules(cs_plan *plan, const bool *overridden) {
    cs_catalog *target = &plan->target;
    if (cs_model_check_config(&plan->source->model) != CS_OK)
        return cs_blame(CS_DAMAGED, "%s", plan->source->contents.path);
    size_t unknown = 0;
    const char *example = NULL;
    for (size_t i = 0; i < target->count; i++) {
        cs_tensor *tensor = &target->tensors[i];
        if (overridden[i])
            continue;
        const char *name;
        const cs_rule *rule = find_rule(&name, plan, tensor);
        if (!rule && unknown++ == 0)
            example = tensor->name;
        CS_TRY(cs_rule_split(&tensor->split, rule, name, &tensor->shape, target->mesh.tp));
        if (tensor->shape.ndim > 0)
            cs_split_add(&tensor->split, CS_DP, 0);
    }
    if (unknown > 0 && target->mesh.tp > 1)
        cs_note(&plan->source->context,
                "%zu tensors that the %s rules do not know, such as %s, are replicated over tp",
                unknown, target->family, example);
    return CS_OK;
}

static cs_status lay_out(cs_plan *plan, bool *overridden) {
    cs_catalog *target = &plan->target;
    cs_layout_kind kind;
    CS_TRY(choose_kind(&kind, plan));
    bool has_file = plan->options.layout && strcmp(plan->options.layout, "storage") != 0;
    target->layout = has_file ? CS_BY_FILE : kind;
    if (!plan->options.layout && plan->source->contents.catalog.layout == CS_BY_FILE)
        cs_note(&plan->source->context,
                "the source's custom layout is not carried over; pass {layout} to keep it");

    for (size_t i = 0; i < target->count; i++)
        target->tensors[i].split = cs_split_storage(&target->tensors[i].shape);
    if (has_file)
        CS_TRY(apply_file(target, overridden, plan->options.layout));
    CS_TRY(replicate_scales(plan, overridden));
    if (kind == CS_BY_RULES)
        CS_TRY(apply_rules(plan, overridden));
    for (size_t i = 0; i < target->count; i++)
        CS_TRY(cs_blame(cs_split_fit_mesh(&target->tensors[i].split, target->mesh), "%s: %s",
                        plan->options.layout, target->tensors[i].name));
    if (check_heads(target, target->mesh) != CS_OK)
        return refuse_mesh(plan);
    return check_bytes(plan, overridden);
}

cs_status cs_plan_layout(cs_plan *plan) {
    cs_mesh mesh = plan->options.mesh;
    CS_TRY(cs_mesh_check(mesh));
    plan->target.mesh = (cs_mesh){mesh.dp, mesh.tp, CS_MAX(mesh.pp, 1), CS_MAX(mesh.ep, 1)};
    bool *overridden;
    CS_TRY(CS_NEW(overridden, plan->target.count));
    cs_status status = lay_out(plan, overridden);
    free(overridden);
    return status;
}
