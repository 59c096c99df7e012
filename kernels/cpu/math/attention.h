/* What attention's two passes share. Both work on tiles of scores, a few queries by a few keys,
 * and never visit a tile that the mask hides altogether. */
#ifndef CS_CPU_MATH_ATTENTION_H
#define CS_CPU_MATH_ATTENTION_H

#include "cpu/blas.h"
#include "cpu/footprint.h"
#include "cpu/math/arrays.h"
#include "cpu/math/functions.h"

#include <inttypes.h>

enum { TILE_QUERIES = 64, TILE_KEYS = 256, LARGEST_HEAD = CS_CPU_LARGEST_HEAD };
/* From one row of a tile to the next. A whole vector can be read and written from any score on. */
enum { TILE_STRIDE = TILE_KEYS + 16 };

/* Positions in a sample. */
typedef struct {
    int64_t start, end;
} span;

typedef struct {
    int64_t sample, head;
    span queries, keys;
} score_tile;

static inline int64_t size_of(span positions) {
    return positions.end - positions.start;
}

static inline span overlap(span a, span b) {
    int64_t start = CS_MAX(a.start, b.start), end = CS_MIN(a.end, b.end);
    return (span){start, CS_MAX(start, end)};
}

/* From `start` up to the next multiple of `size`, or to `end` if that comes first. */
static inline span tile_from(int64_t start, int64_t size, int64_t end) {
    return (span){start, CS_MIN(start - start % size + size, end)};
}

#define FOR_EACH_TILE(tile, positions, size)                                                       \
    for ((tile) = tile_from((positions).start, size, (positions).end); size_of(tile) > 0;          \
         (tile) = tile_from((tile).end, size, (positions).end))

/* The keys that any of the queries sees. */
static inline span keys_seen(const cs_attention *attention, span queries) {
    int64_t first = attention->window > 0 ? queries.start - attention->window + 1 : 0;
    return (span){CS_MAX(first, 0), queries.end};
}

/* One query's row of a tile. */
typedef struct {
    int64_t first_column, count; /* of the keys that it sees */
    int64_t first_key;
    dropout_row dropout;
} score_row;

static inline score_row row_of(const cs_attention *attention, const score_tile *tile, int64_t row) {
    int64_t query = tile->queries.start + row;
    span seen = overlap(keys_seen(attention, (span){query, query + 1}), tile->keys);
    return (score_row){
        .first_column = size_of(seen) > 0 ? seen.start - tile->keys.start : 0,
        .count = size_of(seen),
        .first_key = seen.start,
        .dropout = dropout_row_of(&attention->dropout, tile->sample * attention->length + query,
                                  attention->first_head + tile->head),
    };
}

/* Zeroes the rest of a row of a tile. */
static inline void clear_unseen(float *values, const score_tile *tile, const score_row *row) {
    int64_t end = row->first_column + row->count;
    memset(values, 0, bytes_of(CS_F32, row->first_column));
    memset(values + end, 0, bytes_of(CS_F32, size_of(tile->keys) - end));
}

/* One head of one token, in an array with `stride` from token to token. */
static inline void *head_at(const cs_attention *attention, const void *array, int64_t stride,
                            int64_t sample, int64_t position, int64_t head) {
    int64_t token = sample * attention->length + position;
    return element(array, attention->dtype, token * stride + head * attention->head_size);
}

/* The tile's [queries, head_size] of q or dy in fp32, for which `space` may be used. */
static inline cs_operand query_rows(float *space, const cs_attention *attention,
                                    const score_tile *tile, const void *array, int64_t stride) {
    void *first = head_at(attention, array, stride, tile->sample, tile->queries.start, tile->head);
    return widened(space, (cs_operand){first, stride, false}, attention->dtype,
                   size_of(tile->queries), attention->head_size);
}

/* The same for its [keys, head_size] of k or v. */
static inline cs_operand key_rows(float *space, const cs_attention *attention,
                                  const score_tile *tile, const void *array) {
    int64_t kv_head = tile->head / (attention->heads / attention->kv_heads);
    int64_t stride = attention->kv_stride;
    void *first = head_at(attention, array, stride, tile->sample, tile->keys.start, kv_head);
    return widened(space, (cs_operand){first, stride, false}, attention->dtype, size_of(tile->keys),
                   attention->head_size);
}

static inline float *log_sums_of(const cs_attention *attention, const score_tile *tile) {
    int64_t head = tile->sample * attention->heads + tile->head;
    return attention->log_sums + head * attention->length + tile->queries.start;
}

/* products [queries, keys] = scale * of_queries x of_keys^T */
static inline void pair_up(float *products, const cs_attention *attention, const score_tile *tile,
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

typedef enum { BY_QUERY, BY_KEY } mixing;

/* sums [queries, head_size] += weights x rows, or sums [keys, head_size] += weights^T x rows. */
static inline void mix(float *sums, const cs_attention *attention, const score_tile *tile,
                       mixing direction, const float *weights, cs_operand rows) {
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

static inline cs_status check_attention(const cs_attention *attention) {
    if (attention->head_size > LARGEST_HEAD)
        return cs_fail(CS_UNSUPPORTED,
                       "attention heads of size %" PRId64 " are too large; a CPU takes up to %d",
                       attention->head_size, LARGEST_HEAD);
    return cs_blas_check_size(CS_MAX(attention->q_stride, attention->kv_stride));
}

#endif
