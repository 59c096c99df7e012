#include "models/check.h"
#include "source/open.h"
#include "source/side_checks.h"
#include "stream/reader.h"

/* Reads only what is here, so the time follows the files, whatever sizes a manifest claims. */
static cs_status read_everything(cs_tiling *tiling, const cs_checkpoint *checkpoint,
                                 cs_problems *problems) {
    const cs_store *store = checkpoint->contents.store;
    CS_FOR_EACH_ROLE (role) {
        for (size_t i = 0; i < store->catalog->count; i++) {
            cs_dtype dtype = store->catalog->tensors[i].dtype[role];
            if (dtype == CS_NO_DTYPE)
                continue;
            cs_range here;
            CS_TRY(cs_ref_span(&here, (cs_ref){store, i, role}));
            CS_TRY(
                cs_tiling_add(tiling, cs_item_of(i, role), here, dtype, cs_room_for(dtype, dtype)));
        }
    }
    return cs_check_tiles(store, tiling, &checkpoint->context, problems);
}

static cs_status check_parameters(const cs_checkpoint *checkpoint, cs_problems *problems) {
    const cs_contents *contents = &checkpoint->contents;
    const cs_catalog *catalog = &contents->catalog;
    /* The tensors of a file that could not be read are no news. */
    if (catalog->layout == CS_UNSHARDED && problems->count > 0)
        return CS_OK;
    if (catalog->is_excerpt) {
        cs_note(&checkpoint->context,
                "this is an excerpt, made by {select} or {rename}, and not config.json's model");
        return CS_OK;
    }
    CS_TRY(cs_model_check(catalog, &checkpoint->model, contents->path, problems));
    /* From any other format, a writer would put the names right. */
    if (!cs_is_hub_folder(checkpoint))
        return CS_OK;
    return cs_tolerate(problems,
                       cs_model_check_prefix(catalog, &checkpoint->model, contents->path));
}

static cs_status check(cs_checkpoint *checkpoint, cs_problems *problems) {
    cs_contents *contents = &checkpoint->contents;
    CS_TRY(check_parameters(checkpoint, problems));
    for (size_t i = 0; i < contents->absent.count; i++)
        cs_tolerate(problems, cs_fail(CS_DAMAGED,
                                      "%s/%s: the file is missing; copy that rank's files here, or "
                                      "check the others with {ranks}",
                                      contents->path, contents->absent.items[i]));
    CS_TRY(cs_side_files_check(&checkpoint->side_files, checkpoint, problems));
    if (contents->store->ops->audit)
        CS_TRY(contents->store->ops->audit(contents->store, problems));

    cs_tiling tiling = {.budget = cs_budget_make(&checkpoint->context, 0)};
    cs_status status = read_everything(&tiling, checkpoint, problems);
    cs_tiling_free(&tiling);
    return status;
}

cs_status cs_verify(cs_summary *summary, const char *path, cs_ranks ranks, cs_problem_fn *problem,
                    void *user, const cs_context *context) {
    *summary = (cs_summary){0};
    cs_problems problems = {problem, user, .lock = PTHREAD_MUTEX_INITIALIZER};
    cs_checkpoint *checkpoint;
    cs_status status = cs_open_tolerantly(&checkpoint, path, &(cs_open_options){.ranks = ranks},
                                          context, &problems);
    if (status == CS_OK) {
        *summary = cs_catalog_summary(&checkpoint->contents.catalog);
        status = check(checkpoint, &problems);
    }
    cs_close(checkpoint);
    CS_TRY(cs_tolerate(&problems, status));
    if (problems.count > 0)
        return cs_fail(CS_DAMAGED, "%s: %zu problem%s", path, problems.count,
                       problems.count == 1 ? "" : "s");
    return CS_OK;
}
