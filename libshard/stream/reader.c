#include "stream/reader.h"

#include "base/crc32c.h"
#include "base/memory.h"
#include "stream/gather.h"
#include "tensor/compress/blocks.h"

#include <assert.h>
#include <stdio.h>

#define MAX_GAP 4096    /* reading this many bytes costs less than another read */
#define MIN_SCRATCH 256 /* room for a few elements of any dtype, twice over */

static cs_status begin_other(cs_reader *reader, const cs_store *store) {
    /* NOLINTNEXTLINE(bugprone-sizeof-expression): it is an array of pointers */
    CS_TRY(CS_GROW(reader->others, reader->other_count));
    CS_TRY(CS_NEW(reader->others[reader->other_count], 1));
    return cs_reader_begin(reader->others[reader->other_count++], store, reader->context, NULL);
}

/* The reader that checks what is read from `store`, for a piece that `reader` has come upon. */
static cs_reader *reader_of(const cs_store *store, cs_reader *reader) {
    for (size_t i = 0; reader && i < reader->other_count; i++)
        if (reader->others[i]->store == store)
            return reader->others[i];
    return reader;
}

cs_status cs_reader_begin(cs_reader *reader, const cs_store *store, const cs_context *context,
                          const cs_range *tensors) {
    const cs_store *base = cs_store_base(store);
    *reader = (cs_reader){store, base, context, .lock = PTHREAD_MUTEX_INITIALIZER};
    if (base->catalog->has_fingerprints)
        reader->tensors =
            tensors && store == base ? *tensors : (cs_range){0, (int64_t)base->catalog->count};
    for (size_t i = 0; i < base->file_count; i++)
        cs_data_file_begin_pass(&base->files[i]);
    CS_TRY(CS_NEW(reader->tallies, cs_range_length(reader->tensors)));
    for (; store; store = store->inner)
        for (size_t i = 0; i < store->other_count; i++)
            CS_TRY(begin_other(reader, store->others[i]));
    return CS_OK;
}

static cs_read_tally *tally_of(const cs_reader *reader, size_t index, cs_role role) {
    assert(reader->tensors.begin <= (int64_t)index && (int64_t)index < reader->tensors.end);
    return &reader->tallies[(int64_t)index - reader->tensors.begin][role];
}

void cs_reader_free(cs_reader *reader) {
    for (size_t i = 0; i < reader->other_count; i++) {
        cs_reader_free(reader->others[i]);
        free(reader->others[i]);
    }
    free((void *)reader->others);
    free(reader->tallies);
    reader->others = NULL;
    reader->other_count = 0;
    reader->tallies = NULL;
}

void cs_reader_remember(cs_reader *reader, cs_memo *memo) {
    CS_MEMO_ARRAY(memo, reader->tallies, (size_t)cs_range_length(reader->tensors));
    cs_store_remember(reader->base, memo);
    for (size_t i = 0; i < reader->other_count; i++)
        cs_reader_remember(reader->others[i], memo);
}

/* ---- Assembling ----
 *
 * The store lists a tensor's pieces, and each fills its part of the wanted range: from a file, or
 * by assembling part of a tensor of the inner store in the same way. So the recursion ends at the
 * base store, where what was read is added to the checks. */

/* Rows of one tensor, on their way into memory. */
typedef struct {
    cs_reader *reader; /* NULL outside a pass */
    cs_ref tensor;
    cs_check check;
    const cs_box *wanted; /* if not NULL, the pieces outside it may be left out */
    cs_rows rows;
    char *to;
    cs_scratch scratch;
    int64_t covered; /* how many elements have been filled */
    bool has_replicas;
} assembly;

static cs_status assemble(assembly *self);

/* Where a piece's values come from. */
typedef struct {
    const assembly *assembly;
    const cs_piece *piece;
    cs_check check;
    const cs_box *wanted; /* of the piece's source, or NULL */
} supply;

static cs_status read_file(const supply *self, char *to, cs_rows rows) {
    cs_data_file *file = self->piece->file;
    cs_ref tensor = self->assembly->tensor;
    cs_dtype dtype = cs_ref_dtype(tensor);
    for (int64_t i = 0; i < rows.count; i++)
        CS_TRY(cs_data_file_read(
            file, self->piece->offset + cs_dtype_bytes(dtype, rows.first.begin + i * rows.stride),
            to + cs_dtype_bytes(dtype, i * rows.pitch),
            cs_dtype_bytes(dtype, cs_range_length(rows.first)), self->check));
    const cs_reader *reader = self->assembly->reader;
    return cs_blame(reader && !reader->problems ? cs_data_file_verdict(file) : CS_OK,
                    "at or near %s", cs_ref_tensor(tensor)->name);
}

