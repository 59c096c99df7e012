/* transformers' own forms of a model: as it is published, as it is saved, and as it is in memory,
 * and so in a trainer's checkpoint. The family's rules give the way from any to any other. */
#include "dialect/dialect.h"

#include "base/memory.h"
#include "models/counterpart.h"
#include "models/inventory.h"

typedef struct {
    cs_view *view;
    const cs_catalog *source;
    cs_forms forms;
    bool *is_joined; /* by old tensor */
    cs_region whole; /* that is being joined or split */
} translation;

static cs_status check_shape(const cs_tensor *tensor, const cs_shape *shape) {
    if (cs_shape_equal(&tensor->shape, shape))
        return CS_OK;
    return cs_fail(CS_DAMAGED, "%s has the shape %s, but config.json calls for %s", tensor->name,
                   cs_shape_label(&tensor->shape).text, cs_shape_label(shape).text);
}

static cs_status join_part(void *user, const char *name, const cs_shape *shape,
                           cs_part_place place) {
    translation *self = user;
    size_t old;
    if (!cs_catalog_find(self->source, name, &old))
        return cs_fail(CS_DAMAGED, "the parameter %s is missing; config.json calls for it", name);
    CS_TRY(check_shape(&self->source->tensors[old], shape));
    self->is_joined[old] = true;
    return cs_view_join(self->view, self->whole, old, place);
}

static cs_status split_part(void *user, const char *name, const cs_shape *shape,
                            cs_part_place place) {
    const translation *self = user;
    return cs_view_split(self->view, self->whole.tensor, name, shape, place);
}

static cs_status translate(translation *self, size_t old) {
    const cs_tensor *tensor = &self->source->tensors[old];
    cs_counterpart other = cs_counterpart_of(&self->forms, tensor->name);
    self->whole = cs_region_of(old, &other.shape);
    switch (other.kind) {
    case CS_UNCHANGED: return cs_view_keep(self->view, old);
    case CS_RENAMED: return cs_view_rename(self->view, old, other.name.text);
    case CS_TRANSPOSED: return cs_view_transpose(self->view, old, other.name.text);
    case CS_JOINED:
        CS_TRY(cs_view_add(&self->whole.tensor, self->view, other.name.text, &other.shape));
        return cs_for_each_part(&(cs_forms){self->forms.to, .to = self->forms.from},
                                other.name.text, join_part, self);
    case CS_DIVIDED:
        CS_TRY(check_shape(tensor, &other.shape));
        return cs_for_each_part(&self->forms, tensor->name, split_part, self);
    default:
        return cs_fail(CS_UNSUPPORTED,
                       "%s belongs to a quantized weight, which cannot be rearranged",
                       tensor->name);
    }
}

static cs_status translate_all(translation *self) {
    for (size_t i = 0; i < self->source->count; i++)
        if (!self->is_joined[i])
            CS_TRY(translate(self, i));
    const cs_pairs *ties = &self->source->ties;
    for (size_t t = 0; t < ties->keys.count; t++) {
        const char *alias = ties->keys.items[t], *own = ties->values.items[t];
        cs_counterpart new_alias = cs_counterpart_of(&self->forms, alias);
        cs_counterpart new_own = cs_counterpart_of(&self->forms, own);
        CS_TRY(cs_view_tie(self->view, new_alias.kind == CS_RENAMED ? new_alias.name.text : alias,
                           new_own.kind == CS_RENAMED ? new_own.name.text : own));
    }
    return cs_view_end(self->view);
}

cs_status cs_change_form(cs_store **store, const cs_model *from, const cs_model *to) {
    cs_store *inner = *store;
    const cs_catalog *source = inner->catalog;
    translation self = {.source = source,
                        .forms = {from, to, cs_inventory_prefix(source, from).name}};
    CS_TRY(CS_NEW(self.is_joined, source->count));
    cs_status status = cs_view_wrap(&self.view, store);
    if (status == CS_OK)
        status = cs_blame(translate_all(&self), "%s", inner->path);
    free(self.is_joined);
    if (status != CS_OK) {
        cs_store_free(*store, inner);
        *store = inner;
    }
    return status;
}
