/* Causal attention, tiled as in FlashAttention. The [length, length] scores exist only as one tile
 * of TILE_QUERIES by TILE_KEYS for each thread, and a tile that the mask hides altogether is never
 * visited. Backward computes each tile's weights again, from the log-sums that forward leaves. */
#include "cpu/blas.h"
#include "cpu/footprint.h"
#include "cpu/math/arrays.h"
#include "cpu/math/table.h"
#include "cpu/parallel.h"

#include <inttypes.h>

enum { TILE_QUERIES = 64, TILE_KEYS = 256, LARGEST_HEAD = CS_CPU_LARGEST_HEAD };
/* From one row of a tile to the next. A whole vector can be read and written from any score on. */
enum { TILE_STRIDE = TILE_KEYS + 16 };

/* Tokens of a sample. */
typedef struct {
    int64_t start, end;
} span;

typedef struct {
    int64_t sample, head;
    span queries, keys;
} score_tile;

static int64_t size_of(span positions) {
    return positions.end - positions.start;
}

static span overlap(span a, span b) {
    int64_t start = CS_MAX(a.start, b.start), end = CS_MIN(a.end, b.end);
    return (span){start, CS_MAX(start, end)};
}

/* From `start` up to the next multiple of `size`, or to `end` if that comes first. */
static span tile_from(int64_t start, int64_t size, int64_t end) {
    return (span){start, CS_MIN(start - start % size + size, end)};
}

#define FOR_EACH_TILE(tile, positions, size)                                                       \
    for ((tile) = tile_from((positions).start, size, (positions).end); size_of(tile) > 0;          \
         (tile) = tile_from((tile).end, size, (positions).end))

/* The keys that any of the queries sees. */
static span keys_seen(const cs_attention *attention, int64_t sample, span queries) {
    return (span){cs_first_key(attention, attention->positions, sample, queries.start),
                  queries.end};
}

/* One query's row of a tile. */
typedef struct {
    int64_t first_column, count; /* of the keys that it sees */
    int64_t first_key;
    dropout_row dropout;
} score_row;

static score_row row_of(const cs_attention *attention, const score_tile *tile, int64_t row) {
    int64_t query = tile->queries.start + row;
    span seen = overlap(keys_seen(attention, tile->sample, (span){query, query + 1}), tile->keys);
    return (score_row){
        .first_column = size_of(seen) > 0 ? seen.start - tile->keys.start : 0,
        .count = size_of(seen),
        .first_key = seen.start,
        .dropout = dropout_row_of(&attention->dropout, tile->sample * attention->length + query,
                                  attention->first_head + tile->head),
    };
}

/* `seen` is a row's scores from its first column on. */
static void cap_scores(float *seen, const score_row *row, float cap) {
    if (cap == 0)
        return;
    FOR_EACH_VECTOR (i, 0, row->count) {
        store_whole(seen + i, CS_F32, soft_capped(load_whole(seen + i, CS_F32), cap));
    }
}

/* Zeroes the rest of a row of a tile. */
static void clear_unseen(float *values, const score_tile *tile, const score_row *row) {
    int64_t end = row->first_column + row->count;
    memset(values, 0, bytes_of(CS_F32, row->first_column));
    memset(values + end, 0, bytes_of(CS_F32, size_of(tile->keys) - end));
}

/* One head of one token. */
static void *head_at(const cs_attention *attention, const void *array, cs_head_strides stride,
                     int64_t sample, int64_t position, int64_t head) {
    int64_t token = sample * attention->length + position;
    return element(array, attention->dtype, token * stride.token + head * stride.head);
}

/* The tile's [queries, head_size] of q or dy in fp32, for which `space` may be used. */
static cs_operand query_rows(float *space, const cs_attention *attention, const score_tile *tile,
                             const void *array, cs_head_strides stride) {
    void *first = head_at(attention, array, stride, tile->sample, tile->queries.start, tile->head);
    return widened(space, (cs_operand){first, stride.token, false}, attention->dtype,
                   size_of(tile->queries), attention->head_size);
}

