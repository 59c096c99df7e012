/* Joining a model folder's weights with an optimizer that was saved beside them, by position.
 *
 * The optimizer had the model as transformers has it in memory, where experts may be stacked, so
 * its moments go through a view to the form of the weights. The stores are then a chain:
 *
 *     joined -> view, if any -> moments -> weights
 *
 * The weights' store owns all the files, so a pass checks them all. It shares the joined catalog.
 */
#include "source/checkpoint.h"

#include "dialect/dialect.h"
#include "models/registration.h"
#include "torch/positions.h"

#include <string.h>

typedef struct {
    cs_store store;
    cs_contents moments; /* a tensor's first moment stands in for its working weight there */
} joined;

static cs_status list(cs_ref tensor, const cs_piece_query *query) {
    if (tensor.role == CS_WORKING)
        return cs_list_pieces((cs_ref){cs_store_base(tensor.store), tensor.index, CS_WORKING},
                              query);
    size_t index = 0;
    cs_catalog_find(tensor.store->inner->catalog, cs_ref_tensor(tensor)->name, &index);
    cs_piece piece = cs_piece_passed_on(tensor, index);
    return query->visit(query->user, &piece);
}

static void free_joined(cs_store *store) {
    cs_catalog_free(&((joined *)store)->moments.catalog);
    free(store);
}

static cs_status try_orders(cs_positions *positions, const cs_model *model) {
    for (size_t which = 0; which < cs_registration_count(model); which++) {
        CS_SCOPED(cs_catalog) registered = {0};
        CS_TRY(cs_registration_fill(&registered, model, which));
        CS_TRY(cs_positions_try(positions, &registered));
    }
    return CS_OK;
}

/* Sets `*trained` to the model in the form that the optimizer had. Before transformers 5, that was
 * the form of the files. */
static cs_status identify(const cs_model **trained, cs_positions *positions, const cs_model *saved,
                          const cs_model *in_memory) {
    *trained = in_memory->family ? in_memory : saved;
    if (positions->has_names)
        return CS_OK;
    if (cs_registration_count(saved) == 0)
        return cs_fail(CS_UNSUPPORTED, "it does not name its parameters, and %s",
                       saved->config ? "their order is not known for this kind of model"
                                     : CS_NAME_OPTIONS("no config tells their order; name the "
                                                       "model with {base}"));
    CS_TRY(try_orders(positions, *trained));
    if (!positions->is_identified && *trained != saved) {
        *trained = saved;
        CS_TRY(try_orders(positions, saved));
    }
    return cs_positions_verdict(positions);
}

static cs_status make_catalog(cs_catalog *catalog, const cs_positions *positions) {
    cs_state_dict *state = positions->state;
    CS_TRY(CS_NEW(state->roles, state->count));
    for (size_t i = 0; i < positions->count; i++) {
        const cs_trained *position = &positions->items[i];
        if (!position->has_state)
            continue;
        const cs_leaf *leaf = state->roles[position->leaf][CS_WORKING] =
            &state->leaves[position->leaf];
        CS_TRY(cs_catalog_add(
            catalog, position->name,
            &(cs_tensor){.shape = leaf->shape, .dtype = {leaf->dtype}, .origin = position->leaf}));
    }
    cs_catalog_sort(catalog, NULL);
    return cs_positions_assign(positions, catalog);
}

/* Makes a wrapper of the moments' store, whose files move to the end of the weights'. */
static cs_status hand_over_files(cs_store *moments, cs_store *weights) {
    size_t first = weights->file_count;
    cs_data_file *files = realloc(weights->files, (first + moments->file_count) * sizeof *files);
    if (!files)
        return cs_out_of_memory();
    memcpy(files + first, moments->files, moments->file_count * sizeof *files);
    free(moments->files);
    weights->files = files;
    weights->file_count += moments->file_count;
    moments->files = files + first;
    moments->inner = weights;
    return CS_OK;
}

