/* Choosing each tensor's split: from a layout file, the family's rules, or storage sharding. */
#include "plan/plan.h"

#include "base/context.h"
#include "base/memory.h"
#include "models/fp8.h"

#include <string.h>

/* The tensor's rule, or NULL. After a rename, the family may know it by either of its names. */
static const cs_rule *find_rule(const char **name, const cs_plan *plan, const cs_tensor *tensor) {
    const cs_rule *rule = cs_rule_match(&plan->source->model, *name = tensor->name).rule;
    if (!rule)
        rule = cs_rule_match(&plan->source->model, *name = cs_plan_origin(plan, tensor)->name).rule;
    return rule;
}

static cs_status choose_kind(cs_layout_kind *kind, const cs_plan *plan,
                             const cs_plan_options *options) {
    *kind = CS_BY_STORAGE;
    if (options->layout && strcmp(options->layout, "storage") == 0)
        return CS_OK;
    const char *name;
    for (size_t i = 0; i < plan->target.count && *kind != CS_BY_RULES; i++)
        if (find_rule(&name, plan, &plan->target.tensors[i]))
            *kind = CS_BY_RULES;
    if (*kind == CS_BY_RULES || options->mesh.tp == 1 || options->layout)
        return CS_OK;
    const char *path = plan->source->contents.path;
    if (options->require_tp)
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
        if (cs_split_check_heads(&catalog->tensors[i].split, mesh) != CS_OK)
            return cs_blame(CS_INVALID, "%s", catalog->tensors[i].name);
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
        tensor->split = cs_split_replicated();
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
        tensor->split = cs_split_replicated();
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
        CS_TRY(cs_rule_split(&tensor->split, &plan->source->model, rule, name, &tensor->shape,
                             target->mesh.tp));
    }
    if (unknown > 0 && target->mesh.tp > 1)
        cs_note(&plan->source->context,
                "%zu tensors that the %s rules do not know, such as %s, are replicated over tp",
                unknown, target->family, example);
    return CS_OK;
}

static cs_status lay_out(cs_plan *plan, const cs_plan_options *options, bool *overridden) {
    cs_catalog *target = &plan->target;
    cs_layout_kind kind;
    CS_TRY(choose_kind(&kind, plan, options));
    bool has_file = options->layout && strcmp(options->layout, "storage") != 0;
    target->layout = has_file ? CS_BY_FILE : kind;
    if (!options->layout && plan->source->contents.catalog.layout == CS_BY_FILE)
        cs_note(&plan->source->context,
                "the source's custom layout is not carried over; pass {layout} to keep it");

    for (size_t i = 0; i < target->count; i++)
        target->tensors[i].split = cs_split_storage(&target->tensors[i].shape);
    if (has_file)
        CS_TRY(cs_layout_file_apply(target, overridden, options->layout));
    CS_TRY(replicate_scales(plan, overridden));
    if (kind == CS_BY_RULES)
        CS_TRY(apply_rules(plan, overridden));
    if (check_heads(target, target->mesh) != CS_OK)
        return refuse_mesh(plan);
    return check_bytes(plan, overridden);
}

cs_status cs_plan_layout(cs_plan *plan, const cs_plan_options *options) {
    CS_TRY(cs_mesh_check(options->mesh));
    plan->target.mesh = options->mesh;
    bool *overridden;
    CS_TRY(CS_NEW(overridden, plan->target.count));
    cs_status status = lay_out(plan, options, overridden);
    free(overridden);
    return status;
}
