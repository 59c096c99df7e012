/* A trainer that was told to save only what it trains leaves out the frozen weights, which are
 * still those of the base. They are put beside the trained ones, in the trainer's form and under
 * its prefix, so that everything after opening sees a whole model. */
#include "source/checkpoint.h"

#include "base/context.h"
#include "base/memory.h"
#include "dialect/dialect.h"
#include "models/inventory.h"
#include "source/peft.h"

#include <string.h>

/* A tensor's origin is its index in `trained`, or counts on into the base's catalog. */
typedef struct {
    cs_store store;
    cs_catalog trained;
    const cs_store *base;
} completed;

static cs_status list(cs_ref tensor, const cs_piece_query *query) {
    const completed *self = (const completed *)tensor.store;
    size_t origin = cs_ref_tensor(tensor)->origin;
    cs_piece piece = cs_piece_passed_on(tensor, origin);
    if (origin >= self->trained.count)
        piece.source = (cs_ref){self->base, origin - self->trained.count, tensor.role};
    return query->visit(query->user, &piece);
}

static void free_completed(cs_store *store) {
    cs_catalog_free(&((completed *)store)->trained);
    free(store);
}

/* What the trainer has put in front of the base's names. A layer's name tells that best. */
static cs_label find_prefix(const cs_catalog *trained, const cs_catalog *base) {
    cs_label prefix = {""};
    for (size_t i = 0, index; i < trained->count; i++) {
        const char *name = trained->tensors[i].name, *rest = name;
        while (rest && !cs_catalog_find(base, rest, &index))
            rest = strchr(rest, '.') ? strchr(rest, '.') + 1 : NULL;
        if (rest)
            prefix = cs_label_printf("%.*s", (int)(rest - name), name);
        if (rest && cs_layer_number(&index, name) >= 0)
            break;
    }
    return prefix;
}

/* If a trained weight had another name in the base, the untrained one would be loaded instead. Only
 * a head may be new: one that the base ties, or another task's. */
static cs_status check_trained(const cs_tensor *tensor, const char *prefix,
                               const cs_catalog *base) {
    size_t index;
    if (!cs_starts_with(tensor->name, prefix) ||
        !cs_catalog_find(base, tensor->name + strlen(prefix), &index))
        return tensor->is_buffer ||
                       cs_name_matches("?(*.)@(lm_head|v_head|score|classifier).*", tensor->name)
                   ? CS_OK
                   : cs_fail(CS_DAMAGED, "has no %s", tensor->name);
    const cs_shape *shape = &base->tensors[index].shape;
    if (!cs_shape_equal(shape, &tensor->shape))
        return cs_fail(CS_DAMAGED, "has %s in the shape %s, not %s", tensor->name,
                       cs_shape_label(shape).text, cs_shape_label(&tensor->shape).text);
    return CS_OK;
}

/* A trained embedding stands for the head that is tied to it too, and the other way round. */
static bool is_tied_to_trained(const char *name, const cs_catalog *trained, const cs_model *model) {
    const cs_rule *rule = model->tied ? cs_rule_match(model, name).rule : NULL;
    if (!rule || !cs_ends_with(name, ".weight") ||
        (rule->slot != CS_TOKENS && rule->slot != CS_HEAD))
        return false;
    size_t index;
    cs_label other = cs_inventory_name(trained, model, rule->slot == CS_HEAD ? CS_TOKENS : CS_HEAD);
    return cs_catalog_find(trained, other.text, &index);
}

static cs_status add_frozen(cs_catalog *catalog, const completed *self, const char *prefix,
                            const cs_model *model) {
    const cs_catalog *base = self->base->catalog;
    for (size_t i = 0, index; i < base->count; i++) {
        const cs_tensor *stored = &base->tensors[i];
        cs_path name;
        CS_TRY(cs_path_printf(&name, "%s%s", prefix, stored->name));
        if (cs_catalog_find(&self->trained, name.text, &index) ||
            cs_model_is_prediction(model, stored->name) ||
            is_tied_to_trained(name.text, &self->trained, model))
            continue;
        CS_TRY(cs_catalog_add(catalog, name.text,
                              &(cs_tensor){.shape = stored->shape,
                                           .is_buffer = stored->is_buffer,
                                           .dtype = {stored->dtype[CS_WORKING]},
                                           .origin = self->trained.count + i}));
    }
    return CS_OK;
}