/* The same for its [keys, head_size] of k or v. */
static cs_operand key_rows(float *space, const cs_attention *attention, const score_tile *tile,
                           const void *array) {
    int64_t kv_head = tile->head / (attention->heads / attention->kv_heads);
    cs_head_strides stride = cs_kv_strides(attention);
    void *first = head_at(attention, array, stride, tile->sample, tile->keys.start, kv_head);
    return widened(space, (cs_operand){first, stride.token, false}, attention->dtype,
                   size_of(tile->keys), attention->head_size);
}

static float *log_sums_of(const cs_attention *attention, const score_tile *tile) {
    int64_t head = tile->sample * attention->heads + tile->head;
    return attention->log_sums + head * attention->length + tile->queries.start;
}

/* products [queries, keys] = scale * of_queries x of_keys^T */
static void multiply_qk(float *products, const cs_attention *attention, const score_tile *tile,
                        cs_operand of_queries, cs_operand of_keys, float scale) {
    of_keys.transposed = true;
    cs_blas_multiply(&(cs_gemm){.rows = size_of(tile->queries),
                                .columns = size_of(tile->keys),
                                .depth = attention->head_size,
                                .out = products,
                                .out_stride = TILE_STRIDE,
                                .a = of_queries,
                                .b = of_keys,
                                .scale = scale});
}

typedef enum { BY_QUERY, BY_KEY } sum_direction;

/* sums [queries, head_size] += weights x rows, or sums [keys, head_size] += weights^T x rows. */
static void add_weighted_rows(float *sums, const cs_attention *attention, const score_tile *tile,
                              sum_direction direction, const float *weights, cs_operand rows) {
    bool by_key = direction == BY_KEY;
    cs_blas_multiply(&(cs_gemm){.rows = size_of(by_key ? tile->keys : tile->queries),
                                .columns = attention->head_size,
                                .depth = size_of(by_key ? tile->queries : tile->keys),
                                .out = sums,
                                .out_stride = attention->head_size,
                                .a = {weights, TILE_STRIDE, by_key},
                                .b = rows,
                                .scale = 1,
                                .accumulate = true});
}

static cs_status check_attention(const cs_attention *attention) {
    if (attention->head_size > LARGEST_HEAD)
        return cs_fail(CS_UNSUPPORTED,
                       "attention heads of size %" PRId64 " are too large; a CPU takes up to %d",
                       attention->head_size, LARGEST_HEAD);
    return cs_blas_check_size(CS_MAX(attention->q_stride, attention->kv_stride));
}

/* ---- Forward ----
 *
 * A thread takes a tile of one head's queries through their keys with an online softmax. For each
 * query it keeps the largest score m so far, the sum l of exp(s - m), and the sum o of exp(s - m)
 * v. When m grows, l and o are rescaled. At the end, out = o / l and log_sum = m + log l. */

typedef struct {
    float scores[TILE_QUERIES * TILE_STRIDE];
    float largest[TILE_QUERIES]; /* of a query's scores so far */
    float sums[TILE_QUERIES];    /* of exp(score - largest) */
    float weighted[TILE_QUERIES * LARGEST_HEAD];
    float q[TILE_QUERIES * LARGEST_HEAD], k_or_v[TILE_KEYS * LARGEST_HEAD];
} forward_space;
_Static_assert(sizeof(forward_space) <= CS_CPU_SCRATCH, "the tiles must fit in a thread's scratch");

INLINE void store_scaled(void *to, cs_dtype dtype, const float *from, int64_t count, float factor) {
    FOR_EACH_VECTOR (i, 0, count) {
        store(to, dtype, i, count, load(from, CS_F32, i, count) * factor);
    }
}

