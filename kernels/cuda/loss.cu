/* Cross entropy over a vocabulary that ranks may share. */
#include "cuda/gpu.h"
#include "cuda/row.cuh"

namespace {

__global__ void __launch_bounds__(max_row_threads)
    summarize_logits(cs_logit_summary *summaries, cs_logits logits) {
    int64_t row = blockIdx.x;
    const float *values = logits.logits + row * logits.stride;
    exponentials all = row_exponentials(values, 0, logits.count);
    if (threadIdx.x != 0)
        return;
    int64_t target = logits.targets[row] - logits.first;
    bool here = target >= 0 && target < logits.count;
    summaries[row] = {all.largest, all.sum, here ? values[target] : 0};
}

__device__ cs_logit_summary join_parts(const cs_cross_entropy &result, int64_t row, int64_t rows) {
    exponentials all;
    float target = 0;
    for (int part = 0; part < result.parts; part++) {
        cs_logit_summary summary = result.summaries[part * rows + row];
        all.raise_to(summary.largest);
        all.sum += summary.sum * expf(summary.largest - all.origin());
        target += summary.target;
    }
    return {all.largest, all.sum, target};
}

template <cs_dtype dtype>
__global__ void __launch_bounds__(max_row_threads)
    cross_entropy(cs_cross_entropy result, cs_logits logits) {
    constexpr int length = wide<dtype>;
    int64_t row = blockIdx.x, start = row * logits.stride;
    int64_t target = logits.targets[row] - logits.first;
    bool counted = logits.targets[row] != CS_NO_TARGET;
    cs_logit_summary whole = join_parts(result, row, logits.rows);
    if (threadIdx.x == 0)
        result.losses[row] = counted ? logf(whole.sum) + (whole.largest - whole.target) : 0;
    if (!result.gradient)
        return;
    float inverse = 1 / whole.sum;
    walk_row<length>(logits.count, [&](int64_t column, int64_t left) {
        float gradient[length] = {};
        if (counted) {
            auto values = load<CS_F32, length>(logits.logits, start + column, left);
            for (int i = 0; i < length; i++) {
                float softmax = expf(values[i] - whole.largest) * inverse;
                gradient[i] = result.scale * (column + i == target ? softmax - 1 : softmax) *
                              cap_slope(values[i], result.cap);
            }
        }
        store<dtype>(result.gradient, start + column, left, gradient);
    });
}

} // namespace

cs_status cs_cuda_summarize_logits(cs_device *device, cs_logit_summary *summaries,
                                   const cs_logits *logits) {
    cudaLaunchConfig_t grid = row_grid(logits->rows, logits->count, device);
    return LAUNCH("a summary of logits", grid, summarize_logits, summaries, *logits);
}

cs_status cs_cuda_cross_entropy(cs_device *device, const cs_cross_entropy *result,
                                const cs_logits *logits) {
    cudaLaunchConfig_t grid = row_grid(logits->rows, result->gradient ? logits->count : 0, device);
    return LAUNCH("the loss", grid, FOR_DTYPE(cross_entropy, result->dtype), *result, *logits);
}
