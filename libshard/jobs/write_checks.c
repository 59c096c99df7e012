/* What is refused, or noted, before anything is written. */
#include "jobs/write.h"

#include "base/context.h"
#include "models/check.h"
#include "source/output.h"
#include "storage/staging.h"
#include "storage/text_file.h"

static cs_status check_against(const cs_catalog *target, const char *config_path,
                               const char *path) {
    cJSON *config;
    cs_model model;
    CS_TRY(cs_json_load_object(&config, config_path));
    cs_model_from_config(&model, config);
    cJSON_Delete(config);
    CS_TRY(cs_model_check_prefix(target, &model, path));
    if (model.family && !model.tied && target->ties.keys.count > 0)
        return cs_fail(CS_DAMAGED, "%s: would have no %s, which config.json does not tie", path,
                       cs_catalog_tie(target, 0).alias);
    return cs_model_check(target, &model, path, NULL);
}

/* A file takes no config with it, but under a standard name it is loaded with what lies beside it.
 */
static cs_status check_new_neighbours(const cs_plan *plan, const char *path) {
    if (cs_is_model_part(path))
        return !cs_path_exists(path) || cs_is_model_part(plan->source->contents.path)
                   ? CS_OK
                   : cs_fail(CS_REFUSED,
                             "%s is one of the files that make up a model; to replace that model, "
                             "name its folder",
                             path);
    cs_path folder, config;
    CS_TRY(cs_path_parent(&folder, path));
    CS_TRY(cs_path_join(&config, folder.text, CS_CONFIG_NAME));
    if (cs_file_kind_of(cs_path_name(path)) != CS_WEIGHTS_FILE || !cs_path_exists(config.text))
        return CS_OK;
    cs_status status = check_against(&plan->target, config.text, path);
    return status == CS_OK ? CS_OK
                           : cs_fail(status,
                                     "%s. It would be loaded with %s; name a folder as the output, "
                                     "or give the file another name",
                                     cs_last_error(), config.text);
}

static cs_status gather_in_one_file(cs_plan *plan, const char *path) {
    if (cs_path_is_folder(path))
        return cs_fail(CS_REFUSED, "%s is a folder, but its name asks for a single file", path);
    const char *suffix = cs_tensor_file_suffix(plan->target.is_compressed);
    if (!cs_ends_with(path, suffix))
        return cs_fail(CS_INVALID, "%s: a file that is %s must end in %s", path,
                       plan->target.is_compressed ? "compressed"
                                                  : CS_NAME_OPTIONS("written without {compress}"),
                       suffix);
    CS_FOR_EACH_ROLE (role)
        if (role != CS_WORKING && cs_catalog_has_role(&plan->target, role))
            return cs_fail(CS_INVALID, "%s: a single file has no room for %s/; name a folder", path,
                           cs_role_name(role));
    CS_TRY(check_new_neighbours(plan, path));
    for (size_t i = 0; i < plan->target.count; i++)
        plan->target.tensors[i].file = 0;
    if (plan->side_files.names.count > 0)
        cs_note(&plan->source->context, "a single file takes no config or tokenizer with it");
    return CS_OK;
}

/* An unsharded output has only its config to say that a tensor stands for two. */
static cs_status check_ties(const cs_writing *self) {
    const cs_checkpoint *source = self->plan->source;
    const cs_catalog *target = &self->plan->target;
    for (size_t i = 0; target->layout == CS_UNSHARDED && i < target->ties.keys.count; i++) {
        cs_tie_info tie = cs_catalog_tie(target, i);
        if (self->single_file || !source->model.family)
            cs_note(&source->context, "%s is not written: it is tied to %s", tie.alias, tie.tensor);
        else if (!source->model.tied)
            return cs_fail(CS_REFUSED,
                           "%s: %s is tied to %s and stored once, but config.json does not tie "
                           "them; set its tie_word_embeddings to true",
                           source->contents.path, tie.alias, tie.tensor);
    }
    return CS_OK;
}

/* A manifest says that it is of an excerpt. A plain folder cannot, and with a config transformers
 * would load it, and make up whatever is missing. */
static void withhold_config(cs_plan *plan, const char *path) {
    const cs_catalog *target = &plan->target;
    if (!target->is_excerpt || target->layout != CS_UNSHARDED ||
        !cs_side_files_config(&plan->side_files))
        return;
    cs_side_files_remove(&plan->side_files, CS_CONFIG_NAME);
    cs_note(&plan->source->context,
            "%s gets no config.json, since {select} or {rename} has made it an excerpt", path);
}

static cs_status check_archive(cs_writing *self, const char *path,
                               const cs_write_options *options) {
    const cs_side_files *side_files = &self->plan->side_files;
    if (self->plan->target.is_compressed)
        return cs_fail(CS_INVALID,
                       "%s: h5py and h5dump could not read what {compress} writes; leave it out, "
                       "and compress the file with h5repack -f SHUF -f GZIP=1",
                       path);
    if (options->ranks.count > 0)
        return cs_fail(CS_INVALID, "%s: an HDF5 file holds whole tensors, not some ranks'", path);
    if (cs_path_is_folder(path))
        return cs_fail(CS_REFUSED, "%s is a folder, but HDF5 is a single file", path);
    CS_TRY(cs_archive_check());
    cs_status status = cs_unpacked_check_room(side_files->names.count, side_files->bytes);
    CS_TRY(cs_blame(status, "%s", path));
    cs_plan_note_left_out(self->plan);
    self->ranks = (cs_ranks){0, 1};
    cs_summary summary = cs_catalog_summary(&self->plan->target);
    CS_FOR_EACH_ROLE (role)
        self->report->bytes += summary.bytes[role];
    return cs_staging_check_space(path, self->report->bytes + 2 * side_files->bytes);
}

cs_status cs_writing_check(cs_writing *self, const char *path, const cs_write_options *options) {
    const cs_checkpoint *source = self->plan->source;
    const cs_catalog *target = &self->plan->target;
    CS_TRY(cs_checkpoint_require_values(source));
    if (!self->single_file) /* A model may be cast one file at a time. */
        CS_TRY(cs_plan_check_whole_source(self->plan));
    CS_TRY(cs_plan_check_model(self->plan));
    CS_TRY(cs_mesh_check_ranks(target->mesh, options->ranks));
    CS_TRY(cs_checkpoint_check_output(source, path, options->overwrite));
    CS_TRY(cs_plan_check_apart(self->plan, path));
    if (self->plan->adapter)
        CS_TRY(
            cs_checkpoint_check_output(self->plan->adapter->checkpoint, path, options->overwrite));
    if (!self->single_file)
        CS_TRY(cs_plan_check_side_files(self->plan));
    if (self->is_archive)
        return check_archive(self, path, options);
    CS_TRY(self->single_file ? gather_in_one_file(self->plan, path) : cs_output_check_folder(path));
    if (!self->single_file) {
        cs_plan_note_left_out(self->plan);
        withhold_config(self->plan, path);
        CS_TRY(cs_plan_check_replacing(self->plan, path));
    }
    CS_TRY(check_ties(self));
    if (target->layout == CS_UNSHARDED && target->train.present)
        cs_note(&source->context,
                "%s gets no train state, so it cannot be resumed; distribute and {format} hdf5 "
                "keep that",
                path);
    CS_TRY(cs_catalog_bytes_of(&self->report->bytes, target, self->ranks));
    return cs_staging_check_space(path, self->report->bytes + self->plan->side_files.bytes);
}
