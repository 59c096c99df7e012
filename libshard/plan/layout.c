/* Choosing each tensor's split: from a layout file, the family's rules, or storage sharding. */
#include "plan/layout.h"

#include "base/context.h"
#include "base/memory.h"
#include "models/unsplittable.h"

#include <string.h>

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

/* The meshes that it suggests trade tp for dp. */
static cs_status refuse_mesh(const cs_plan *plan) {
    const cs_catalog *catalog = &plan->target;
    cs_mesh mesh = catalog->mesh;
    int ranks = cs_mesh_size(mesh), shared = mesh.dp * mesh.tp;
    CS_SCOPED(cs_text) meshes = {0};
    for (mesh.tp = 1; mesh.tp <= shared; mesh.tp++) {
        mesh.dp = shared / mesh.tp;
        if (shared % mesh.tp != 0 || check_heads(catalog, mesh) != CS_OK)
            continue;
        bool is_named = cs_mesh_has_pp_or_ep(mesh);
        cs_label label =
            is_named ? cs_mesh_label(mesh) : cs_label_printf("%dx%d", mesh.dp, mesh.tp);
        cs_text_printf(&meshes, "%s%s", mesh.tp == 1 ? "" : is_named ? "; " : ", ", label.text);
    }
    CS_TRY(cs_text_status(&meshes));
    check_heads(catalog, catalog->mesh);
    return cs_fail(CS_INVALID, "%s. Meshes of %d ranks that work: %s%s", cs_last_error(), ranks,
                   meshes.data,
                   plan->training == CS_NO_TRAINING
                       ? CS_NAME_OPTIONS(". To split for storage only, pass {layout} storage")
                       : "");
}

static cs_status check_bytes(cs_plan *plan, const cs_override *overrides) {
    cs_catalog *target = &plan->target;
    for (size_t i = 0; i < target->count; i++) {
        cs_tensor *tensor = &target->tensors[i];
        cs_dtype dtype = tensor->dtype[CS_WORKING];
        if (cs_split_on_bytes(&tensor->split, &tensor->shape, dtype, target->mesh))
            continue;
        if (overrides[i].has_split)
            return cs_fail(CS_INVALID, "the layout would cut the %s values of %s inside a byte",
                           cs_dtype_name(dtype), tensor->name);
        cs_note(&plan->source->context, "replicating %s: its %s values cannot be cut inside a byte",
                tensor->name, cs_dtype_name(dtype));
        /* It stays on its stage, and with its expert if a byte is not shared between two. */
        cs_split_remove(&tensor->split, CS_TP);
        cs_split_remove(&tensor->split, CS_DP);
        CS_FOR_EACH_AXIS (axis)
            if (cs_split_dim(&tensor->split, axis) != CS_NO_DIM &&
                !cs_split_on_bytes(&tensor->split, &tensor->shape, dtype, target->mesh))
                cs_split_remove(&tensor->split, axis);
    }
    return CS_OK;
}

/* Whether anything is split but the experts of a stack. */
static bool cuts_matrices(const cs_tensor *tensor) {
    CS_FOR_EACH_AXIS (axis) {
        int dim = cs_split_dim(&tensor->split, axis);
        if (dim != CS_NO_DIM && (axis != CS_EP || dim > 0))
            return true;
    }
    return false;
}

/* A rank's part of an FP8 weight may start and end inside a block, so each gets all the scales. */
static cs_status replicate_scales(cs_plan *plan, cs_override *overrides) {
    for (size_t i = 0, weight; i < plan->target.count; i++) {
        cs_tensor *tensor = &plan->target.tensors[i];
        if (!cs_fp8_find_weight(&weight, plan->input, cs_plan_origin(plan, tensor)->name))
            continue;
        if (overrides[i].has_split && cuts_matrices(tensor))
            return cs_fail(CS_INVALID,
                           "the layout would split %s, but every rank needs the scales of an FP8 "
                           "weight; give it R in each dimension",
                           tensor->name);
        if (!overrides[i].has_split)
            tensor->split = (cs_split){0};
        overrides[i].has_split = true;
    }
    return CS_OK;
}

