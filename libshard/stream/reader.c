#include "stream/reader.h"

#include "base/crc32c.h"
#include "base/memory.h"

#include <stdio.h>

cs_status cs_reader_begin_within(cs_reader *reader, const cs_checkpoint *checkpoint,
                                 cs_problems *problems, cs_range tensors) {
    *reader = (cs_reader){&checkpoint->contents, problems, tensors,
                          .checksums_tensors = checkpoint->contents.catalog.has_fingerprints,
                          .lock = PTHREAD_MUTEX_INITIALIZER};
    cs_store *store = checkpoint->contents.store;
    for (size_t i = 0; i < store->file_count; i++)
        cs_data_file_begin_pass(&store->files[i]);
    return CS_NEW(reader->tallies, cs_range_length(tensors));
}

cs_status cs_reader_begin(cs_reader *reader, const cs_checkpoint *checkpoint,
                          cs_problems *problems) {
    return cs_reader_begin_within(reader, checkpoint, problems,
                                  (cs_range){0, (int64_t)checkpoint->contents.catalog.count});
}

static cs_read_tally *tally_of(const cs_reader *reader, size_t index, cs_role role) {
    return &reader->tallies[(int64_t)index - reader->tensors.begin][role];
}

void cs_reader_free(cs_reader *reader) {
    free(reader->tallies);
    reader->tallies = NULL;
}

void cs_reader_remember(cs_reader *reader, cs_memo *memo) {
    CS_MEMO_ARRAY(memo, reader->tallies, reader->contents->catalog.count);
    cs_store_remember(reader->contents->store, memo);
}

/* A slab being filled. */
typedef struct {
    cs_reader *reader;
    size_t index;
    cs_role role;
    const cs_slab *slab;
    void *scratch;
    const cs_box *wanted;
    int64_t covered;
    bool has_replicas;
} assembly;

static void generate_slice(const assembly *self, const cs_piece *piece, const cs_slice *slice,
                           float *to) {
    const cs_store *store = self->reader->contents->store;
    const cs_shape *shape = &store->catalog->tensors[self->index].shape;
    for (cs_runs runs = cs_runs_of(&piece->box, shape, slice->part, 0); runs.left > 0;) {
        cs_range run = cs_runs_peek(&runs);
        store->ops->generate(to, store, self->index, run);
        to += cs_range_length(run);
        cs_runs_advance(&runs, cs_range_length(run));
    }
}

static cs_status read_slice(const assembly *self, const cs_piece *piece, const cs_slice *slice,
                            void *to) {
    CS_TRY(cs_data_file_read(piece->file, piece->offset + slice->offset, to, slice->size));
    cs_status status = self->reader->problems ? CS_OK : cs_data_file_verdict(piece->file);
    const char *name = self->reader->contents->catalog.tensors[self->index].name;
    return cs_blame(status, "at or near %s", name);
}

static cs_status place(assembly *self, const cs_piece *piece, const cs_box *box) {
    cs_slice slice;
    if (!cs_slab_slice(&slice, self->slab, box))
        return CS_OK;
    bool is_generated = self->reader->contents->store->ops->generate;
    if (!piece->file && !is_generated)
        return self->reader->problems
                   ? CS_OK
                   : cs_fail(CS_DAMAGED, "%s: %s needs the files of a rank that is not there",
                             self->reader->contents->path,
                             self->reader->contents->catalog.tensors[self->index].name);
    void *landing = slice.in_place ? slice.in_place : self->scratch;
    if (is_generated)
        generate_slice(self, piece, &slice, landing);
    else
        CS_TRY(read_slice(self, piece, &slice, landing));
    cs_slice_unpack(&slice, self->slab, landing);
    self->covered += cs_range_length(slice.part);
    return CS_OK;
}

static cs_status place_original(assembly *self, const cs_piece *piece, int holder) {
    self->has_replicas |= piece->first_holder != holder;
    return piece->first_holder == holder ? place(self, piece, &piece->box) : CS_OK;
}

