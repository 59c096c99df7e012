#include "deepspeed/deepspeed.h"

#include "cpu/cast.h"
#include "stream/reader.h"

#include <string.h>

#define COMPARED_LENGTH 4096 /* elements at a time, on the stack */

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
    const cs_torch_view *whole = &place->whole[tensor.role];
    if (whole->file) {
        cs_torch_view_locate(&piece, whole, whole->file);
    } else { /* Stage 3 and universal checkpoints have no 16-bit weights but the masters, rounded.
              */
        piece.source = (cs_ref){tensor.store, tensor.index, CS_MASTER};
        piece.compute = round_masters;
    }
    return query->visit(query->user, &piece);
}

static cs_status refuse_replica(const cs_store *store, const cs_region *first,
                                const cs_region *copy) {
    const cs_tensor *tensors = store->catalog->tensors;
    return cs_fail(CS_DAMAGED,
                   "%s and %s should be equal, but differ; the ranks have drifted apart, or their "
                   "files are damaged or from different checkpoints",
                   tensors[first->tensor].name, tensors[copy->tensor].name);
}

static cs_status compare_replica(cs_ref tensor, cs_range range, const cs_zero_replica *replica) {
    const cs_region *first = &replica->first, *copy = &replica->copy;
    cs_range part = cs_box_overlap(&first->box, &first->shape, range);
    if (cs_range_length(part) == 0)
        return CS_OK;
    cs_ref refs[2] = {tensor, {tensor.store, copy->tensor, tensor.role}};
    cs_runs runs[2] = {cs_runs_of(&first->box, &first->shape, part, 0),
                       cs_runs_of(&copy->box, &copy->shape, part, 0)};
    double values[2][COMPARED_LENGTH], spare[COMPARED_LENGTH];
    while (runs[0].left > 0) {
        int64_t length = COMPARED_LENGTH;
        for (int i = 0; i < 2; i++)
            length = CS_MIN(length, cs_range_length(cs_runs_peek(&runs[i])));
        for (int i = 0; i < 2; i++) {
            int64_t begin = cs_runs_peek(&runs[i]).begin;
            CS_TRY(cs_peek(values[i], refs[i], (cs_range){begin, begin + length},
                           (cs_scratch){(char *)spare, sizeof spare}));
            cs_runs_advance(&runs[i], length);
        }
        if (memcmp((char *)values[0], (char *)values[1],
                   cs_dtype_bytes(cs_ref_dtype(tensor), length)) != 0)
            return cs_blame(refuse_replica(tensor.store, first, copy), "%s", tensor.store->path);
    }
    return CS_OK;
}

static cs_status compare_copies(cs_ref tensor, cs_range range, cs_problems *problems) {
    const cs_zero_store *self = (const cs_zero_store *)tensor.store;
    (void)problems;
    for (size_t i = 0; i < self->replica_count; i++)
        if (self->replicas[i].first.tensor == tensor.index)
            CS_TRY(compare_replica(tensor, range, &self->replicas[i]));
    return CS_OK;
}

static void free_store(cs_store *store) {
    cs_zero_store *self = (cs_zero_store *)store;
    for (size_t i = 0; i < self->vector_count; i++)
        free(self->vectors[i]);
    free(self->vectors);
    free(self->places);
    free(self->replicas);
    free(self);
}

cs_status cs_zero_store_create(cs_zero_store **store, cs_contents *contents, int ranks,
                               size_t files) {
    static const cs_store_ops ops = {
        .list = list, .compare_copies = compare_copies, .free = free_store};
    CS_TRY(cs_store_create(&contents->store, sizeof **store, &ops, &contents->catalog, files));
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

cs_status cs_zero_store_add_replica(cs_zero_store *store, const cs_region *first,
                                    const cs_region *copy) {
    const cs_tensor *a = &store->base.catalog->tensors[first->tensor],
                    *b = &store->base.catalog->tensors[copy->tensor];
    if (memcmp(a->dtype, b->dtype, sizeof a->dtype) != 0 || cs_dtype_bits(a->dtype[CS_WORKING]) < 8)
        return refuse_replica(&store->base, first, copy);
    CS_TRY(CS_GROW(store->replicas, store->replica_count));
    store->replicas[store->replica_count++] = (cs_zero_replica){*first, *copy};
    return CS_OK;
}

cs_status cs_zero_add(cs_zero_reader *reader, const char *name, cs_tensor tensor,
                      const cs_zero_place *place) {
    cs_zero_store *store = reader->store;
    CS_TRY(CS_GROW(store->places, store->place_count));
    tensor.origin = store->place_count++;
    store->places[tensor.origin] = *place;
    return cs_catalog_add(reader->catalog, name, &tensor);
}

cs_status cs_zero_open_archive(cs_torch_archive *archive, cs_data_file *file, const cs_path *path) {
    CS_TRY(cs_file_open(&file->file, path->text));
    return cs_torch_archive_open(archive, file, 0, file->file.size);
}
