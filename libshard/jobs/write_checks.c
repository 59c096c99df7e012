/* What is refused, or noted, before anything is written. */
#include "jobs/write.h"

#include "base/context.h"
#include "base/staging.h"
#include "tensor/output.h"

static cs_status gather_in_one_file(cs_plan *plan, const char *path) {
    if (cs_path_is_folder(path))
        return cs_fail(CS_REFUSED, "%s is a folder, but its name asks for a single file", path);
    const char *suffix = cs_tensor_file_suffix(plan->target.is_compressed);
    if (!cs_ends_with(path, suffix))
        return cs_fail(CS_INVALID, "%s: a file that is %s must end in %s", path,
                       plan->target.is_compressed ? "compressed" : "written without --compress",
                       suffix);
    CS_FOR_EACH_ROLE (role)
        if (role != CS_WORKING && cs_catalog_has_role(&plan->target, role))
            return cs_fail(CS_INVALID, "%s: a single file has no room for %s/; name a folder", path,
                           cs_role_name(role));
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
            "%s gets no config.json, since --select or --rename has made it an excerpt", path);
}

static cs_status check_archive(cs_writing *self, const char *path,
                               const cs_write_options *options) {
    const cs_side_files *side_files = &self->plan->side_files;
    if (self->plan->target.is_compressed)
        return cs_fail(CS_INVALID,
                       "%s: h5py and h5dump could not read what --compress writes; leave it out, "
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
    }
    CS_TRY(check_ties(self));
    if (target->layout == CS_UNSHARDED && target->train.present)
        cs_note(&source->context,
                "%s gets no train state, so it cannot be resumed; distribute and --format hdf5 "
                "keep that",
                path);
    CS_TRY(cs_catalog_bytes_of(&self->report->bytes, target, self->ranks));
    return cs_staging_check_space(path, self->report->bytes + self->plan->side_files.bytes);
}