/* The first copy of an original piece whose file is here; else the piece itself. */
static cs_piece find_copy(const assembly *self, const cs_piece *piece) {
    const cs_store *store = self->reader->contents->store;
    for (int holder = piece->first_holder + 1; !piece->file && holder < store->holders; holder++) {
        cs_piece copies[CS_MAX_SECTIONS];
        int count = store->ops->pieces(copies, store, self->index, self->role, holder);
        for (const cs_piece *copy = copies; copy < copies + count; copy++)
            if (copy->file && cs_boxes_intersect(&copy->box, &piece->box, self->slab->shape->ndim))
                return *copy;
    }
    return *piece;
}

static cs_status place_if_wanted(assembly *self, const cs_piece *piece, int holder) {
    if (piece->first_holder != holder ||
        !cs_boxes_intersect(self->wanted, &piece->box, self->slab->shape->ndim))
        return CS_OK;
    cs_piece copy = find_copy(self, piece);
    return place(self, &copy, &copy.box);
}

static cs_status check_replica(assembly *self, const cs_piece *piece, int holder) {
    const cs_slab *slab = self->slab;
    cs_slice slice;
    if (piece->first_holder == holder || !piece->file || !cs_slab_slice(&slice, slab, &piece->box))
        return CS_OK;
    /* A replica that differs says more than the checksum that it also fails: that can wait. */
    CS_TRY(cs_data_file_read(piece->file, piece->offset + slice.offset, self->scratch, slice.size));
    if (self->covered < cs_range_length(slab->range))
        return CS_OK;

    cs_mismatch mismatch = {0};
    const char *copy = self->scratch;
    while (slice.runs.left > 0) {
        cs_range run = cs_runs_peek(&slice.runs);
        cs_compare(&mismatch, (const char *)slab->data + cs_dtype_bytes(slab->dtype, run.begin),
                   slab->dtype, copy, slab->dtype, cs_range_length(run), (cs_tolerance){0, 0});
        copy += cs_dtype_bytes(slab->dtype, cs_range_length(run));
        cs_runs_advance(&slice.runs, cs_range_length(run));
    }
    if (mismatch.elements > 0) {
        cs_read_tally *tally = tally_of(self->reader, self->index, self->role);
        pthread_mutex_lock(&self->reader->lock);
        if (tally->replicas.elements == 0 || mismatch.largest > tally->replicas.largest) {
            tally->holders[0] = piece->first_holder;
            tally->holders[1] = holder;
        }
        cs_mismatch_add(&tally->replicas, mismatch);
        pthread_mutex_unlock(&self->reader->lock);
    }
    return CS_OK;
}

static cs_status visit_pieces(assembly *self,
                              cs_status (*visit)(assembly *, const cs_piece *, int holder)) {
    const cs_store *store = self->reader->contents->store;
    bool skips_absent = self->reader->problems; /* they have been reported */
    for (int holder = cs_store_next_holder(store, self->index, 0, skips_absent);
         holder < store->holders;
         holder = cs_store_next_holder(store, self->index, holder + 1, skips_absent)) {
        cs_piece pieces[CS_MAX_SECTIONS];
        int count = store->ops->pieces(pieces, store, self->index, self->role, holder);
        for (int i = 0; i < count; i++)
            CS_TRY(visit(self, &pieces[i], holder));
    }
    return CS_OK;
}

static cs_status assemble(assembly *self) {
    const cs_slab *slab = self->slab;
    cs_store *store = self->reader->contents->store;
    if (!store->ops->fetches || !store->ops->fetches(store, self->index, self->role))
        return visit_pieces(self, self->wanted ? place_if_wanted : place_original);
    self->covered = cs_range_length(slab->range);
    return store->ops->fetch(slab->data, store, self->index, self->role, slab->range,
                             self->scratch);
}

static void add_to_tally(const assembly *self) {
    if (!self->reader->checksums_tensors || self->covered < cs_range_length(self->slab->range))
        return;
    uint32_t remainder = cs_slab_remainder(self->slab);
    cs_read_tally *tally = tally_of(self->reader, self->index, self->role);
    pthread_mutex_lock(&self->reader->lock);
    tally->remainder ^= remainder;
    tally->elements += self->covered;
    pthread_mutex_unlock(&self->reader->lock);
}