/* Turns a row of scores into the weights of its values, not yet divided by their sum. */
static void softmax_row(forward_space *space, const cs_attention *attention, const score_tile *tile,
                        int64_t number) {
    const score_row row = row_of(attention, tile, number);
    float *scores = space->scores + number * TILE_STRIDE, *seen = scores + row.first_column;
    cap_scores(seen, &row, attention->cap);
    float before = space->largest[number];
    floats peaks = splat(before);
    FOR_EACH_VECTOR (i, 0, row.count) {
        peaks = larger(keep_first(load_whole(seen + i, CS_F32), row.count - i, before), peaks);
    }
    float largest = largest_lane(peaks), shift = finite_shift(largest);
    floats sum = {0};
    FOR_EACH_VECTOR (i, 0, row.count) {
        floats weights = exponential(load_whole(seen + i, CS_F32) - shift);
        sum += keep_first(weights, row.count - i, 0);
        store_whole(seen + i, CS_F32, weights * dropout_factors(row.dropout, row.first_key + i));
    }
    clear_unseen(scores, tile, &row);

    if (largest > before && before > -INFINITY) {
        float *weighted = space->weighted + number * attention->head_size,
              rescale = expf(before - largest);
        store_scaled(weighted, CS_F32, weighted, attention->head_size, rescale);
        space->sums[number] *= rescale;
    }
    space->largest[number] = largest;
    space->sums[number] += sum_of_lanes(sum);
}

static void attend_queries(const void *job, int64_t number, int64_t end, void *scratch) {
    (void)end;
    const cs_attention *attention = job;
    forward_space *space = scratch;
    int64_t tiles = CS_CEIL_DIV(attention->length, TILE_QUERIES), size = attention->head_size;
    /* A head's later queries see more keys, so they go first. */
    int64_t first_query = (tiles - 1 - number % tiles) * TILE_QUERIES;
    score_tile tile = {.sample = number / tiles / attention->heads,
                       .head = number / tiles % attention->heads,
                       .queries = tile_from(first_query, TILE_QUERIES, attention->length)};
    int64_t rows = size_of(tile.queries);
    for (int64_t row = 0; row < rows; row++) {
        space->largest[row] = -INFINITY;
        space->sums[row] = 0;
    }
    memset(space->weighted, 0, bytes_of(CS_F32, rows * size));

    cs_operand q = query_rows(space->q, attention, &tile, attention->q, cs_q_strides(attention));
    span seen = keys_seen(attention, tile.sample, tile.queries);
    FOR_EACH_TILE (tile.keys, seen, TILE_KEYS) {
        cs_operand k = key_rows(space->k_or_v, attention, &tile, attention->k);
        multiply_qk(space->scores, attention, &tile, q, k, attention->scale);
        for (int64_t row = 0; row < rows; row++)
            softmax_row(space, attention, &tile, row);
        cs_operand v = key_rows(space->k_or_v, attention, &tile, attention->v);
        add_weighted_rows(space->weighted, attention, &tile, BY_QUERY, space->scores, v);
    }

    for (int64_t row = 0; row < rows; row++) {
        void *out = head_at(attention, attention->out, cs_out_strides(attention), tile.sample,
                            first_query + row, tile.head);
        store_scaled(out, attention->dtype, space->weighted + row * size, size,
                     1 / space->sums[row]);
        log_sums_of(attention, &tile)[row] = space->largest[row] + logf(space->sums[row]);
    }
}

cs_status ON_PATH(attend)(cs_device *device, const cs_attention *attention) {
    CS_TRY(check_attention(attention));
    int64_t tiles = CS_CEIL_DIV(attention->length, TILE_QUERIES);
    cs_parallel(device, attention->samples * attention->heads * tiles, 1, attend_queries,
                attention);
    return CS_OK;
}

/* ---- Backward ----
 *
 *     p = exp(scale q k^T - log_sum)       dv += p^T dy
 *     ds = scale p (dy v^T - dy . out)     dq += ds k,  dk += ds^T q
 *
 * A soft cap applies to the scores in p, and its slope multiplies ds.
 *
 * One sweep over a KV head's tiles gives dq, dk and dv in five products a tile. Where there are too
 * few KV heads for the threads, or dk and dv outgrow the scratch, each strip of queries and each
 * strip of keys gets a sweep of its own instead, at seven. Both ways add the same tiles in the same
 * order, and so give the same bits. */

enum { KEY_SUMS = TILE_KEYS * LARGEST_HEAD };

typedef struct {
    float weights[TILE_QUERIES * TILE_STRIDE], dscores[TILE_QUERIES * TILE_STRIDE];
    float delta[TILE_QUERIES]; /* dy . out, which is the mean of a query's dweights */
    float q[TILE_QUERIES * LARGEST_HEAD], dy[TILE_QUERIES * LARGEST_HEAD];
    float k[TILE_KEYS * LARGEST_HEAD], v[TILE_KEYS * LARGEST_HEAD];
    float dq[TILE_QUERIES * LARGEST_HEAD], dk[KEY_SUMS], dv[KEY_SUMS];
} backward_space;
_Static_assert(sizeof(backward_space) <= CS_CPU_SCRATCH,
               "the tiles must fit in a thread's scratch");