static cs_status read_supply(void *user, void *to, cs_rows rows, cs_scratch scratch) {
    const supply *self = user;
    if (self->piece->file)
        return read_file(self, to, rows);
    cs_reader *reader = reader_of(self->piece->source.store, self->assembly->reader);
    return assemble(&(assembly){reader, self->piece->source, self->check, self->wanted, rows, to,
                                .scratch = scratch});
}

/* The input goes through one half of the scratch, a part at a time. */
static cs_status compute(supply *from, const cs_slab *slab, cs_scratch scratch) {
    const cs_piece *piece = from->piece;
    cs_ref tensor = from->assembly->tensor;
    uint64_t spare[MIN_SCRATCH / sizeof(uint64_t)];
    if (scratch.size < sizeof spare)
        scratch = (cs_scratch){(char *)spare, sizeof spare};
    if (piece->derive)
        return piece->derive(slab->data, tensor, slab->range, from->assembly->reader, scratch);
    if (!piece->source.store)
        return piece->compute(slab->data, tensor, slab->range, NULL, scratch);
    size_t half = scratch.size / 128 * 64;
    cs_scratch rest = {scratch.memory + half, scratch.size - half};
    int64_t step = (int64_t)half * 8 / cs_dtype_bits(cs_ref_dtype(piece->source));
    for (int64_t at = slab->range.begin; at < slab->range.end; at += step) {
        cs_range part = {at, CS_MIN(at + step, slab->range.end)};
        CS_TRY(read_supply(from, scratch.memory, cs_one_row(part), rest));
        CS_TRY(piece->compute(cs_slab_at(slab, at), tensor, part, scratch.memory, scratch));
    }
    return CS_OK;
}

static bool is_here(const cs_piece *piece) {
    return piece->file || piece->source.store || piece->compute || piece->derive;
}

/* The box of a piece's source that a box of its tensor needs, found from two opposite corners. */
static cs_box box_in_source(const cs_piece *piece, const cs_box *wanted) {
    int64_t first = piece->first, last = piece->first;
    for (int d = 0; d < piece->shape->ndim; d++) {
        int64_t begin = wanted->offset[d] - piece->box.offset[d];
        first += CS_MAX(begin, 0) * piece->strides[d];
        last += (CS_MIN(begin + wanted->size[d], piece->box.size[d]) - 1) * piece->strides[d];
    }
    const cs_shape *shape = &cs_ref_tensor(piece->source)->shape;
    cs_box box = {0};
    for (int d = shape->ndim; d-- > 0; first /= shape->dims[d], last /= shape->dims[d]) {
        box.offset[d] = first % shape->dims[d];
        box.size[d] = last % shape->dims[d] - box.offset[d] + 1;
    }
    return box;
}

static cs_status place_in_slab(assembly *self, const cs_piece *piece, const cs_slab *slab) {
    cs_slice slice;
    if (!cs_slab_slice(&slice, slab, &piece->box))
        return CS_OK;
    if (!is_here(piece))
        return self->reader && self->reader->problems
                   ? CS_OK
                   : cs_fail(CS_DAMAGED, "%s: %s needs the files of a rank that is not there",
                             self->tensor.store->path, cs_ref_tensor(self->tensor)->name);
    self->covered += cs_range_length(slice.part);

    bool is_read_once = piece->file ? !piece->strides : piece->is_exclusive;
    supply from = {self, piece,
                   .check =
                       self->check == CS_CHECK_NOW && !is_read_once ? CS_CHECK_LATER : self->check};
    if (piece->compute || piece->derive)
        return compute(&from, slab, self->scratch);
    if (piece->file && !piece->strides) {
        void *packed = slice.in_place ? slice.in_place : self->scratch.memory;
        CS_TRY(read_file(&from, packed, cs_one_row(slice.part)));
        cs_slice_unpack(&slice, slab, packed);
        return CS_OK;
    }
    cs_box needed;
    if (self->wanted && piece->is_box_of_source &&
        piece->shape == &cs_ref_tensor(self->tensor)->shape) {
        needed = box_in_source(piece, self->wanted);
        from.wanted = &needed;
    }
    /* A compressed block is decoded whole, however little of it is read. */
    bool is_compressed = cs_store_base(self->tensor.store)->catalog->is_compressed;
    int64_t gap = is_compressed ? (int64_t)cs_dtype_bytes(slab->dtype, CS_STRIPE_LENGTH) : MAX_GAP;
    return cs_gather(slab, piece, slice.part,
                     &(cs_array){read_supply, &from, piece->is_exclusive ? 0 : gap}, self->scratch);
}

