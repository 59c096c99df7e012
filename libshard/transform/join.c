/* A store with tensors of a second checkpoint beside those of its inner store. Nothing is copied:
 * a reader of it reads that checkpoint too, with that checkpoint's own checks. */
#include "transform/transform.h"

static cs_status list(cs_ref tensor, const cs_piece_query *query) {
    cs_piece piece = cs_piece_whole(tensor);
    piece.source = cs_transform_source(tensor);
    piece.is_exclusive = true;
    return query->visit(query->user, &piece);
}

static cs_status add_other(cs_transform *self, const char *name) {
    const cs_store *other = self->other;
    size_t index;
    if (!cs_catalog_find(other->catalog, name, &index))
        return cs_fail(CS_DAMAGED, "%s: lacks %s", other->path, name);
    const cs_tensor *stored = &other->catalog->tensors[index];
    cs_tensor tensor = {.shape = stored->shape,
                        .is_buffer = stored->is_buffer,
                        .dtype = {stored->dtype[CS_WORKING]},
                        .origin = self->store.inner->catalog->count + index,
                        .rounds_to = stored->rounds_to};
    return cs_catalog_add(&self->catalog, name, &tensor);
}

cs_status cs_join_wrap(cs_store **store, const cs_store *other, const cs_names *names) {
    const cs_catalog *source = (*store)->catalog;
    cs_transform *self;
    CS_TRY(cs_transform_begin(&self, store, list, NULL));
    self->other = other;
    self->store.others = &self->other;
    self->store.other_count = 1;
    for (size_t i = 0; i < source->count; i++)
        CS_TRY(cs_transform_add(self, source->tensors[i].name, i));
    for (size_t i = 0; i < names->count; i++)
        CS_TRY(add_other(self, names->items[i]));
    size_t twice;
    if (!cs_catalog_sort(&self->catalog, &twice))
        return cs_fail(CS_DAMAGED, "%s: has a %s of its own, besides that of %s", self->store.path,
                       self->catalog.tensors[twice].name, other->path);
    return cs_transform_keep_ties(self);
}