typedef struct {
    const cs_attention *attention;
    void *dq, *dk, *dv;
    const void *dy;
} backward_job;

/* The tiles of one KV head and its query heads that lie within `queries` and `keys`. */
typedef struct {
    int64_t sample, kv_head;
    span queries, keys;
    bool gives_dq, gives_dkv;
} sweep;

static void find_delta(backward_space *space, const cs_attention *attention, const score_tile *tile,
                       cs_operand dy) {
    int64_t size = attention->head_size;
    for (int64_t row = 0; row < size_of(tile->queries); row++) {
        const void *gradient = element(dy.data, CS_F32, row * dy.stride);
        const void *out = head_at(attention, attention->out, cs_out_strides(attention),
                                  tile->sample, tile->queries.start + row, tile->head);
        floats sum = {0};
        FOR_EACH_VECTOR (i, 0, size) {
            sum = multiply_add(load(gradient, CS_F32, i, size),
                               load(out, attention->dtype, i, size), sum);
        }
        space->delta[row] = sum_of_lanes(sum);
    }
}

/* Turns a row of scores into weights, and its dy . v into the gradient of q . k. */
static void differentiate_row(backward_space *space, const cs_attention *attention,
                              const score_tile *tile, int64_t number) {
    const score_row row = row_of(attention, tile, number);
    float *weights = space->weights + number * TILE_STRIDE;
    float *dscores = space->dscores + number * TILE_STRIDE;
    float log_sum = log_sums_of(attention, tile)[number], delta = space->delta[number];
    float scale = attention->scale, cap = attention->cap;
    cap_scores(weights + row.first_column, &row, cap);
    FOR_EACH_VECTOR (i, 0, row.count) {
        int64_t column = row.first_column + i;
        floats scores = load_whole(weights + column, CS_F32);
        floats softmax = exponential(scores - log_sum), slope = scale * cap_slope(scores, cap);
        floats factors = dropout_factors(row.dropout, row.first_key + i);
        floats dsoftmax = load_whole(dscores + column, CS_F32) * factors;
        store_whole(weights + column, CS_F32, softmax * factors);
        store_whole(dscores + column, CS_F32, softmax * (dsoftmax - delta) * slope);
    }
    clear_unseen(weights, tile, &row);
    clear_unseen(dscores, tile, &row);
}

/* The sweep's part of one strip of one head's queries. */
static void sweep_queries(backward_space *space, const backward_job *job, const sweep *plan,
                          score_tile tile) {
    const cs_attention *attention = job->attention;
    int64_t size = attention->head_size, rows = size_of(tile.queries);
    span seen = overlap(keys_seen(attention, tile.sample, tile.queries), plan->keys);
    if (size_of(seen) == 0)
        return;
    cs_operand q = query_rows(space->q, attention, &tile, attention->q, cs_q_strides(attention));
    cs_operand dy = query_rows(space->dy, attention, &tile, job->dy, cs_out_strides(attention));
    find_delta(space, attention, &tile, dy);
    memset(space->dq, 0, bytes_of(CS_F32, rows * size));

    FOR_EACH_TILE (tile.keys, seen, TILE_KEYS) {
        cs_operand k = key_rows(space->k, attention, &tile, attention->k);
        cs_operand v = key_rows(space->v, attention, &tile, attention->v);
        multiply_qk(space->weights, attention, &tile, q, k, attention->scale);
        multiply_qk(space->dscores, attention, &tile, dy, v, 1);
        for (int64_t row = 0; row < rows; row++)
            differentiate_row(space, attention, &tile, row);
        if (plan->gives_dq)
            add_weighted_rows(space->dq, attention, &tile, BY_QUERY, space->dscores, k);
        if (plan->gives_dkv) {
            int64_t first = (tile.keys.start - plan->keys.start) * size;
            add_weighted_rows(space->dk + first, attention, &tile, BY_KEY, space->dscores, q);
            add_weighted_rows(space->dv + first, attention, &tile, BY_KEY, space->weights, dy);
        }
    }
    if (plan->gives_dq) {
        void *dq = head_at(attention, job->dq, cs_q_strides(attention), tile.sample,
                           tile.queries.start, tile.head);
        convert_rows(dq, attention->dtype, attention->q_stride, space->dq, CS_F32, size, rows,
                     size);
    }
}

