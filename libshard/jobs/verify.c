#include "models/check.h"
#include "source/open.h"
#include "source/side_checks.h"
#include "stream/engine.h"
#include "stream/reader.h"

static cs_status read_tile(void *state, cs_tile *tile) {
    cs_slab slab;
    return cs_reader_fill(&slab, state, cs_item_index(tile->item), cs_item_role(tile->item),
                          tile->range, tile->buffers[0], tile->buffers[1]);
}

/* So the time follows the files, whatever sizes a manifest claims. */
static cs_status tile_what_is_here(cs_tiling *tiling, const cs_store *store) {
    CS_FOR_EACH_ROLE (role) {
        for (size_t i = 0; i < store->catalog->count; i++) {
            cs_dtype dtype = store->catalog->tensors[i].dtype[role];
            if (dtype != CS_NO_DTYPE)
                CS_TRY(cs_tiling_add(tiling, cs_item_of(i, role), cs_store_span(store, i, role),
                                     dtype, cs_room_for(dtype, dtype)));
        }
    }
    return CS_OK;
}

static cs_status read_everything(cs_reader *reader, cs_tiling *tiling,
                                 const cs_checkpoint *checkpoint, cs_problems *problems) {
    CS_TRY(tile_what_is_here(tiling, checkpoint->contents.store));
    CS_TRY(cs_reader_begin(reader, checkpoint, problems));
    CS_TRY(cs_stream(
        &(cs_job){.activity = "verifying", .tiling = tiling, .state = reader, .work = read_tile},
        &checkpoint->context));
    return cs_reader_end(reader);
}

static cs_status check_parameters(const cs_checkpoint *checkpoint, cs_problems *problems) {
    const cs_contents *contents = &checkpoint->contents;
    const cs_catalog *catalog = &contents->catalog;
    /* The tensors of a file that could not be read are no news. */
    if (catalog->layout == CS_UNSHARDED && problems->count > 0)
        return CS_OK;
    if (catalog->is_excerpt) {
        cs_note(&checkpoint->context,
                "this is an excerpt, made by --select or --rename, and not config.json's model");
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
                                      "check the others with --ranks",
                                      contents->path, contents->absent.items[i]));
    CS_TRY(cs_side_files_check(&checkpoint->side_files, checkpoint, problems));
    if (contents->store->ops->audit)
        CS_TRY(contents->store->ops->audit(contents->store, problems));

    cs_reader reader = {0};
    cs_tiling tiling = {.budget = cs_budget_make(&checkpoint->context, 0)};
    cs_status status = read_everything(&reader, &tiling, checkpoint, problems);
    cs_reader_free(&reader);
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
