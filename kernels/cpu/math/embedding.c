/* What a token's id and its position contribute: embeddings and rotations. */
#include "cpu/math/arrays.h"
#include "cpu/math/table.h"
#include "cpu/parallel.h"

typedef struct {
    cs_lookup lookup;
    void *to;
    const void *from;
} lookup_job;

static bool holds(const cs_lookup *lookup, int64_t id) {
    return id >= lookup->first && id - lookup->first < lookup->count;
}

static void look_up(const void *argument, int64_t start, int64_t end, void *scratch) {
    (void)scratch;
    const lookup_job *job = argument;
    const cs_lookup *lookup = &job->lookup;
    size_t size = bytes_of(lookup->dtype, lookup->width);
    for (int64_t row = start; row < end; row++) {
        int64_t id = lookup->ids[row];
        void *y = element(job->to, lookup->dtype, row * lookup->width);
        if (holds(lookup, id))
            memcpy(y, element(job->from, lookup->dtype, (id - lookup->first) * lookup->width),
                   size);
        else
            memset(y, 0, size);
    }
}

cs_status ON_PATH(embed)(cs_device *device, void *y, const void *table, const cs_lookup *lookup) {
    cs_parallel_rows(device, lookup->rows, lookup->width, look_up,
                     &(lookup_job){*lookup, y, table});
    return CS_OK;
}

static void scatter_columns(const void *argument, int64_t start, int64_t end, void *scratch) {
    (void)scratch;
    const lookup_job *job = argument;
    const cs_lookup lookup = job->lookup;
    for (int64_t row = 0; row < lookup.rows; row++) {
        int64_t id = lookup.ids[row];
        if (!holds(&lookup, id) || id == lookup.frozen)
            continue;
        float *sums = element(job->to, CS_F32, (id - lookup.first) * lookup.width);
        const void *dy = element(job->from, lookup.dtype, row * lookup.width);
        FOR_EACH_VECTOR (i, start, end) {
            add_to(sums, CS_F32, i, end, load(dy, lookup.dtype, i, end));
        }
    }
}

cs_status ON_PATH(embed_backward)(cs_device *device, float *dtable, const void *dy,
                                  const cs_lookup *lookup) {
    lookup_job job = {*lookup, dtable, dy};
    cs_parallel_columns(device, lookup->rows, lookup->width, scatter_columns, &job);
    return CS_OK;
}

static void rotate_tokens(const void *job, int64_t start, int64_t end, void *scratch) {
    (void)scratch;
    const cs_rotation rotation = *(const cs_rotation *)job;
    cs_dtype dtype = rotation.dtype;
    int64_t half = rotation.width / 2;
    float direction = rotation.backward ? -1 : 1;
    for (int64_t token = start; token < end; token++) {
        const float *cosines = rotation.turns + rotation.positions[token] * rotation.width;
        for (int64_t head = 0; head < rotation.heads; head++) {
            void *low =
                element(rotation.x, dtype, token * rotation.stride + head * rotation.head_stride);
            void *high = element(low, dtype, half);
            FOR_EACH_VECTOR (i, 0, half) {
                floats cosine = load(cosines, CS_F32, i, half);
                floats sine = direction * load(cosines + half, CS_F32, i, half);
                floats a = load(low, dtype, i, half), b = load(high, dtype, i, half);
                store(low, dtype, i, half, a * cosine - b * sine);
                store(high, dtype, i, half, b * cosine + a * sine);
            }
        }
    }
}

cs_status ON_PATH(rotate)(cs_device *device, const cs_rotation *rotation) {
    cs_parallel_rows(device, rotation->tokens, rotation->heads * rotation->width, rotate_tokens,
                     rotation);
    return CS_OK;
}