static void store_key_sums(void *array, const float *sums, const cs_attention *attention,
                           const sweep *plan) {
    int64_t stride = attention->kv_stride, size = attention->head_size;
    void *first = head_at(attention, array, cs_kv_strides(attention), plan->sample,
                          plan->keys.start, plan->kv_head);
    convert_rows(first, attention->dtype, stride, sums, CS_F32, size, size_of(plan->keys), size);
}

static void run_sweep(backward_space *space, const backward_job *job, const sweep *plan) {
    const cs_attention *attention = job->attention;
    if (plan->gives_dkv) {
        size_t bytes = bytes_of(CS_F32, size_of(plan->keys) * attention->head_size);
        memset(space->dk, 0, bytes);
        memset(space->dv, 0, bytes);
    }
    int64_t group = attention->heads / attention->kv_heads;
    score_tile tile = {.sample = plan->sample};
    for (tile.head = plan->kv_head * group; tile.head < (plan->kv_head + 1) * group; tile.head++)
        FOR_EACH_TILE (tile.queries, plan->queries, TILE_QUERIES) {
            sweep_queries(space, job, plan, tile);
        }
    if (plan->gives_dkv) {
        store_key_sums(job->dk, space->dk, attention, plan);
        store_key_sums(job->dv, space->dv, attention, plan);
    }
}

/* `number` counts the KV heads of all samples. */
static sweep whole_sweep(const cs_attention *attention, int64_t number) {
    span all = {0, attention->length};
    return (sweep){
        number / attention->kv_heads, number % attention->kv_heads, all, all, true, true};
}

static void sweep_head(const void *argument, int64_t number, int64_t end, void *scratch) {
    (void)end;
    const backward_job *job = argument;
    sweep plan = whole_sweep(job->attention, number);
    run_sweep(scratch, job, &plan);
}

static int64_t strips_of_a_head(const cs_attention *attention) {
    return CS_CEIL_DIV(attention->length, TILE_KEYS) + CS_CEIL_DIV(attention->length, TILE_QUERIES);
}

/* The longest strips go first: those of keys from the start, then those of queries from the end. */
static void sweep_strip(const void *argument, int64_t number, int64_t end, void *scratch) {
    (void)end;
    const backward_job *job = argument;
    const cs_attention *attention = job->attention;
    int64_t heads = attention->samples * attention->kv_heads, strip = number / heads;
    sweep plan = whole_sweep(attention, number % heads);
    plan.gives_dkv = strip * TILE_KEYS < attention->length;
    plan.gives_dq = !plan.gives_dkv;
    if (plan.gives_dkv) {
        plan.keys = tile_from(strip * TILE_KEYS, TILE_KEYS, attention->length);
    } else {
        int64_t from_start = strips_of_a_head(attention) - 1 - strip;
        plan.queries = tile_from(from_start * TILE_QUERIES, TILE_QUERIES, attention->length);
    }
    run_sweep(scratch, job, &plan);
}

cs_status ON_PATH(attend_backward)(cs_device *device, void *dq, void *dk, void *dv, const void *dy,
                                   const cs_attention *attention) {
    CS_TRY(check_attention(attention));
    if (attention->length == 0)
        return CS_OK;
    backward_job job = {attention, dq, dk, dv, dy};
    int64_t heads = attention->samples * attention->kv_heads;
    int64_t threads = cs_pool_threads(device->stream);
    bool fits = attention->length * attention->head_size <= KEY_SUMS;
    if (fits && 5 * CS_CEIL_DIV(heads, threads) * threads <= 7 * heads)
        cs_parallel(device, heads, 1, sweep_head, &job);
    else
        cs_parallel(device, heads * strips_of_a_head(attention), 1, sweep_strip, &job);
    return CS_OK;
}
