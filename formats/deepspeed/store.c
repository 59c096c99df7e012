#include "deepspeed/deepspeed.h"

#include "cpu/cast.h"

/* Each rank's share of a tensor is a range of it, and so a box of the flattened tensor. */
static cs_status list_shares(cs_ref tensor, const cs_zero_place *place,
                             const cs_piece_query *query) {
    const cs_zero_vector *vector = place->vectors[tensor.role];
    cs_shape flat = {1, {cs_shape_count(&cs_ref_tensor(tensor)->shape)}};
    for (int64_t at = query->range.begin; at < query->range.end;) {
        int64_t rank = (place->skip + at) / place->share,
                within = (place->skip + at) % place->share;
        int64_t count = CS_MIN(place->share - within, query->range.end - at);
        cs_piece piece = {&flat,
                          {{at}, {count}},
                          &vector->files[rank],
                          .offset = vector->offsets[rank] +
                                    cs_dtype_bytes(vector->dtype, place->base + within)};
        CS_TRY(query->visit(query->user, &piece));
        at += count;
    }
    return CS_OK;
}

static cs_status round_masters(void *to, cs_ref tensor, cs_range range, const void *masters,
                               cs_scratch scratch) {
    (void)scratch;
    cs_cast(to, cs_ref_dtype(tensor), masters, CS_F32, cs_range_length(range), false,
            &(cs_cast_counts){0});
    return CS_OK;
}

static cs_status list(cs_ref tensor, const cs_piece_query *query) {
    const cs_zero_store *self = (const cs_zero_store *)tensor.store;
    const cs_zero_place *place = &self->places[cs_ref_tensor(tensor)->origin];
    if (place->vectors[tensor.role])
        return list_shares(tensor, place, query);
    cs_piece piece = cs_piece_whole(tensor);
    if (place->whole.file) {
        cs_torch_view_locate(&piece, &place->whole, place->whole.file);
    } else { /* Stage 3 saves no 16-bit weights: they are the masters, rounded. */
        piece.source = (cs_ref){tensor.store, tensor.index, CS_MASTER};
        piece.compute = round_masters;
    }
    return query->visit(query->user, &piece);
}

static void free_store(cs_store *store) {
    cs_zero_store *self = (cs_zero_store *)store;
    for (size_t i = 0; i < self->vector_count; i++)
        free(self->vectors[i]);
    free(self->vectors);
    free(self->places);
    free(self);
}

cs_status cs_zero_store_create(cs_zero_store **store, cs_contents *contents, int ranks) {
    static const cs_store_ops ops = {.list = list, .free = free_store};
    CS_TRY(cs_store_create(&contents->store, sizeof **store, &ops, &contents->catalog,
                           2 * (size_t)ranks));
    *store = (cs_zero_store *)contents->store;
    (*store)->ranks = ranks;
    return CS_OK;
}

cs_status cs_zero_store_add_vector(cs_zero_vector **vector, cs_zero_store *store,
                                   cs_data_file *files) {
    CS_TRY(cs_grow((void *)&store->vectors, store->vector_count, sizeof(cs_zero_vector *)));
    *vector = calloc(1, sizeof **vector + (size_t)store->ranks * sizeof(uint64_t));
    if (!*vector)
        return cs_out_of_memory();
    (*vector)->files = files;
    store->vectors[store->vector_count++] = *vector;
    return CS_OK;
}
