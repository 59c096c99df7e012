/* A config may say that the embedding and the head are one tensor, while the files hold one copy,
 * two equal ones, or two that training has driven apart. Unless both names lead to the same bytes,
 * the copies are compared, whole or in evenly spaced samples, and only an equal one is dropped. */
#include "source/checkpoint.h"

#include "models/inventory.h"
#include "stream/engine.h"
#include "stream/reader.h"

#include <string.h>

#define SAMPLES 4
#define SAMPLE_LENGTH 16384

typedef struct {
    cs_reader reader;
    size_t embedding, head;
    atomic_bool differ;
} comparison;

static cs_status compare_tile(void *state, cs_tile *tile) {
    comparison *self = state;
    cs_role role = (cs_role)tile->item;
    cs_slab a, b;
    if (self->differ)
        return CS_OK;
    CS_TRY(cs_reader_fill(&a, &self->reader, self->embedding, role, tile->range, tile->buffers[0],
                          cs_tile_scratch(tile, 2)));
    CS_TRY(cs_reader_fill(&b, &self->reader, self->head, role, tile->range, tile->buffers[1],
                          cs_tile_scratch(tile, 2)));
    if (memcmp(a.data, b.data, cs_slab_size(&a)) != 0)
        self->differ = true;
    return CS_OK;
}

static cs_status add_ranges(cs_tiling *tiling, const cs_tensor *tensor, cs_role role,
                            cs_tie_check check) {
    cs_dtype dtype = tensor->dtype[role];
    size_t room = cs_room_for(dtype, dtype);
    int64_t count = cs_shape_count(&tensor->shape);
    if (check == CS_TIES_COMPARE || count <= (int64_t)2 * SAMPLES * SAMPLE_LENGTH)
        return cs_tiling_add(tiling, role, (cs_range){0, count}, dtype, room);
    for (int64_t i = 0; i < SAMPLES; i++) {
        int64_t begin = (count - SAMPLE_LENGTH) * i / (SAMPLES - 1) / 8 * 8;
        CS_TRY(cs_tiling_add(tiling, role, (cs_range){begin, begin + SAMPLE_LENGTH}, dtype, room));
    }
    return CS_OK;
}

/* Remembers where a tensor is, if it is one row-major stretch of a file. */
static cs_status take_if_plain(void *plain, const cs_piece *piece) {
    if (!piece->strides &&
        cs_box_count(&piece->box, piece->shape->ndim) == cs_shape_count(piece->shape))
        *(cs_piece *)plain = *piece;
    return CS_OK;
}

/* Whether both names stand for the same stretch of one file, as torch.save stores a tie. */
static bool share_bytes(const comparison *self, const cs_store *store, cs_role role) {
    const size_t indices[] = {self->embedding, self->head};
    cs_piece pieces[2] = {0};
    for (int i = 0; store && i < 2; i++)
        cs_list_pieces((cs_ref){store, indices[i], role},
                       &(cs_piece_query){{0, 1}, take_if_plain, .user = &pieces[i]});
    return pieces[0].file && pieces[0].file == pieces[1].file &&
           pieces[0].offset == pieces[1].offset;
}

static cs_status compare(comparison *self, cs_tiling *tiling, const cs_checkpoint *checkpoint,
                         cs_tie_check check) {
    const cs_tensor *tensors = checkpoint->contents.catalog.tensors;
    const cs_tensor *a = &tensors[self->embedding], *b = &tensors[self->head];
    self->differ = !cs_shape_equal(&a->shape, &b->shape);
    /* An optimizer keeps its state under one name only, so the head may lack roles. */
    CS_FOR_EACH_ROLE (role) {
        if (b->dtype[role] == CS_NO_DTYPE)
            continue;
        self->differ |= a->dtype[role] != b->dtype[role];
        if (!self->differ && !share_bytes(self, checkpoint->contents.store, role))
            CS_TRY(add_ranges(tiling, a, role, check));
    }
    CS_TRY(cs_reader_begin(&self->reader, checkpoint->contents.store, &checkpoint->context, NULL));
    CS_TRY(cs_stream(&(cs_job){.activity = "comparing tied weights",
                               .tiling = tiling,
                               .state = self,
                               .work = compare_tile},
                     &checkpoint->context));
    /* The end of a pass reads the rest of whatever has one checksum, which samples must not. */
    return check == CS_TIES_COMPARE ? cs_reader_end(&self->reader) : CS_OK;
}

cs_status cs_settle_ties(cs_checkpoint *checkpoint, cs_tie_check check) {
    const cs_model *model = &checkpoint->model;
    cs_catalog *catalog = &checkpoint->contents.catalog;
    if (!model->family || !model->tied || check == CS_TIES_IGNORE)
        return CS_OK;
    cs_label embedding = cs_inventory_name(catalog, model, CS_TOKENS);
    cs_label head = cs_inventory_name(catalog, model, CS_HEAD);
    comparison self = {0};
    bool has_embedding = cs_catalog_find(catalog, embedding.text, &self.embedding);
    bool has_head = cs_catalog_find(catalog, head.text, &self.head);
    if (!has_embedding)
        return has_head ? cs_pairs_add(&catalog->ties, embedding.text, head.text) : CS_OK;
    if (!has_head)
        return model->has_head ? cs_pairs_add(&catalog->ties, head.text, embedding.text) : CS_OK;

    cs_tiling tiling = {.budget = cs_budget_make(&checkpoint->context, 0)};
    bool is_shared = checkpoint->contents.store &&
                     catalog->tensors[self.embedding].origin == catalog->tensors[self.head].origin;
    cs_status status = is_shared ? CS_OK : compare(&self, &tiling, checkpoint, check);
    cs_reader_free(&self.reader);
    cs_tiling_free(&tiling);
    CS_TRY(status);
    if (self.differ) {
        cs_note(&checkpoint->context,
                "config.json says that %s and %s are tied, but they differ; keeping both, untied",
                embedding.text, head.text);
        checkpoint->has_broken_tie = true;
        return CS_OK;
    }
    cs_catalog_remove(catalog, self.head);
    return cs_pairs_add(&catalog->ties, head.text, embedding.text);
}