/* Checks them all, unless `is_checked`, and else takes them. */
static cs_status take_roles(cs_catalog *weights, const cs_catalog *moments, bool is_checked) {
    for (size_t i = 0, index; i < moments->count; i++) {
        const cs_tensor *own = &moments->tensors[i];
        cs_tensor *weight =
            cs_catalog_find(weights, own->name, &index) ? &weights->tensors[index] : NULL;
        if (!weight || !cs_shape_equal(&weight->shape, &own->shape) ||
            !cs_dtype_is_castable(weight->dtype[CS_WORKING]))
            return cs_fail(CS_UNSUPPORTED, "it has state for %s %s, which is not among the weights",
                           own->name, cs_shape_label(&own->shape).text);
        for (cs_role role = CS_EXP_AVG; is_checked && role <= CS_EXP_AVG_SQ; role++)
            weight->dtype[role] = own->dtype[role];
    }
    return is_checked ? CS_OK : take_roles(weights, moments, true);
}

static cs_status match(cs_contents *moments, cs_positions *positions, cs_checkpoint *checkpoint) {
    const cs_model *saved = &checkpoint->model, *trained;
    CS_SCOPED(cs_model) in_memory = {0};
    if (saved->family && saved->form != saved->memory_form)
        CS_TRY(cs_model_in_form(&in_memory, saved, saved->memory_form, false));
    CS_TRY(identify(&trained, positions, saved, &in_memory));
    CS_TRY(make_catalog(&moments->catalog, positions));
    CS_TRY(hand_over_files(moments->store, checkpoint->contents.store));
    if (trained != saved)
        CS_TRY(cs_change_form(&moments->store, trained, saved));
    return take_roles(&checkpoint->contents.catalog, moments->store->catalog, false);
}

static cs_status read_moments(cs_contents *moments, cs_checkpoint *checkpoint, const char *path) {
    CS_TRY(cs_state_create(moments));
    moments->store->path = checkpoint->contents.path;
    CS_SCOPED(cs_positions) positions = {.state = (cs_state_dict *)moments->store};
    int64_t step;
    CS_TRY(cs_optimizer_read(&positions, &step, path));
    CS_TRY(cs_blame(match(moments, &positions, checkpoint), "%s", path));
    /* The trainer also counts the steps that fp16 has skipped. */
    int64_t updates = CS_MIN(positions.step, step);
    checkpoint->contents.catalog.train = (cs_train_state){.present = true,
                                                          .step = step,
                                                          .updates = updates,
                                                          .adam_lead = positions.step - updates,
                                                          .adam = positions.adam};
    return CS_OK;
}

cs_status cs_join_optimizer(cs_checkpoint *checkpoint, const char *source) {
    static const cs_store_ops ops = {.list = list, .free = free_joined};
    cs_contents *contents = &checkpoint->contents;
    cs_catalog *catalog = &contents->catalog;
    cs_store *weights = contents->store;
    if (!weights || weights->inner || cs_catalog_has_role(catalog, CS_MASTER) ||
        cs_catalog_has_role(catalog, CS_EXP_AVG) || cs_catalog_has_role(catalog, CS_EXP_AVG_SQ))
        return CS_OK;
    cs_path path;
    CS_TRY(cs_optimizer_find(&path, source, contents));
    if (!*path.text)
        return CS_OK;
    joined *self;
    CS_TRY(CS_NEW(self, 1));
    cs_catalog_init(&self->moments.catalog);
    cs_status status = read_moments(&self->moments, checkpoint, path.text);
    if (status != CS_OK) {
        cs_store_free(self->moments.store, weights);
        free_joined(&self->store);
        return cs_contents_forgo_optimizer(contents, status);
    }
    self->store = cs_store_around(weights, &ops, catalog);
    self->store.inner = self->moments.store;
    contents->store = &self->store;
    checkpoint->is_translated_by_config = true; /* which has told the parameters' order */
    return CS_OK;
}
