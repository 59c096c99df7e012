/* Merging a LoRA adapter: W + scale * B A, in fp32. */
#include "transform/transform.h"

#include "base/memory.h"
#include "cpu/low_rank.h"

#define LINE 16  /* floats in a cache line */
#define RECENT 6 /* the adapter's tensors for one layer's experts, at most */

/* How one tensor is made. */
typedef struct {
    const cs_change *change;
    size_t replacement, a,
        b; /* in the stash. A is [rank, inputs], and B [outputs, rank], for each expert */
} recipe;

/* The product B A is added a block at a time, from the parts of the factors that fit in two panels.
 * Each element's sum has one order, so the result does not depend on the blocks. */
typedef struct {
    const recipe *factors;
    cs_stash *stash;
    int64_t rank, inputs;
    int64_t span; /* the rows or columns whose factors fit in a panel */
    float *left, *right;
    int64_t a_start, b_start; /* of this expert's factors */
} product;

/* Columns `part` of A, as `rank` rows that are `stride` apart. */
static cs_status load_a(float *to, int64_t stride, const product *self, cs_range part) {
    for (int64_t k = 0; k < self->rank; k++)
        CS_TRY(cs_stash_read(to + k * stride, self->stash, self->factors->a,
                             cs_range_shift(part, self->a_start + k * self->inputs)));
    return CS_OK;
}

static cs_status load_b(float *to, const product *self, cs_range part) {
    cs_range rows = {part.begin * self->rank, part.end * self->rank};
    return cs_stash_read(to, self->stash, self->factors->b, cs_range_shift(rows, self->b_start));
}

static cs_status load_right(cs_low_rank *job, const product *self, cs_range columns) {
    job->columns = cs_range_length(columns);
    /* An odd number of lines keeps a column's values in different sets of the cache. */
    job->right_stride = (CS_CEIL_DIV(job->columns, LINE) | 1) * LINE;
    if (!self->factors->change->is_transposed)
        return load_a(self->right, job->right_stride, self, columns);
    CS_TRY(load_b(self->left, self, columns));
    for (int64_t j = 0; j < job->columns; j++)
        for (int64_t k = 0; k < self->rank; k++)
            self->right[k * job->right_stride + j] = self->left[j * self->rank + k];
    return CS_OK;
}

static cs_status load_left(cs_low_rank *job, const product *self, cs_range rows) {
    bool is_a = self->factors->change->is_transposed;
    job->rows = cs_range_length(rows);
    job->left_row_stride = is_a ? 1 : self->rank;
    job->left_rank_stride = is_a ? job->rows : 1;
    return is_a ? load_a(self->left, job->rows, self, rows) : load_b(self->left, self, rows);
}

static cs_status add_block(float *values, const product *self, cs_range rows, cs_range columns) {
    int64_t stride = cs_range_length(columns);
    cs_low_rank job = {.rank = self->rank,
                       .left = self->left,
                       .right = self->right,
                       .scale = self->factors->change->scale};
    for (int64_t j = columns.begin; j < columns.end; j += self->span) {
        CS_TRY(load_right(&job, self, (cs_range){j, CS_MIN(columns.end, j + self->span)}));
        for (int64_t i = rows.begin; i < rows.end; i += self->span) {
            CS_TRY(load_left(&job, self, (cs_range){i, CS_MIN(rows.end, i + self->span)}));
            cs_add_low_rank(values + (i - rows.begin) * stride + (j - columns.begin), stride, &job);
        }
    }
    return CS_OK;
}

/* `range` is of the experts' products, one after another. */
static cs_status add_product(float *values, cs_range range, const recipe *factors, cs_stash *stash,
                             cs_scratch scratch) {
    const cs_change *change = factors->change;
    int64_t rank = change->a->shape.dims[0] / cs_change_experts(change);
    int64_t inputs = change->a->shape.dims[1], outputs = change->b->shape.dims[0];
    int64_t width = change->is_transposed ? outputs : inputs, size = inputs * outputs;
    int64_t panel = (int64_t)(scratch.size / 2 / sizeof(float)) / LINE * LINE;
    int64_t span = (panel / rank / LINE - 1) * LINE;
    if (span < LINE)
        return cs_fail(CS_INVALID, "the memory budget is too small for an adapter of this rank");
    float *panels = (float *)scratch.memory;
    product self = {factors, stash, rank, inputs, span, panels, .right = panels + panel};

    /* An expert has up to three blocks: the end of a row, whole rows, and the start of a row. */
    for (int64_t at = range.begin; at < range.end;) {
        int64_t row = at % size / width, column = at % width;
        int64_t left = CS_MIN(range.end - at, size - at % size);
        self.a_start = at / size * rank * inputs;
        self.b_start = at / size * rank * outputs;
        cs_range rows = {row, row + (column == 0 ? CS_MAX(left / width, 1) : 1)};
        cs_range columns = {column, CS_MIN(width, column + left)};
        CS_TRY(add_block(values + (at - range.begin), &self, rows, columns));
        at += cs_range_length(rows) * cs_range_length(columns);
    }
    return CS_OK;
}

/* What a changed tensor starts from: the fp32 master if there is one. */
static cs_ref base_of(cs_ref tensor) {
    cs_ref master = {tensor.store->inner, cs_ref_tensor(tensor)->origin, CS_MASTER};
    return cs_ref_dtype(master) != CS_NO_DTYPE ? master
                                               : (cs_ref){master.store, master.index, CS_WORKING};
}

