/* Norms whose weights are stored 1 less, or 1 more, than transformers has them. No view can say
 * that, so a store beneath the view computes them. Adam's moments are the same either way. */
#include "dialect/megatron.h"

#include "base/memory.h"
#include "cpu/cast.h"

typedef struct {
    cs_store store;
    cs_catalog stored; /* the inner store's, in the same order */
    float shift;
} shifted_norms;

static bool is_norm(const cs_tensor *tensor) {
    return cs_ends_with_any(tensor->name, CS_WORDS("norm.weight", ".layer_norm_weight")) &&
           cs_dtype_is_castable(tensor->dtype[CS_WORKING]);
}

static cs_status add_shift(void *to, cs_ref tensor, cs_range range, const void *input,
                           cs_scratch scratch) {
    const shifted_norms *self = (const shifted_norms *)tensor.store;
    float *values = to;
    (void)scratch;
    cs_cast(values, CS_F32, input, self->stored.tensors[tensor.index].dtype[tensor.role],
            cs_range_length(range), false, &(cs_cast_counts){0});
    for (int64_t i = 0; i < cs_range_length(range); i++)
        values[i] += self->shift;
    return CS_OK;
}

static cs_status list(cs_ref tensor, const cs_piece_query *query) {
    cs_piece piece = cs_piece_passed_on(tensor, tensor.index);
    if (is_norm(cs_ref_tensor(tensor)) && (tensor.role == CS_WORKING || tensor.role == CS_MASTER))
        piece.compute = add_shift;
    return query->visit(query->user, &piece);
}

static void free_store(cs_store *store) {
    cs_catalog_free(&((shifted_norms *)store)->stored);
    free(store);
}

cs_status cs_megatron_shift_norms(cs_contents *contents, float shift) {
    static const cs_store_ops ops = {.list = list, .free = free_store};
    cs_catalog *catalog = &contents->catalog;
    shifted_norms *self;
    CS_TRY(CS_NEW(self, 1));
    *self = (shifted_norms){cs_store_around(contents->store, &ops, catalog), .shift = shift};
    cs_catalog_init(&self->stored);
    contents->store->catalog = &self->stored;
    contents->store = &self->store;
    for (cs_tensor *tensor = catalog->tensors; tensor < catalog->tensors + catalog->count;
         tensor++) {
        CS_TRY(cs_catalog_add(&self->stored, tensor->name, tensor));
        if (is_norm(tensor) && tensor->dtype[CS_WORKING] != CS_F32) {
            tensor->rounds_to = tensor->dtype[CS_WORKING];
            tensor->dtype[CS_WORKING] = CS_F32;
        }
    }
    return CS_OK;
}
