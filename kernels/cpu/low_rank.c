#include "cpu/low_rank.h"

#include "base/memory.h"
#include "cpu/cast.h"

#include <string.h>

/* A block's sums stay in registers, and a band of `right` in the cache. */
enum { LANES = 8, BLOCK_ROWS = 4, BLOCK_VECTORS = 2, BLOCK_COLUMNS = 16, BAND = 512 };

typedef float vector __attribute__((vector_size(LANES * sizeof(float))));

#define INLINED __attribute__((always_inline)) static inline

INLINED void add_block(float *out, int64_t stride, const cs_low_rank *p, int64_t i, int64_t j,
                       int rows) {
    vector sums[BLOCK_ROWS][BLOCK_VECTORS] = {0};
    const float *left = p->left + i * p->left_row_stride;
    for (int64_t k = 0; k < p->rank; k++) {
        for (int64_t v = 0; v < BLOCK_VECTORS; v++) {
            vector right;
            memcpy(&right, p->right + k * p->right_stride + j + v * LANES, sizeof right);
            for (int r = 0; r < rows; r++)
                sums[r][v] += left[r * p->left_row_stride + k * p->left_rank_stride] * right;
        }
    }
    for (int r = 0; r < rows; r++) {
        for (int64_t v = 0; v < BLOCK_VECTORS; v++) {
            float *place = out + (i + r) * stride + j + v * LANES;
            vector value;
            memcpy(&value, place, sizeof value);
            value += p->scale * sums[r][v];
            memcpy(place, &value, sizeof value);
        }
    }
}

INLINED void add_rows(float *out, int64_t stride, const cs_low_rank *p, int64_t i, int rows,
                      int64_t j, int64_t end) {
    for (; j + BLOCK_COLUMNS <= end; j += BLOCK_COLUMNS)
        add_block(out, stride, p, i, j, rows);
    for (; j < end; j++) {
        for (int64_t row = i; row < i + rows; row++) {
            float sum = 0;
            for (int64_t k = 0; k < p->rank; k++)
                sum += p->left[row * p->left_row_stride + k * p->left_rank_stride] *
                       p->right[k * p->right_stride + j];
            out[row * stride + j] += p->scale * sum;
        }
    }
}

INLINED void add_all(float *out, int64_t stride, cs_low_rank p) {
    for (int64_t j = 0; j < p.columns; j += BAND) {
        int64_t i = 0, end = CS_MIN(p.columns, j + BAND);
        for (; i + BLOCK_ROWS <= p.rows; i += BLOCK_ROWS)
            add_rows(out, stride, &p, i, BLOCK_ROWS, j, end);
        for (; i < p.rows; i++)
            add_rows(out, stride, &p, i, 1, j, end);
    }
}

#ifdef __x86_64__
__attribute__((target("avx2"))) static void add_with_avx2(float *out, int64_t stride,
                                                          const cs_low_rank *product) {
    add_all(out, stride, *product);
}
#endif

void cs_add_low_rank(float *out, int64_t stride, const cs_low_rank *product) {
#ifdef __x86_64__
    if (cs_avx2_available()) {
        add_with_avx2(out, stride, product);
        return;
    }
#endif
    add_all(out, stride, *product);
}
