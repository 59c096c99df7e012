/* Opening a config as a new model: fp32 tensors in a store that has no files, and computes any of
 * their values on demand. */
#include "source/checkpoint.h"

#include "base/context.h"
#include "base/memory.h"
#include "models/initialiser.h"
#include "models/inventory.h"

#include <inttypes.h>

typedef struct {
    cs_store store;
    cs_initialiser *initialisers; /* by tensor */
} seeded_store;

static cs_status generate(void *to, cs_ref tensor, cs_range range, const void *input,
                          cs_scratch scratch) {
    (void)input, (void)scratch;
    const seeded_store *self = (const seeded_store *)tensor.store;
    cs_initialiser_fill(to, &self->initialisers[tensor.index], range);
    return CS_OK;
}

static cs_status list(cs_ref tensor, const cs_piece_query *query) {
    cs_piece piece = cs_piece_whole(tensor);
    piece.compute = generate;
    return query->visit(query->user, &piece);
}

static void free_store(cs_store *store) {
    free(((seeded_store *)store)->initialisers);
    free(store);
}

static cs_status create_store(cs_checkpoint *checkpoint, const char *config) {
    static const cs_store_ops ops = {.list = list, .free = free_store};
    cs_catalog *catalog = &checkpoint->contents.catalog;
    for (size_t i = 0; i < catalog->count; i++)
        catalog->tensors[i].dtype[CS_WORKING] = CS_F32;
    seeded_store *seeded;
    CS_TRY(CS_NEW(seeded, 1));
    seeded->store = (cs_store){&ops, catalog, .path = checkpoint->contents.path};
    checkpoint->contents.store = &seeded->store;
    CS_TRY(CS_NEW(seeded->initialisers, catalog->count));
    return cs_blame(cs_initialisers_make(seeded->initialisers, catalog, &checkpoint->model,
                                         checkpoint->init.seed),
                    "%s", config);
}

/* A lone config takes nothing with it, since what lies beside it may be anything. */
static cs_status find_side_files(cs_checkpoint *checkpoint, const char *path) {
    cs_side_files *files = &checkpoint->side_files;
    cs_stat found;
    CS_TRY(cs_path_require(&found, path));
    if (found.kind == CS_FOLDER) {
        CS_TRY(cs_copy_string(&checkpoint->contents.side_folder, path));
        return cs_side_files_add(files, path, NULL);
    }
    cs_path folder;
    CS_TRY(cs_path_parent(&folder, path));
    CS_TRY(cs_copy_string(&checkpoint->contents.side_folder, folder.text));
    return cs_format_claims(cs_path_name(path)) ? CS_OK
                                                : cs_side_files_put(files, CS_CONFIG_NAME, path);
}

cs_status cs_open_new(cs_checkpoint *checkpoint, const char *path) {
    cs_contents *contents = &checkpoint->contents;
    contents->format = "config";
    CS_TRY(cs_copy_string(&contents->path, path));
    CS_TRY(find_side_files(checkpoint, path));
    const char *config = cs_side_files_config(&checkpoint->side_files);
    if (!config)
        return cs_fail(CS_INVALID, "%s: {init} takes a config file, or a folder with a %s", path,
                       CS_CONFIG_NAME);
    CS_TRY(cs_read_model(checkpoint, config));
    if (!checkpoint->model.family)
        return cs_fail(
            CS_UNSUPPORTED,
            "%s: there are no rules for its model_type, so {init} cannot make its "
            "tensors; it can for llama, gpt2, qwen3_moe and the other families with rules",
            config);
    cs_status listed = cs_inventory_fill(&contents->catalog, &checkpoint->model);
    CS_TRY(cs_blame(listed, "%s", config));
    CS_TRY(create_store(checkpoint, config));
    cs_note(&checkpoint->context, "initialising new weights for %s with seed %" PRIu64 "%s", config,
            checkpoint->init.seed,
            checkpoint->model.has_head ? "" : "; it is no language model, so it gets no head");
    return CS_OK;
}