static cs_slab row_of(const assembly *self, const cs_shape *shape, int64_t row) {
    cs_dtype dtype = cs_ref_dtype(self->tensor);
    return (cs_slab){shape, cs_range_shift(self->rows.first, row * self->rows.stride), dtype,
                     self->to + cs_dtype_bytes(dtype, row * self->rows.pitch)};
}

static bool is_left_out(const cs_piece *piece, cs_ref tensor, const cs_box *wanted) {
    bool has_own_shape = piece->shape == &cs_ref_tensor(tensor)->shape;
    return piece->rank != piece->first_rank ||
           (wanted && has_own_shape &&
            !cs_boxes_intersect(wanted, &piece->box, piece->shape->ndim));
}

static cs_status place(void *user, const cs_piece *piece) {
    assembly *self = user;
    self->has_replicas |= piece->rank != piece->first_rank;
    if (is_left_out(piece, self->tensor, self->wanted))
        return CS_OK;
    for (int64_t row = 0; row < self->rows.count; row++) {
        cs_slab slab = row_of(self, piece->shape, row);
        CS_TRY(place_in_slab(self, piece, &slab));
    }
    return CS_OK;
}

static cs_status check_replica(void *user, const cs_piece *piece) {
    const assembly *self = user;
    cs_slab slab = row_of(self, piece->shape, 0);
    cs_slice slice;
    if (piece->rank == piece->first_rank || !piece->file ||
        !cs_slab_slice(&slice, &slab, &piece->box))
        return CS_OK;
    /* A replica that differs says more than the checksum that it also fails: that can wait. */
    const char *copy = self->scratch.memory;
    CS_TRY(cs_data_file_read(piece->file, piece->offset + slice.offset, self->scratch.memory,
                             slice.size, CS_CHECK_NOW));
    if (self->covered < cs_range_length(slab.range))
        return CS_OK;

    cs_mismatch mismatch = {0};
    while (slice.runs.left > 0) {
        cs_range run = cs_runs_peek(&slice.runs);
        cs_compare(&mismatch, cs_slab_at(&slab, slab.range.begin + run.begin), slab.dtype, copy,
                   slab.dtype, cs_range_length(run), (cs_tolerance){0, 0});
        copy += cs_dtype_bytes(slab.dtype, cs_range_length(run));
        cs_runs_advance(&slice.runs, cs_range_length(run));
    }
    if (mismatch.elements > 0) {
        cs_read_tally *tally = tally_of(self->reader, self->tensor.index, self->tensor.role);
        pthread_mutex_lock(&self->reader->lock);
        if (tally->replicas.elements == 0 || mismatch.largest > tally->replicas.largest) {
            tally->ranks[0] = piece->first_rank;
            tally->ranks[1] = piece->rank;
        }
        cs_mismatch_add(&tally->replicas, mismatch);
        pthread_mutex_unlock(&self->reader->lock);
    }
    return CS_OK;
}

static void add_to_tally(const assembly *self, cs_range span) {
    cs_slab slab = row_of(self, &cs_ref_tensor(self->tensor)->shape, 0);
    bool counts = self->check == CS_CHECK_NOW && self->covered == cs_range_length(span);
    uint32_t remainder = counts ? cs_slab_remainder(&slab) : 0;
    cs_read_tally *tally = tally_of(self->reader, self->tensor.index, self->tensor.role);
    pthread_mutex_lock(&self->reader->lock);
    tally->remainder ^= remainder;
    tally->elements += counts ? self->covered : 0;
    if (self->check == CS_CHECK_LATER)
        tally->unchecked = cs_range_hull(tally->unchecked, span);
    pthread_mutex_unlock(&self->reader->lock);
}

static cs_status compare_copies(const cs_reader *reader, cs_ref tensor, cs_range range) {
    const cs_store_ops *ops = tensor.store->ops;
    return reader && ops->compare_copies ? ops->compare_copies(tensor, range, reader->problems)
                                         : CS_OK;
}