/* Where a tensor starts in the one that transformers has in memory. */
static int64_t start_in_memory(const cs_change *change, const cs_shape *own) {
    int64_t strides[CS_MAX_DIMS] = {0};
    cs_shape_strides(strides, &change->in_memory);
    return change->place.index * strides[0] +
           change->place.row * strides[change->in_memory.ndim > own->ndim];
}

static cs_status merge(void *to, cs_ref tensor, cs_range range, const void *base,
                       cs_scratch scratch) {
    const cs_transform *self = (const cs_transform *)tensor.store;
    const recipe *steps = (const recipe *)self->recipes + tensor.index;
    range = cs_range_shift(range, start_in_memory(steps->change, &cs_ref_tensor(tensor)->shape));
    if (steps->change->replacement)
        CS_TRY(cs_stash_read(to, self->stash, steps->replacement, range));
    else
        cs_widen(to, base, cs_ref_dtype(base_of(tensor)), cs_range_length(range));
    return steps->change->a ? add_product(to, range, steps, self->stash, scratch) : CS_OK;
}

static cs_status list(cs_ref tensor, const cs_piece_query *query) {
    const recipe *recipes = ((const cs_transform *)tensor.store)->recipes;
    const cs_change *change = recipes[tensor.index].change;
    cs_piece piece = cs_piece_passed_on(tensor, cs_ref_tensor(tensor)->origin);
    piece.is_exclusive = !change->is_alias; /* its tensor is also read under its own name */
    if (cs_is_changed(change)) {
        piece.compute = merge;
        piece.verb = change->replacement ? "replaced by the adapter" : "merged with the adapter";
        piece.source = change->replacement ? (cs_ref){0} : base_of(tensor);
    }
    return query->visit(query->user, &piece);
}

static cs_status stash_from(size_t *item, cs_transform *self, const cs_adapter *adapter,
                            const cs_tensor *tensor, cs_dtype dtype) {
    cs_ref ref = {adapter->store, (size_t)(tensor - adapter->checkpoint->contents.catalog.tensors),
                  dtype == CS_F32 && tensor->dtype[CS_MASTER] == CS_F32 ? CS_MASTER : CS_WORKING};
    /* The parts of a stack follow each other, and share its factors and its replacement. */
    const cs_stash *stash = self->stash;
    for (*item = stash->count; *item > 0 && stash->count - *item < RECENT;) {
        const cs_stashed *known = &stash->items[--*item];
        if (known->tensor.store == ref.store && known->tensor.index == ref.index &&
            known->dtype == dtype)
            return CS_OK;
    }
    return cs_stash_add(item, self->stash, ref, dtype);
}

static cs_status add_recipe(recipe *made, cs_tensor *tensor, cs_transform *self,
                            const cs_adapter *adapter) {
    static const cs_change none; /* for a name that only an earlier transform has made */
    const cs_change *found = cs_adapter_find(adapter, tensor->name);
    const cs_change *change = made->change = found ? found : &none;
    if (!cs_is_changed(change))
        return CS_OK;
    cs_dtype own = tensor->dtype[CS_WORKING];
    cs_dtype start = change->replacement ? change->replacement->dtype[CS_WORKING] : own;
    bool are_floats = cs_dtype_is_castable(own) && cs_dtype_is_castable(start);
    if (change->a ? !are_floats || start == CS_F64 : !are_floats && start != own)
        return cs_fail(
            CS_UNSUPPORTED,
            "%s: the adapter cannot be merged into %s, which is in %s; FP8 weights need a "
            "{dtype}, and others a base in fp32, fp16 or bf16",
            self->store.path, change->name, cs_dtype_name(cs_dtype_is_castable(own) ? start : own));
    cs_dtype merged = change->a ? CS_F32 : start;
    tensor->rounds_to = own;
    tensor->dtype[CS_WORKING] = merged;
    tensor->dtype[CS_MASTER] = tensor->dtype[CS_MASTER] != CS_NO_DTYPE ? merged : CS_NO_DTYPE;
    tensor->dtype[CS_EXP_AVG] = tensor->dtype[CS_EXP_AVG_SQ] = CS_NO_DTYPE;
    if (change->replacement)
        CS_TRY(stash_from(&made->replacement, self, adapter, change->replacement, merged));
    if (!change->a)
        return CS_OK;
    CS_TRY(stash_from(&made->a, self, adapter, change->a, CS_F32));
    return stash_from(&made->b, self, adapter, change->b, CS_F32);
}

cs_status cs_lora_wrap(cs_store **store, const cs_adapter *adapter, cs_stash *stash) {
    const cs_catalog *source = (*store)->catalog;
    cs_transform *self;
    CS_TRY(cs_transform_begin(&self, store, list, stash));
    for (size_t i = 0; i < source->count; i++)
        CS_TRY(cs_transform_add(self, source->tensors[i].name, i));
    for (size_t t = 0, origin; t < source->ties.keys.count; t++) {
        cs_tie_info tie = cs_catalog_tie(source, t);
        CS_TRY(cs_adapter_unties(adapter, t) && cs_catalog_find(source, tie.tensor, &origin)
                   ? cs_transform_add(self, tie.alias, origin)
                   : cs_pairs_add(&self->catalog.ties, tie.alias, tie.tensor));
    }
    cs_catalog_sort(&self->catalog, NULL);
    recipe *recipes; /* by tensor */
    CS_TRY(CS_NEW(recipes, self->catalog.count));
    self->recipes = recipes;
    for (size_t i = 0; i < self->catalog.count; i++)
        CS_TRY(add_recipe(&recipes[i], &self->catalog.tensors[i], self, adapter));
    return CS_OK;
}
