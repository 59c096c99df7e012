#include "source/checkpoint.h"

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
