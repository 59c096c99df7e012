/* Saving a model that another program trains. Its description becomes a plan without a source, and
 * its memory a shard, which is then saved like any other. */
#include "base/crc32c.h"
#include "base/input_limits.h"
#include "base/memory.h"
#include "ranks/shard/save.h"
#include "source/saved.h"
#include "torch/adam.h"

#include <math.h>
#include <string.h>

uint32_t cs_fingerprint(const void *data, size_t size) {
    return cs_crc32c(data, size);
}

static cs_status describe_tensor(cs_tensor *tensor, const cs_tensor_info *info, cs_mesh mesh) {
    if (info->shape.ndim < 0 || info->shape.ndim > CS_MAX_DIMS)
        return cs_fail(CS_UNSUPPORTED, CS_PAST_LIMIT("dimensions", CS_MAX_DIMS));
    tensor->shape = info->shape;
    tensor->is_buffer = info->is_buffer;
    CS_FOR_EACH_ROLE (role) {
        cs_dtype dtype = tensor->dtype[role] = info->dtype[role];
        if (role != CS_WORKING && dtype == CS_NO_DTYPE)
            continue;
        if (dtype >= CS_DTYPE_COUNT || !cs_role_allows(role, info->dtype[CS_WORKING], dtype))
            return cs_fail(CS_UNSUPPORTED, "its %s values cannot have that dtype",
                           cs_role_name(role));
    }
    tensor->split.section_axis = CS_TP;
    for (int d = 0; d < info->shape.ndim; d++) {
        if (info->shape.dims[d] < 0)
            return cs_fail(CS_INVALID, "a dimension is negative");
        CS_TRY(cs_split_add_token(&tensor->split, info->split[d] ? info->split[d] : "R", d));
    }
    CS_TRY(cs_split_fit_mesh(&tensor->split, mesh));
    if (!cs_split_on_bytes(&tensor->split, &tensor->shape, tensor->dtype[CS_WORKING], mesh))
        return cs_fail(CS_INVALID, "its split cuts it inside a byte");
    return CS_OK;
}

static cs_status describe_tensors(cs_catalog *catalog, const cs_local_model *model) {
    catalog->layout = CS_BY_STORAGE;
    for (size_t i = 0; i < model->tensor_count; i++) {
        const cs_tensor_info *info = &model->tensors[i].info;
        cs_tensor tensor = {.origin = i};
        CS_TRY(cs_blame(describe_tensor(&tensor, info, catalog->mesh), "%s", info->name));
        CS_TRY(cs_catalog_add(catalog, info->name, &tensor));
        cs_split for_storage = cs_split_storage(&tensor.shape, catalog->mesh);
        if (!cs_split_equal(&tensor.split, &for_storage))
            catalog->layout = CS_BY_FILE;
    }
    size_t index;
    if (!cs_catalog_sort(catalog, &index))
        return cs_fail(CS_INVALID, "two tensors are named %s", catalog->tensors[index].name);
    if (model->tie_count > CS_MAX_TIES)
        return cs_fail(CS_UNSUPPORTED, CS_PAST_LIMIT("ties", CS_MAX_TIES));
    for (size_t i = 0; i < model->tie_count; i++) {
        const cs_tie_info *tie = &model->ties[i];
        if (cs_catalog_find(catalog, tie->alias, &index) ||
            cs_pairs_get(&catalog->ties, tie->tensor) ||
            !cs_catalog_find(catalog, tie->tensor, &index))
            return cs_fail(CS_INVALID, "%s cannot be tied to %s", tie->alias, tie->tensor);
        CS_TRY(cs_pairs_add(&catalog->ties, tie->alias, tie->tensor));
    }
    return cs_catalog_check_limits(catalog);
}

static cs_status describe_training(cs_train_state *train, const cs_local_model *model) {
    cs_run_position at = model->position;
    if (at.step < 0 || at.adam_step < 0 || !isfinite(at.loss_scale) || at.loss_scale < 0)
        return cs_fail(CS_INVALID, "a step or a loss scale cannot be negative or infinite");
    train->present = at.step > 0 || model->group_count > 0;
    train->step = at.step;
    train->updates = CS_MIN(at.step, at.adam_step);
    train->adam_lead = at.adam_step - train->updates;
    train->loss_scale = at.loss_scale;
    for (size_t i = 0; i < model->group_count; i++) {
        const cs_adam_group *group = &model->groups[i];
        cs_adam_take_number(&train->adam, CS_CURRENT_LR, group->lr);
        cs_adam_take_number(&train->adam, CS_PEAK_LR, group->peak_lr);
        cs_adam_take_number(&train->adam, CS_BETA1, group->beta1);
        cs_adam_take_number(&train->adam, CS_BETA2, group->beta2);
        cs_adam_take_number(&train->adam, CS_EPS, group->eps);
        cs_adam_take_number(&train->adam, CS_WEIGHT_DECAY, group->weight_decay);
    }
    return CS_OK;
}