static cs_status assemble(assembly *self) {
    cs_rows rows = self->rows;
    assert(rows.count == 1 || self->check != CS_CHECK_NOW);
    bool is_tolerant = self->reader && self->reader->problems;
    cs_piece_query query = {
        .range = {rows.first.begin, rows.first.end + (rows.count - 1) * rows.stride},
        .visit = place,
        .user = self,
        .skips_absent = is_tolerant, /* they have been reported */
        .borrows_replicas = self->wanted != NULL,
    };
    CS_TRY(compare_copies(self->reader, self->tensor, query.range));
    CS_TRY(cs_list_pieces(self->tensor, &query));
    assert(self->covered == rows.count * cs_range_length(rows.first) || is_tolerant ||
           self->wanted);
    if (!self->reader || self->tensor.store != self->reader->base ||
        !self->tensor.store->catalog->has_fingerprints)
        return CS_OK;
    query.visit = check_replica;
    if (self->has_replicas && self->check == CS_CHECK_NOW && !self->wanted)
        CS_TRY(cs_list_pieces(self->tensor, &query));
    add_to_tally(self, query.range);
    return CS_OK;
}

cs_status cs_reader_fill(cs_slab *slab, cs_reader *reader, size_t index, cs_role role,
                         cs_range range, void *buffer, cs_scratch scratch) {
    const cs_tensor *tensor = &reader->store->catalog->tensors[index];
    *slab = (cs_slab){&tensor->shape, range, tensor->dtype[role], buffer};
    return cs_reader_fill_box(slab, reader, index, role, NULL, scratch);
}

cs_status cs_reader_fill_box(const cs_slab *slab, cs_reader *reader, size_t index, cs_role role,
                             const cs_box *wanted, cs_scratch scratch) {
    assert(scratch.size >= cs_slab_size(slab));
    cs_ref tensor = {reader->store, index, role};
    return assemble(&(assembly){reader, tensor, CS_CHECK_NOW, wanted, cs_one_row(slab->range),
                                slab->data, .scratch = scratch});
}

cs_status cs_reader_fill_piece(const cs_slab *slab, cs_reader *reader, cs_ref tensor,
                               const cs_piece *piece, cs_scratch scratch) {
    cs_check check = reader ? CS_CHECK_NOW : CS_CHECK_NEVER;
    if (piece->file)
        CS_TRY(compare_copies(reader, tensor, cs_ref_range(tensor)));
    return place_in_slab(&(assembly){reader, tensor, check, .scratch = scratch}, piece, slab);
}

cs_status cs_peek(void *to, cs_ref tensor, cs_range range, cs_scratch scratch) {
    return assemble(&(assembly){NULL, tensor, CS_CHECK_NEVER, .rows = cs_one_row(range), .to = to,
                                .scratch = scratch});
}

typedef struct {
    cs_ref tensor;
    const cs_box *wanted;
    int64_t elements;
} estimate;

static cs_status add_cost(void *user, const cs_piece *piece) {
    estimate *self = user;
    const cs_shape *shape = &cs_ref_tensor(self->tensor)->shape;
    if (is_left_out(piece, self->tensor, self->wanted))
        return CS_OK;
    cs_range span = cs_box_span(self->wanted, shape);
    int64_t elements = cs_range_length(cs_box_overlap(&piece->box, piece->shape, span));
    if (piece->is_box_of_source && piece->shape == shape) {
        cs_box needed = box_in_source(piece, self->wanted);
        CS_TRY(cs_box_read_cost(&elements, piece->source, &needed));
    }
    self->elements += elements;
    return CS_OK;
}

cs_status cs_box_read_cost(int64_t *elements, cs_ref tensor, const cs_box *wanted) {
    estimate self = {tensor, .wanted = wanted};
    cs_range span = cs_box_span(wanted, &cs_ref_tensor(tensor)->shape);
    CS_TRY(cs_list_pieces(tensor, &(cs_piece_query){span, add_cost, .user = &self}));
    *elements = self.elements;
    return CS_OK;
}

/* ---- Completing the checks ---- */

cs_status cs_reader_check_fingerprint(const cs_reader *reader, size_t index, cs_role role,
                                      uint32_t remainder, int64_t elements) {
    const cs_catalog *catalog = reader->base->catalog;
    const cs_tensor *tensor = &catalog->tensors[index];
    if (!catalog->has_fingerprints || elements == 0 || elements != cs_shape_count(&tensor->shape) ||
        cs_crc_finish(remainder, cs_tensor_bytes(tensor, role)) == tensor->fingerprint[role])
        return CS_OK;
    return cs_fail(CS_DAMAGED, "%s: %s (%s) does not match its fingerprint", reader->base->path,
                   tensor->name, cs_role_name(role));
}

