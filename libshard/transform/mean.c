/* The weighted mean of several checkpoints' tensors. Each term is read in turn into the scratch and
 * added in fp32, so memory does not grow with the number of sources. */
#include "transform/transform.h"

#include "base/memory.h"
#include "stream/reader.h"

#include <math.h>
#include <string.h>

typedef struct {
    size_t count; /* of sources */
    const float *weights;
    float total;
    cs_term terms[]; /* for each tensor, one from each source */
} recipes;

static bool is_averaged(cs_dtype dtype) {
    return dtype == CS_F32 || dtype == CS_BF16 || dtype == CS_F16;
}

static cs_status read_term(void *to, cs_ref tensor, cs_term term, cs_range range, cs_reader *reader,
                           cs_scratch scratch) {
    cs_piece piece = cs_piece_whole(tensor);
    piece.source = term.tensor;
    piece.is_exclusive = !term.is_alias;
    cs_slab slab = {piece.shape, range, cs_ref_dtype(term.tensor), to};
    return cs_reader_fill_piece(&slab, reader, tensor, &piece, scratch);
}

static void add_weighted(float *restrict sum, const float *restrict values, float weight,
                         int64_t count) {
    for (int64_t i = 0; i < count; i++)
        sum[i] += weight * values[i];
}

/* The scratch has three parts: for a term as it is stored, for its fp32 values, and for reading. */
static cs_status average(void *to, cs_ref tensor, cs_range range, cs_reader *reader,
                         cs_scratch scratch) {
    const recipes *self = ((const cs_transform *)tensor.store)->recipes;
    const cs_term *terms = self->terms + tensor.index * self->count;
    size_t part_size = scratch.size / 256 * 64;
    int64_t step = (int64_t)(part_size / sizeof(float));
    float *widened = (float *)(scratch.memory + part_size);
    cs_scratch rest = {scratch.memory + 2 * part_size, scratch.size - 2 * part_size};
    for (int64_t at = range.begin; at < range.end; at += step) {
        int64_t count = CS_MIN(step, range.end - at);
        float *sum = (float *)to + (at - range.begin);
        for (int64_t i = 0; i < count; i++)
            sum[i] = -0.0F; /* adding it changes nothing, not even the sign of a zero */
        for (size_t k = 0; k < self->count; k++) {
            if (self->weights[k] == 0)
                continue;
            CS_TRY(read_term(scratch.memory, tensor, terms[k], (cs_range){at, at + count}, reader,
                             rest));
            cs_widen(widened, scratch.memory, cs_ref_dtype(terms[k].tensor), count);
            add_weighted(sum, widened, self->weights[k], count);
        }
        for (int64_t i = 0; i < count; i++)
            sum[i] /= self->total;
    }
    return CS_OK;
}

/* Values that have no mean must be the same in every source. */
static cs_status agree(void *to, cs_ref tensor, cs_range range, cs_reader *reader,
                       cs_scratch scratch) {
    const recipes *self = ((const cs_transform *)tensor.store)->recipes;
    const cs_term *terms = self->terms + tensor.index * self->count;
    cs_dtype dtype = cs_ref_dtype(tensor);
    size_t half = scratch.size / 128 * 64;
    int64_t step = (int64_t)half / cs_dtype_bits(dtype) * 8;
    cs_scratch rest = {scratch.memory + half, scratch.size - half};
    for (int64_t at = range.begin; at < range.end; at += step) {
        cs_range part = {at, CS_MIN(at + step, range.end)};
        char *first = (char *)to + cs_dtype_bytes(dtype, at - range.begin);
        CS_TRY(read_term(first, tensor, terms[0], part, reader, rest));
        for (size_t k = 1; k < self->count; k++) {
            CS_TRY(read_term(scratch.memory, tensor, terms[k], part, reader, rest));
            if (memcmp(first, scratch.memory, cs_dtype_bytes(dtype, cs_range_length(part))) != 0)
                return cs_fail(CS_DAMAGED,
                               "%s differs between %s and %s, and values in %s have no mean; "
                               "dequantize FP8 and MXFP4 with {dtype}, or leave it out by {select}",
                               cs_ref_tensor(tensor)->name, tensor.store->path,
                               terms[k].tensor.store->path, cs_dtype_name(dtype));
        }
    }
    return CS_OK;
}

static cs_status list(cs_ref tensor, const cs_piece_query *query) {
    cs_piece piece = cs_piece_whole(tensor);
    piece.derive = is_averaged(cs_ref_dtype(tensor)) ? average : agree;
    piece.verb = piece.derive == average ? "averaged" : "compared with the others";
    return query->visit(query->user, &piece);
}

/* Scaling by a power of two changes no rounding, and keeps a sum of large values finite. */
void cs_mean_scale_weights(float *scaled, const double *weights, size_t count) {
    double total = 0;
    int exponent;
    for (size_t k = 0; k < count; k++)
        total += weights ? weights[k] : 1;
    frexp(total, &exponent);
    for (size_t k = 0; k < count; k++)
        scaled[k] = (float)ldexp(weights ? weights[k] : 1, -exponent);
}

cs_status cs_mean_wrap(cs_store **store, const cs_store *const *others, const float *weights,
                       size_t count) {
    const cs_catalog *source = (*store)->catalog;
    cs_transform *self;
    CS_TRY(cs_transform_begin(&self, store, list, NULL));
    self->store.others = others;
    self->store.other_count = count - 1;
    recipes *made = calloc(1, sizeof *made + source->count * count * sizeof *made->terms);
    if (!(self->recipes = made))
        return cs_out_of_memory();
    *made = (recipes){count, .weights = weights};
    for (size_t k = 0; k < count; k++)
        made->total += weights[k];
    for (size_t i = 0; i < source->count; i++)
        CS_TRY(cs_transform_add(self, source->tensors[i].name, i));
    return cs_transform_keep_ties(self);
}

cs_status cs_mean_set_term(cs_store *mean, size_t index, size_t source, cs_term term) {
    cs_transform *self = (cs_transform *)mean;
    recipes *made = self->recipes;
    cs_tensor *tensor = &self->catalog.tensors[index];
    const cs_tensor *given = cs_ref_tensor(term.tensor);
    cs_dtype own = tensor->dtype[CS_WORKING], other = given->dtype[CS_WORKING];
    if (!cs_shape_equal(&tensor->shape, &given->shape))
        return cs_fail(CS_DAMAGED, "%s has the shape %s in one, and %s in the other", tensor->name,
                       cs_shape_label(&tensor->shape).text, cs_shape_label(&given->shape).text);
    if (own != other && !(is_averaged(own) && is_averaged(other)))
        return cs_fail(CS_DAMAGED, "%s is %s in one, and %s in the other", tensor->name,
                       cs_dtype_name(cs_own_dtype(tensor)), cs_dtype_name(cs_own_dtype(given)));
    if (is_averaged(own)) {
        term.tensor.role = given->dtype[CS_MASTER] != CS_NO_DTYPE ? CS_MASTER : CS_WORKING;
        tensor->rounds_to = cs_own_dtype(tensor);
        tensor->dtype[CS_WORKING] = CS_F32;
    }
    tensor->dtype[CS_MASTER] = tensor->dtype[CS_EXP_AVG] = tensor->dtype[CS_EXP_AVG_SQ] =
        CS_NO_DTYPE;
    made->terms[index * made->count + source] = term;
    return CS_OK;
}