/* The texts become files in memory, which rank 0 then copies as it would any side files. */
static cs_status add_side_files(cs_plan *plan, cs_unpacked *texts, const cs_local_model *model) {
    const struct {
        const char *name, *text;
    } files[] = {{CS_CONFIG_NAME, model->config},
                 {"generation_config.json", model->generation_config},
                 {CS_STATE_NAME, model->state ? model->state : "{}"}};
    for (size_t i = 0; i < CS_LENGTH(files); i++) {
        if (!files[i].text)
            continue;
        size_t size = strlen(files[i].text);
        if (size > CS_MAX_JSON_FILE)
            return cs_fail(CS_UNSUPPORTED, "%s may take at most %s", files[i].name,
                           cs_size_label(CS_MAX_JSON_FILE).text);
        CS_TRY(cs_unpacked_add(texts, files[i].name, size));
        CS_TRY(cs_unpacked_append(texts, files[i].text, size));
        CS_TRY(cs_names_add(&plan->target.side_files, files[i].name));
    }
    return cs_unpacked_list(&plan->side_files, texts);
}

static cs_status make_plan(cs_shard *shard, cs_unpacked *texts, const cs_local_model *model) {
    CS_TRY(CS_NEW(shard->plan, 1));
    cs_catalog *target = &shard->plan->target;
    cs_catalog_init(target);
    shard->plan->access = (cs_output_access){ACCESSPERMS, ACCESSPERMS};
    cs_mesh mesh = model->mesh;
    CS_TRY(cs_mesh_check(mesh));
    CS_TRY(cs_mesh_check_job(mesh, shard->group->size));
    target->mesh = (cs_mesh){mesh.dp, mesh.tp, CS_MAX(mesh.pp, 1), CS_MAX(mesh.ep, 1)};
    CS_TRY(cs_pairs_add(&target->metadata, "format", "pt"));
    CS_TRY(describe_tensors(target, model));
    CS_TRY(describe_training(&target->train, model));
    return add_side_files(shard->plan, texts, model);
}

/* Each rank works out the manifest for itself, so all must start from one catalog. */
static cs_status check_same_catalog(const cs_shard *shard) {
    cs_memo own = {.digests = true};
    cs_catalog_remember(&shard->plan->target, &own);
    uint64_t first = own.digest;
    CS_TRY(cs_group_broadcast(shard->group, &first, sizeof first, 0));
    return cs_group_agree(
        shard->group,
        first == own.digest
            ? CS_OK
            : cs_fail(CS_INVALID, "its tensors, step or Adam's settings differ from rank 0's"));
}

static cs_status check_replacing(bool *replaces, const cs_catalog *target, const char *path,
                                 cs_replacing replacing) {
    CS_TRY(cs_path_check_writable(path));
    if (replacing == CS_REPLACE_EARLIER)
        return cs_check_progress(replaces, path, target);
    CS_TRY(cs_check_destination(path, replacing == CS_REPLACE_ANY));
    return cs_output_check_kept(path, &target->side_files, true);
}

static cs_status save_shard(cs_shard *shard, const char *path, cs_replacing replacing) {
    cs_group *group = shard->group;
    CS_TRY(check_same_catalog(shard));
    bool replaces = false;
    CS_TRY(cs_group_agree_with_root(
        group, group->rank == 0 ? check_replacing(&replaces, &shard->plan->target, path, replacing)
                                : CS_OK));
    CS_TRY(cs_group_broadcast(group, &replaces, sizeof replaces, 0));
    CS_SCOPED(cs_save) save = {0};
    CS_TRY(cs_save_begin(&save, shard, path, replaces || replacing == CS_REPLACE_ANY));
    if (replaces)
        save.if_not_finite = "the checkpoint that is there stays, unless you pass {overwrite}";
    return cs_save_complete(&save);
}

cs_status cs_save_model(cs_group *group, const cs_local_model *model, const char *path,
                        cs_replacing replacing) {
    CS_SCOPED(cs_unpacked) texts = {.mode = DEFFILEMODE};
    cs_shard shard = {
        .group = group, .budget = cs_budget_make(&group->context, 1), .borrowed = model->tensors};
    cs_status planned = make_plan(&shard, &texts, model);
    cs_status status = cs_group_agree(group, planned);
    if (planned == CS_OK && status == CS_OK)
        status = save_shard(&shard, path, replacing);
    cs_plan_free(shard.plan);
    return status;
}
