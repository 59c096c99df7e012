/* Cross-entropy over a vocabulary that ranks may share. */
#include "cpu/math/arrays.h"
#include "cpu/math/table.h"
#include "cpu/parallel.h"

enum { RUN = 512 }; /* terms that are added in fp32, before a large sum could swallow them */

typedef struct {
    cs_logits logits;
    cs_logit_summary *summaries;
    cs_cross_entropy result;
} loss_job;

typedef struct {
    float *x;
    float cap;
} cap_job;

static void cap_values(const void *argument, int64_t start, int64_t end, void *scratch) {
    (void)scratch;
    const cap_job job = *(const cap_job *)argument;
    FOR_EACH_VECTOR (i, start, end) {
        store(job.x, CS_F32, i, end, soft_capped(load(job.x, CS_F32, i, end), job.cap));
    }
}

cs_status ON_PATH(soft_cap)(cs_device *device, float *x, int64_t count, float cap) {
    cs_parallel(device, count, CS_GRAIN, cap_values, &(cap_job){x, cap});
    return CS_OK;
}

/* Where the row's target is among these columns, or -1. */
static int64_t target_column(const cs_logits *logits, int64_t row) {
    int64_t column = logits->targets[row] - logits->first;
    return column >= 0 && column < logits->count ? column : -1;
}

/* The largest of some floats that is not a NaN, or -infinity. */
static float largest_of(const float *x, int64_t count) {
    floats largest = splat(-INFINITY);
    FOR_EACH_VECTOR (i, 0, count) {
        largest = larger(keep_first(load(x, CS_F32, i, count), count - i, -INFINITY), largest);
    }
    return largest_lane(largest);
}

static float sum_of_exponentials(const float *x, int64_t count, float shift) {
    double total = 0;
    for (int64_t start = 0; start < count; start += RUN) {
        int64_t end = CS_MIN(start + RUN, count);
        floats sum = {0};
        FOR_EACH_VECTOR (i, start, end) {
            sum += keep_first(exponential(load(x, CS_F32, i, end) - shift), end - i, 0);
        }
        total += sum_of_lanes(sum);
    }
    return (float)total;
}

static void summarize_rows(const void *argument, int64_t start, int64_t end, void *scratch) {
    (void)scratch;
    const loss_job *job = argument;
    const cs_logits *logits = &job->logits;
    for (int64_t row = start; row < end; row++) {
        cs_logit_summary summary = {.largest = -INFINITY};
        if (logits->count > 0) {
            const float *x = logits->logits + row * logits->stride;
            int64_t target = target_column(logits, row);
            summary.largest = largest_of(x, logits->count);
            summary.sum = sum_of_exponentials(x, logits->count, finite_shift(summary.largest));
            summary.target = target < 0 ? 0 : x[target];
        }
        job->summaries[row] = summary;
    }
}

cs_status ON_PATH(summarize_logits)(cs_device *device, cs_logit_summary *summaries,
                                    const cs_logits *logits) {
    loss_job job = {.logits = *logits, .summaries = summaries};
    cs_parallel_rows(device, logits->rows, CS_MAX(logits->count, 1), summarize_rows, &job);
    return CS_OK;
}

static cs_logit_summary whole_row(const loss_job *job, int64_t row) {
    const cs_logit_summary *summaries = job->result.summaries + row;
    cs_logit_summary whole = {.largest = -INFINITY};
    for (int part = 0; part < job->result.parts; part++)
        whole.largest = fmaxf(whole.largest, summaries[part * job->logits.rows].largest);
    for (int part = 0; part < job->result.parts; part++) {
        cs_logit_summary summary = summaries[part * job->logits.rows];
        whole.sum += summary.sum * expf(summary.largest - whole.largest);
        whole.target += summary.target;
    }
    return whole;
}

static void write_gradient(const loss_job *job, int64_t row, cs_logit_summary whole) {
    cs_dtype dtype = job->result.dtype;
    int64_t count = job->logits.count, target = target_column(&job->logits, row);
    const float *x = job->logits.logits + row * job->logits.stride;
    void *gradient = element(job->result.gradient, dtype, row * job->logits.stride);
    if (job->logits.targets[row] == CS_NO_TARGET) {
        memset(gradient, 0, bytes_of(dtype, count));
        return;
    }
    float gain = job->result.scale / whole.sum, cap = job->result.cap;
    FOR_EACH_VECTOR (i, 0, count) {
        floats logits = load(x, CS_F32, i, count);
        store(gradient, dtype, i, count,
              exponential(logits - whole.largest) * gain * cap_slope(logits, cap));
    }
    if (target >= 0) {
        float excess = expf(whole.target - whole.largest) - whole.sum;
        store(gradient, dtype, target, target + 1,
              excess * gain * cap_slope(splat(whole.target), cap));
    }
}

static void score_rows(const void *argument, int64_t start, int64_t end, void *scratch) {
    (void)scratch;
    const loss_job *job = argument;
    for (int64_t row = start; row < end; row++) {
        cs_logit_summary whole = whole_row(job, row);
        bool counted = job->logits.targets[row] != CS_NO_TARGET;
        job->result.losses[row] = counted ? whole.largest - whole.target + logf(whole.sum) : 0;
        if (job->result.gradient && job->logits.count > 0)
            write_gradient(job, row, whole);
    }
}

cs_status ON_PATH(cross_entropy)(cs_device *device, const cs_cross_entropy *result,
                                 const cs_logits *logits) {
    loss_job job = {.logits = *logits, .result = *result};
    cs_parallel_rows(device, logits->rows, CS_MAX(logits->count, 1), score_rows, &job);
    return CS_OK;
}
