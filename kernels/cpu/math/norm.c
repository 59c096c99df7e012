/* Layer and RMS normalisation. */
#include "cpu/math/arrays.h"
#include "cpu/math/table.h"
#include "cpu/parallel.h"

typedef struct {
    cs_norm norm;
    void *y; /* or the moments */
    cs_norm_gradients gradients;
    const void *dy;
} norm_job;

INLINE float mean_of(const void *x, cs_dtype dtype, int64_t width) {
    floats sum = {0};
    FOR_EACH_VECTOR (i, 0, width) {
        sum += load(x, dtype, i, width);
    }
    return sum_of_lanes(sum) / (float)width;
}

INLINE float variance_of(const void *x, cs_dtype dtype, int64_t width, float mean) {
    floats sum = {0};
    FOR_EACH_VECTOR (i, 0, width) {
        floats centred = keep_first(load(x, dtype, i, width) - mean, width - i, 0);
        sum = multiply_add(centred, centred, sum);
    }
    return sum_of_lanes(sum) / (float)width;
}

INLINE floats weighted(floats x, const cs_norm *norm, int64_t i) {
    if (!norm->weight)
        return x;
    return x * (load(norm->weight, norm->dtype, i, norm->width) + norm->weight_offset);
}

static void normalize_rows(const void *argument, int64_t start, int64_t end, void *scratch) {
    (void)scratch;
    const norm_job *job = argument;
    const cs_norm norm = job->norm;
    cs_dtype dtype = norm.dtype;
    int64_t width = norm.width;
    for (int64_t row = start; row < end; row++) {
        const void *x = element(norm.x, dtype, row * width);
        void *y = element(job->y, dtype, row * width);
        float mean = norm.rms ? 0 : mean_of(x, dtype, width);
        float variance = norm.moments ? norm.moments[row] / (float)norm.parts
                                      : variance_of(x, dtype, width, mean);
        float scale = 1 / sqrtf(variance + norm.epsilon);
        norm.statistics[2 * row] = mean;
        norm.statistics[2 * row + 1] = scale;
        FOR_EACH_VECTOR (i, 0, width) {
            floats value = weighted((load(x, dtype, i, width) - mean) * scale, &norm, i);
            if (norm.bias)
                value += load(norm.bias, dtype, i, width);
            store(y, dtype, i, width, value);
        }
    }
}

cs_status ON_PATH(norm)(cs_device *device, void *y, const cs_norm *norm) {
    norm_job job = {.norm = *norm, .y = y};
    cs_parallel_rows(device, norm->rows, norm->width, normalize_rows, &job);
    return CS_OK;
}

static void find_moments(const void *argument, int64_t start, int64_t end, void *scratch) {
    (void)scratch;
    const norm_job *job = argument;
    const cs_norm norm = job->norm;
    for (int64_t row = start; row < end; row++) {
        int64_t first = row * norm.width, last = first + norm.width;
        floats sum = {0};
        FOR_EACH_VECTOR (i, first, last) {
            floats x = load(norm.x, norm.dtype, i, last);
            floats other =
                job->dy ? weighted(load(job->dy, norm.dtype, i, last), &norm, i - first) : x;
            sum = multiply_add(x, other, sum);
        }
        ((float *)job->y)[row] = sum_of_lanes(sum) / (float)norm.width;
    }
}

cs_status ON_PATH(norm_moments)(cs_device *device, float *moments, const void *dy,
                                const cs_norm *norm) {
    norm_job job = {.norm = *norm, .y = moments, .dy = dy};
    cs_parallel_rows(device, norm->rows, norm->width, find_moments, &job);
    return CS_OK;
}

/* With n the normalised x: dweight += the rows of dy n, and dbias += the rows of dy. */
static void parameter_gradients(const void *argument, int64_t start, int64_t end, void *scratch) {
    (void)scratch;
    const norm_job *job = argument;
    const cs_norm norm = job->norm;
    floats dweight[CS_STRIP / LANES] = {0}, dbias[CS_STRIP / LANES] = {0};
    for (int64_t row = 0; row < norm.rows; row++) {
        const void *x = element(norm.x, norm.dtype, row * norm.width);
        const void *dy = element(job->dy, norm.dtype, row * norm.width);
        float mean = norm.statistics[2 * row], scale = norm.statistics[2 * row + 1];
        for (int64_t i = start, slot = 0; i < end; i += LANES, slot++) {
            floats normal = (load(x, norm.dtype, i, end) - mean) * scale;
            floats gradient = load(dy, norm.dtype, i, end);
            dweight[slot] = multiply_add(gradient, normal, dweight[slot]);
            dbias[slot] += gradient;
        }
    }
    for (int64_t i = start, slot = 0; i < end; i += LANES, slot++) {
        if (job->gradients.weight)
            add_to(job->gradients.weight, CS_F32, i, end, dweight[slot]);
        if (job->gradients.bias)
            add_to(job->gradients.bias, CS_F32, i, end, dbias[slot]);
    }
}

/* With dn = dy weight: dx = (dn - mean(dn) - n mean(dn n)) / deviation. RMS has no mean(dn). */
static void input_gradients(const void *argument, int64_t start, int64_t end, void *scratch) {
    (void)scratch;
    const norm_job *job = argument;
    const cs_norm norm = job->norm;
    cs_dtype dtype = norm.dtype;
    int64_t width = norm.width;
    for (int64_t row = start; row < end; row++) {
        const void *x = element(norm.x, dtype, row * width);
        const void *dy = element(job->dy, dtype, row * width);
        void *dx = element(job->gradients.x, dtype, row * width);
        float mean = norm.statistics[2 * row], scale = norm.statistics[2 * row + 1];
        floats sum = {0}, products = {0};
        FOR_EACH_VECTOR (i, 0, width) {
            floats dnormal = weighted(load(dy, dtype, i, width), &norm, i);
            sum += dnormal;
            products = multiply_add(dnormal, load(x, dtype, i, width) - mean, products);
        }
        float shift = norm.rms ? 0 : sum_of_lanes(sum) / (float)width;
        float tilt = norm.moments ? norm.moments[row] * scale / (float)norm.parts
                                  : sum_of_lanes(products) * scale / (float)width;
        FOR_EACH_VECTOR (i, 0, width) {
            floats dnormal = weighted(load(dy, dtype, i, width), &norm, i);
            floats normal = (load(x, dtype, i, width) - mean) * scale;
            floats gradient = (dnormal - shift - normal * tilt) * scale;
            if (job->gradients.accumulate)
                gradient += load(dx, dtype, i, width);
            store(dx, dtype, i, width, gradient);
        }
    }
}

cs_status ON_PATH(norm_backward)(cs_device *device, const cs_norm_gradients *gradients,
                                 const void *dy, const cs_norm *norm) {
    norm_job job = {.norm = *norm, .gradients = *gradients, .dy = dy};
    /* The parameters come first, since dx may overwrite dy. */
    if (gradients->weight || gradients->bias)
        cs_parallel_columns(device, norm->rows, norm->width, parameter_gradients, &job);
    cs_parallel_rows(device, norm->rows, norm->width, input_gradients, &job);
    return CS_OK;
}