static cs_status split_by_rules(cs_plan *plan, const cs_override *overrides, const bool *is_whole) {
    cs_catalog *target = &plan->target;
    size_t unknown = 0, whole = 0;
    const char *example = NULL, *whole_example = NULL;
    for (size_t i = 0; i < target->count; i++) {
        cs_tensor *tensor = &target->tensors[i];
        if (overrides[i].has_split)
            continue;
        const char *name;
        const cs_rule *rule = find_rule(&name, plan, tensor);
        if (is_whole[i]) {
            rule = NULL;
            whole_example = whole++ == 0 ? tensor->name : whole_example;
        } else if (!rule && unknown++ == 0) {
            example = tensor->name;
        }
        CS_TRY(cs_rule_split(&tensor->split, rule, name, &tensor->shape, target->mesh.tp));
        if (tensor->shape.ndim > 0)
            cs_split_add(&tensor->split, CS_DP, 0);
    }
    if (unknown > 0 && target->mesh.tp > 1)
        cs_note(&plan->source->context,
                "%zu tensors that the %s rules do not know, such as %s, are replicated over tp",
                unknown, target->family, example);
    if (whole > 0 && target->mesh.tp > 1)
        cs_note(&plan->source->context,
                "%zu tensors, such as %s, are replicated over tp, since their modules have packed "
                "or unknown weights that it cannot divide",
                whole, whole_example);
    return CS_OK;
}

static cs_status apply_rules(cs_plan *plan, const cs_override *overrides) {
    if (cs_model_check_config(&plan->source->model) != CS_OK)
        return cs_blame(CS_DAMAGED, "%s", plan->source->contents.path);
    bool *is_whole;
    CS_TRY(CS_NEW(is_whole, plan->target.count));
    cs_mark_unsplittable(is_whole, &plan->target, &plan->source->model);
    cs_status status = split_by_rules(plan, overrides, is_whole);
    free(is_whole);
    return status;
}

static cs_status apply_places(cs_plan *plan, const cs_override *overrides) {
    CS_TRY(cs_plan_check_places(plan));
    for (size_t i = 0; i < plan->target.count; i++)
        if (!overrides[i].has_places)
            CS_TRY(cs_plan_place(plan, &plan->target.tensors[i]));
    return CS_OK;
}

static cs_status lay_out(cs_plan *plan, cs_override *overrides) {
    cs_catalog *target = &plan->target;
    cs_layout_kind kind;
    CS_TRY(choose_kind(&kind, plan));
    bool has_file = plan->options.layout && strcmp(plan->options.layout, "storage") != 0;
    target->layout = has_file ? CS_BY_FILE : kind;
    if (!plan->options.layout && plan->source->contents.catalog.layout == CS_BY_FILE)
        cs_note(&plan->source->context, "the source's custom layout is not carried over%s",
                plan->training == CS_NO_TRAINING ? CS_NAME_OPTIONS("; pass {layout} to keep it")
                                                 : "");

    for (size_t i = 0; i < target->count; i++)
        target->tensors[i].split = cs_split_storage(&target->tensors[i].shape, target->mesh);
    if (has_file)
        CS_TRY(cs_layout_file_apply(target, overrides, plan->options.layout));
    CS_TRY(replicate_scales(plan, overrides));
    if (kind == CS_BY_RULES) {
        CS_TRY(apply_rules(plan, overrides));
        CS_TRY(apply_places(plan, overrides));
    }
    if (check_heads(target, target->mesh) != CS_OK)
        return refuse_mesh(plan);
    return check_bytes(plan, overrides);
}

/* A trainer has LoRA's factors whole on every rank of tp. */
static void lay_out_factors(cs_catalog *target) {
    target->layout = CS_BY_RULES;
    for (size_t i = 0; i < target->count; i++) {
        target->tensors[i].split = (cs_split){0};
        if (target->tensors[i].shape.ndim > 0)
            cs_split_add(&target->tensors[i].split, CS_DP, 0);
    }
}

cs_status cs_plan_layout(cs_plan *plan) {
    cs_mesh mesh = plan->options.mesh;
    CS_TRY(cs_mesh_check(mesh));
    plan->target.mesh = (cs_mesh){mesh.dp, mesh.tp, CS_MAX(mesh.pp, 1), CS_MAX(mesh.ep, 1)};
    if (plan->training != CS_NO_TRAINING && cs_catalog_is_adapter(&plan->target)) {
        lay_out_factors(&plan->target);
        return CS_OK;
    }
    cs_override *overrides;
    CS_TRY(CS_NEW(overrides, plan->target.count));
    cs_status status = lay_out(plan, overrides);
    free(overrides);
    return status;
}
