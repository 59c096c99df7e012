#include "source/checkpoint.h"

#include "source/output.h"
#include "storage/staging.h"

#include <stdlib.h>
#include <string.h>

void cs_close(cs_checkpoint *checkpoint) {
    if (!checkpoint)
        return;
    cs_contents *contents = &checkpoint->contents;
    cs_store_free(contents->store, NULL);
    cs_catalog_free(&contents->catalog);
    cs_names_free(&contents->absent);
    cs_unpacked_free(&contents->unpacked);
    free(contents->path);
    free(contents->side_folder);
    cs_side_files_free(&checkpoint->side_files);
    free(checkpoint->base);
    cs_hub_view_close(checkpoint->view);
    free(checkpoint);
}

const char *cs_checkpoint_format(const cs_checkpoint *checkpoint) {
    return checkpoint->contents.format;
}

const cs_catalog *cs_checkpoint_catalog(const cs_checkpoint *checkpoint) {
    return &checkpoint->contents.catalog;
}

bool cs_is_hub_folder(const cs_checkpoint *checkpoint) {
    return !checkpoint->base && strcmp(checkpoint->contents.format, "huggingface") == 0;
}

/* If every rank has rows of every matrix, then the last rank has the embedding's last rows. */
bool cs_shapes_are_confirmed(const cs_checkpoint *checkpoint) {
    const cs_contents *contents = &checkpoint->contents;
    const cs_model *model = &checkpoint->model;
    return !contents->has_inferred_shapes || (model->family && !model->quantized) ||
           (contents->splits_all_rows &&
            cs_outline_confirms_embedding(&contents->catalog, &model->outline));
}

cs_status cs_checkpoint_require_values(const cs_checkpoint *checkpoint) {
    const cs_contents *contents = &checkpoint->contents;
    if (!contents->store)
        return cs_fail(CS_UNSUPPORTED,
                       "%s: a config without weights, which can only "
                       "be planned, or given new weights with {init}",
                       contents->path);
    if (contents->absent.count == 0)
        return CS_OK;
    cs_label others = cs_label_printf(" and %zu more ranks' records", contents->absent.count - 1);
    return cs_fail(CS_DAMAGED, "%s: lacks %s%s; copy the missing ranks' files into it",
                   contents->path, contents->absent.items[0],
                   contents->absent.count > 1 ? others.text : "");
}

static cs_status check_apart(const char *output, const char *resolved_output, const char *input) {
    cs_path resolved;
    if (!input || cs_path_resolve(&resolved, input) != CS_OK)
        return CS_OK;
    if (cs_path_within(resolved.text, resolved_output))
        return cs_fail(CS_REFUSED,
                       "%s: writing there would replace the source %s; name another output", output,
                       input);
    if (cs_staging_would_clear(resolved_output, resolved.text))
        return cs_fail(CS_REFUSED,
                       "%s: writing there would clear away the source %s; rename it first", output,
                       input);
    if (cs_path_within(resolved_output, resolved.text))
        return cs_fail(CS_REFUSED, "%s: lies inside the source %s; name an output elsewhere",
                       output, input);
    return CS_OK;
}

cs_status cs_check_apart(const char *output, const char *input) {
    cs_path resolved;
    CS_TRY(cs_path_resolve(&resolved, output));
    return check_apart(output, resolved.text, input);
}

cs_status cs_check_destination(const char *path, bool overwrite) {
    CS_TRY(cs_staging_check(path, overwrite));
    return cs_path_is_folder(path) ? cs_output_check_replaceable(path) : CS_OK;
}

cs_status cs_checkpoint_check_output(const cs_checkpoint *checkpoint, const char *path,
                                     bool overwrite) {
    const cs_contents *contents = &checkpoint->contents;
    cs_path resolved;
    CS_TRY(cs_path_check_writable(path));
    CS_TRY(cs_path_resolve(&resolved, path));
    CS_TRY(check_apart(path, resolved.text, contents->path));
    CS_TRY(check_apart(path, resolved.text, checkpoint->base));
    /* The files themselves may be links to somewhere else. */
    for (size_t i = 0; contents->store && i < contents->store->file_count; i++)
        CS_TRY(check_apart(path, resolved.text, contents->store->files[i].file.path));
    for (size_t i = 0; i < checkpoint->side_files.paths.count; i++)
        CS_TRY(check_apart(path, resolved.text, checkpoint->side_files.paths.items[i]));
    return cs_check_destination(path, overwrite);
}