cs_status cs_reader_fill(cs_slab *slab, cs_reader *reader, size_t index, cs_role role,
                         cs_range range, void *buffer, void *scratch) {
    const cs_tensor *tensor = &reader->contents->catalog.tensors[index];
    *slab = (cs_slab){&tensor->shape, range, tensor->dtype[role], buffer};
    assembly self = {reader, index, role, slab, .scratch = scratch};
    CS_TRY(assemble(&self));
    if (self.has_replicas)
        CS_TRY(visit_pieces(&self, check_replica));
    add_to_tally(&self);
    return CS_OK;
}

cs_status cs_reader_fill_box(const cs_slab *slab, cs_reader *reader, size_t index, cs_role role,
                             const cs_box *wanted, void *scratch) {
    assembly self = {reader, index, role, slab, scratch, .wanted = wanted};
    CS_TRY(assemble(&self));
    add_to_tally(&self);
    return CS_OK;
}

cs_status cs_reader_fill_local(const cs_slab *slab, cs_reader *reader, size_t index, cs_role role,
                               int holder, void *scratch) {
    const cs_store *store = reader->contents->store;
    assembly self = {reader, index, role, slab, .scratch = scratch};
    cs_piece pieces[CS_MAX_SECTIONS];
    int count = store->ops->pieces(pieces, store, index, role, holder);
    for (int i = 0; i < count; i++)
        CS_TRY(place(&self, &pieces[i], &pieces[i].local));
    return CS_OK;
}

cs_status cs_reader_generate_local(const cs_slab *slab, cs_reader *reader, size_t index,
                                   const cs_holding *holding, void *scratch) {
    assembly self = {reader, index, CS_WORKING, slab, .scratch = scratch};
    for (const cs_held_box *box = holding->boxes; box < holding->boxes + holding->count; box++)
        CS_TRY(place(&self, &(cs_piece){.box = box->global}, &box->local));
    return CS_OK;
}

cs_status cs_reader_check_fingerprint(const cs_reader *reader, size_t index, cs_role role,
                                      uint32_t remainder) {
    const cs_catalog *catalog = &reader->contents->catalog;
    const cs_tensor *tensor = &catalog->tensors[index];
    if (!catalog->has_fingerprints ||
        cs_crc_finish(remainder, cs_tensor_bytes(tensor, role)) == tensor->fingerprint[role])
        return CS_OK;
    return cs_fail(CS_DAMAGED, "%s: %s (%s) does not match its fingerprint", reader->contents->path,
                   tensor->name, cs_role_name(role));
}

static cs_status check_tensor(const cs_reader *reader, size_t index, cs_role role) {
    const cs_tensor *tensor = &reader->contents->catalog.tensors[index];
    const cs_read_tally *tally = tally_of(reader, index, role);
    if (tally->replicas.elements > 0)
        return cs_fail(
            CS_DAMAGED,
            "%s: the replicas of %s (%s) on ranks %d and %d differ, by up to %g; restore "
            "those ranks' files from a copy",
            reader->contents->path, tensor->name, cs_role_name(role), tally->holders[0],
            tally->holders[1], tally->replicas.largest);
    bool read_whole = tally->elements > 0 && tally->elements == cs_shape_count(&tensor->shape);
    return read_whole ? cs_reader_check_fingerprint(reader, index, role, tally->remainder) : CS_OK;
}

cs_status cs_reader_end(cs_reader *reader) {
    cs_store *store = reader->contents->store;
    cs_status status = CS_OK;
    for (size_t i = (size_t)reader->tensors.begin; i < (size_t)reader->tensors.end; i++)
        CS_FOR_EACH_ROLE (role)
            if (status == CS_OK)
                status = cs_tolerate(reader->problems, check_tensor(reader, i, role));

    /* Where a tensor is wrong, a file that is wrong too tells the user what to restore. */
    char finding[CS_MESSAGE_SIZE];
    snprintf(finding, sizeof finding, "%s", cs_last_error());
    for (size_t i = 0; i < store->file_count; i++) {
        cs_status verdict = cs_tolerate(reader->problems, cs_data_file_end_pass(&store->files[i]));
        if (verdict != CS_OK)
            return status == CS_OK ? verdict : cs_fail(verdict, "%s. %s", finding, cs_last_error());
    }
    return status;
}
