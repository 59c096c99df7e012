#include "jobs/write_checks.h"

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

static cs_status fit_in_one_file(cs_plan *plan, const char *path) {
    CS_TRY(check_new_neighbours(plan, path));
    for (size_t i = 0; i < plan->target.count; i++)
        plan->target.tensors[i].file = 0;
    if (plan->side_files.names.count > 0)
        cs_note(&plan->source->context, "a single file takes no config or tokenizer with it");
    return CS_OK;
}

/* An output without a manifest has only its config to say that a tensor stands for two. */
static cs_status check_ties(const cs_writing *self) {
    const cs_checkpoint *source = self->plan->source;
    const cs_catalog *target = &self->plan->target;
    for (size_t i = 0; i < target->ties.keys.count; i++) {
        cs_tie_info tie = cs_catalog_tie(target, i);
        if (self->writer->side_files == CS_NO_SIDE_FILES || !source->model.family)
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
    if (!target->is_excerpt || !cs_side_files_config(&plan->side_files))
        return;
    cs_side_files_remove(&plan->side_files, CS_CONFIG_NAME);
    cs_note(&plan->source->context,
            "%s gets no config.json, since {select} or {rename} has made it an excerpt", path);
}

/* What becomes of the things that only a manifest can record. */
static cs_status do_without_manifest(const cs_writing *self, const char *path) {
    CS_TRY(check_ties(self));
    if (self->plan->target.train.present)
        cs_note(&self->plan->source->context,
                "%s gets no train state, so it cannot be resumed; distribute and {format} hdf5 "
                "keep that",
                path);
    return CS_OK;
}

static cs_status check_space(cs_writing *self, const char *path) {
    cs_catalog stored = self->plan->target;
    if (self->writer->is_one_file) {
        stored.mesh = (cs_mesh){.dp = 1, .tp = 1};
        self->ranks = (cs_ranks){0, 1};
    }
    CS_TRY(cs_catalog_bytes_of(&self->report->bytes, &stored, self->ranks));
    uint64_t copies = self->writer->side_files == CS_SIDE_FILES_INSIDE ? 2 : 1;
    return cs_staging_check_space(path,
                                  self->report->bytes + copies * self->plan->side_files.bytes);
}

cs_status cs_writing_check(cs_writing *self, const char *path, const cs_write_options *options) {
    cs_plan *plan = self->plan;
    const cs_writer *writer = self->writer;
    bool is_bare = writer->side_files == CS_NO_SIDE_FILES;
    CS_TRY(cs_checkpoint_require_values(plan->source));
    if (!is_bare) /* A model may be cast one file at a time. */
        CS_TRY(cs_plan_check_whole_source(plan));
    CS_TRY(cs_plan_check_model(plan));
    CS_TRY(cs_mesh_check_ranks(plan->target.mesh, options->ranks));
    CS_TRY(cs_checkpoint_check_output(plan->source, path, options->overwrite));
    CS_TRY(cs_plan_check_apart(plan, path));
    if (plan->adapter)
        CS_TRY(cs_checkpoint_check_output(plan->adapter->checkpoint, path, options->overwrite));
    if (!is_bare)
        CS_TRY(cs_plan_check_side_files(plan));
    if (writer->check)
        CS_TRY(writer->check(&(cs_output){&plan->target, &plan->side_files, path, options}));
    if (!writer->is_one_file)
        CS_TRY(cs_output_check_folder(path));
    if (is_bare) {
        CS_TRY(fit_in_one_file(plan, path));
    } else {
        cs_plan_note_left_out(plan);
        if (!writer->has_manifest)
            withhold_config(plan, path);
    }
    if (!writer->is_one_file)
        CS_TRY(cs_plan_check_replacing(plan, path));
    if (!writer->has_manifest)
        CS_TRY(do_without_manifest(self, path));
    return check_space(self, path);
}