static cs_status check_tensor(const cs_reader *reader, size_t index, cs_role role) {
    const cs_tensor *tensor = &reader->base->catalog->tensors[index];
    const cs_read_tally *tally = tally_of(reader, index, role);
    if (tally->replicas.elements > 0)
        return cs_fail(
            CS_DAMAGED,
            "%s: the replicas of %s (%s) on ranks %d and %d differ, by up to %g; restore "
            "those ranks' files from a copy",
            reader->base->path, tensor->name, cs_role_name(role), tally->ranks[0], tally->ranks[1],
            tally->replicas.largest);
    return cs_reader_check_fingerprint(reader, index, role, tally->remainder, tally->elements);
}

static cs_status complete_checks(const cs_reader *reader) {
    cs_status status = CS_OK;
    for (size_t i = (size_t)reader->tensors.begin; i < (size_t)reader->tensors.end; i++)
        CS_FOR_EACH_ROLE (role)
            if (status == CS_OK)
                status = cs_tolerate(reader->problems, check_tensor(reader, i, role));

    /* Where a tensor is wrong, a file that is wrong too tells the user what to restore. */
    char finding[CS_MESSAGE_SIZE];
    snprintf(finding, sizeof finding, "%s", cs_last_error());
    for (size_t i = 0; i < reader->base->file_count; i++) {
        cs_data_file *file = &reader->base->files[i];
        cs_status verdict = cs_tolerate(reader->problems, cs_data_file_end_pass(file));
        if (verdict == CS_OK && status != CS_OK)
            verdict = cs_deferred_complete(file, NULL, 0);
        if (verdict != CS_OK)
            return status == CS_OK ? verdict : cs_fail(verdict, "%s. %s", finding, cs_last_error());
    }
    return status;
}

static cs_status read_tile(void *reader, cs_tile *tile) {
    cs_slab slab;
    return cs_reader_fill(&slab, reader, cs_item_index(tile->item), cs_item_role(tile->item),
                          tile->range, tile->buffers[0], cs_tile_scratch(tile, 1));
}

cs_status cs_read_pass(cs_reader *reader, const cs_store *store, cs_problems *problems,
                       const cs_job *job, const cs_context *context) {
    cs_status status = cs_reader_begin(reader, store, context, NULL);
    reader->problems = problems;
    if (status == CS_OK && (status = cs_stream(job, context)) == CS_OK)
        status = cs_reader_end(reader);
    cs_reader_free(reader);
    return status;
}

static cs_status widen_span(void *span, const cs_piece *piece) {
    if (is_here(piece) && cs_box_count(&piece->box, piece->shape->ndim) > 0)
        *(cs_range *)span =
            cs_range_hull(*(cs_range *)span, cs_box_span(&piece->box, piece->shape));
    return CS_OK;
}

/* Checks what an `earlier` pass has read without checks, or with NULL all that is here. */
static cs_status check_ranges(const cs_store *store, const cs_reader *earlier,
                              const cs_context *context, cs_problems *problems) {
    cs_range tensors = earlier ? earlier->tensors : (cs_range){0, (int64_t)store->catalog->count};
    CS_SCOPED(cs_tiling) tiling = {.budget = cs_budget_make(context, 0)};
    CS_FOR_EACH_ROLE (role) {
        for (size_t i = (size_t)tensors.begin; i < (size_t)tensors.end; i++) {
            cs_ref tensor = {store, i, role};
            cs_dtype dtype = cs_ref_dtype(tensor);
            if (dtype == CS_NO_DTYPE)
                continue;
            cs_range span = earlier ? tally_of(earlier, i, role)->unchecked : (cs_range){0, 0};
            cs_piece_query query = {cs_ref_range(tensor), widen_span, &span, .skips_absent = true};
            if (!earlier)
                CS_TRY(cs_list_pieces(tensor, &query));
            CS_TRY(cs_tiling_add(&tiling, cs_item_of(i, role), span, dtype,
                                 cs_room_for(dtype, dtype)));
        }
    }
    cs_reader reader;
    cs_job job = {"verifying", &tiling, .state = &reader, .work = read_tile};
    return tiling.tiles > 0 ? cs_read_pass(&reader, store, problems, &job, context) : CS_OK;
}

cs_status cs_check_store(const cs_store *store, const cs_context *context, cs_problems *problems) {
    return check_ranges(store, NULL, context, problems);
}

cs_status cs_reader_end(cs_reader *reader) {
    for (size_t i = 0; i < reader->other_count; i++)
        CS_TRY(cs_reader_end(reader->others[i]));
    CS_TRY(complete_checks(reader));
    return check_ranges(reader->base, reader, reader->context, reader->problems);
}