static cs_status join(cs_checkpoint *checkpoint, const char *prefix) {
    static const cs_store_ops ops = {.list = list, .free = free_completed};
    cs_contents *contents = &checkpoint->contents;
    cs_catalog *catalog = &contents->catalog;
    completed *self;
    CS_TRY(CS_NEW(self, 1));
    *self = (completed){cs_store_around(contents->store, &ops, catalog), .base = checkpoint->lent};
    self->store.others = &self->base;
    self->store.other_count = 1;
    cs_store_move_catalog(contents->store, &self->trained, catalog);
    contents->store = &self->store;
    for (size_t i = 0; i < self->trained.count; i++) {
        cs_tensor tensor = self->trained.tensors[i];
        tensor.origin = i;
        CS_TRY(cs_catalog_add(catalog, tensor.name, &tensor));
    }
    CS_TRY(add_frozen(catalog, self, prefix, &checkpoint->model));
    cs_catalog_sort(catalog, NULL);
    if (catalog->count > self->trained.count)
        cs_note(&checkpoint->context, "taking %zu frozen tensors from %s, since %s left them out",
                catalog->count - self->trained.count, checkpoint->base_name, contents->path);
    contents->omits_frozen = false;
    return CS_OK;
}

/* Gives `lent` that form, and fails unless each trained tensor then has its counterpart there. */
static cs_status try_form(cs_label *prefix, cs_checkpoint *checkpoint, cs_form form) {
    const cs_checkpoint *base = checkpoint->lender;
    const cs_catalog *trained = &checkpoint->contents.catalog;
    cs_store_free(checkpoint->lent, base->contents.store);
    checkpoint->lent = base->contents.store;
    if (base->model.family && form != base->model.form) {
        CS_SCOPED(cs_model) model;
        CS_TRY(cs_model_in_form(&model, &base->model, form, false));
        CS_TRY(cs_change_form(&checkpoint->lent, &base->model, &model));
    }
    *prefix = find_prefix(trained, checkpoint->lent->catalog);
    for (size_t i = 0; i < trained->count; i++)
        if (check_trained(&trained->tensors[i], prefix->text, checkpoint->lent->catalog) != CS_OK)
            return cs_fail(CS_DAMAGED, "%s %s; name the model that the run started from",
                           checkpoint->base_name, cs_last_error());
    return CS_OK;
}

static cs_status borrow(cs_checkpoint *checkpoint) {
    const cs_checkpoint *base = checkpoint->lender;
    CS_TRY(cs_checkpoint_require_values(base));
    if (cs_is_quantized(&base->model.quantization))
        return cs_fail(CS_UNSUPPORTED,
                       "%s is quantized, so its weights cannot go beside trained ones; convert it "
                       "with {dtype} first",
                       checkpoint->base_name);
    /* Before version 5, transformers had a model in memory as its files have it. */
    cs_label prefix;
    cs_status status = try_form(&prefix, checkpoint, base->model.memory_form);
    if (status == CS_DAMAGED || status == CS_UNSUPPORTED)
        status = try_form(&prefix, checkpoint, base->model.form);
    return status == CS_OK ? join(checkpoint, prefix.text) : status;
}

cs_status cs_take_frozen(cs_checkpoint *checkpoint, bool no_download) {
    const cs_contents *contents = &checkpoint->contents;
    const cs_model *model = &checkpoint->model;
    if (!contents->omits_frozen || !checkpoint->base || cs_holds_adapter(checkpoint) ||
        (model->family && !model->family->text_type &&
         cs_inventory_check(&contents->catalog, model, contents->path, NULL) == CS_OK))
        return CS_OK;
    cs_open_options options = {CS_TIES_IGNORE, .allow_config = true, .no_download = no_download};
    cs_context quiet = checkpoint->context;
    quiet.note = NULL;
    cs_status status = cs_open(&checkpoint->lender, checkpoint->base_name, &options, &quiet);
    if (status == CS_OK && (checkpoint->lent = checkpoint->lender->contents.store))
        status = borrow(checkpoint);
    return cs_blame(status, "%s left out its frozen weights, which come from {base}",
                    contents->path);
}
