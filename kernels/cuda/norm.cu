/* LayerNorm and RMSNorm, and the sums over rows that are the gradients of weights and biases. */
#include "cuda/gpu.h"
#include "cuda/grid.cuh"
#include "cuda/row.cuh"
#include "workspace.h"

namespace {

__device__ inline float gain(const cs_norm &norm, float weight) {
    return norm.weight ? weight + norm.weight_offset : 1;
}

template <cs_dtype dtype>
__global__ void __launch_bounds__(max_row_threads)
    find_moments(float *moments, const void *dy, cs_norm norm) {
    constexpr int length = wide<dtype>;
    int64_t row = blockIdx.x, start = row * norm.width;
    float sum = 0;
    walk_row<length>(norm.width, [&](int64_t column, int64_t left) {
        auto x = load<dtype>(norm.x, start + column, left);
        auto incoming = load<dtype>(dy, start + column, left);
        auto weight = load<dtype>(norm.weight, column, left);
        for (int i = 0; i < length; i++)
            sum += x[i] * (dy ? incoming[i] * gain(norm, weight[i]) : x[i]);
    });
    sum = block_sum(sum);
    if (threadIdx.x == 0)
        moments[row] = sum / static_cast<float>(norm.width);
}

/* A block reads its row up to three times, but only the first reaches beyond the caches. */
template <cs_dtype dtype>
__global__ void __launch_bounds__(max_row_threads) normalize(void *y, cs_norm norm) {
    constexpr int length = wide<dtype>;
    int64_t row = blockIdx.x, start = row * norm.width;
    auto mean_of = [&](auto term) {
        float sum = 0;
        walk_row<length>(norm.width, [&](int64_t column, int64_t left) {
            auto x = load<dtype>(norm.x, start + column, left);
            for (int i = 0; i < length; i++)
                sum += i < left ? term(x[i]) : 0;
        });
        return block_sum(sum) / static_cast<float>(norm.width);
    };
    float mean = norm.rms ? 0 : mean_of([](float x) { return x; });
    float variance = norm.moments ? norm.moments[row] / static_cast<float>(norm.parts)
                                  : mean_of([&](float x) { return (x - mean) * (x - mean); });
    float inverse = 1 / sqrtf(variance + norm.epsilon);
    if (threadIdx.x == 0) {
        norm.statistics[2 * row] = mean;
        norm.statistics[2 * row + 1] = inverse;
    }
    walk_row<length>(norm.width, [&](int64_t column, int64_t left) {
        auto x = load<dtype>(norm.x, start + column, left);
        auto weight = load<dtype>(norm.weight, column, left);
        auto bias = load<dtype>(norm.bias, column, left);
        float out[length];
        for (int i = 0; i < length; i++)
            out[i] = (x[i] - mean) * inverse * gain(norm, weight[i]) + bias[i];
        store<dtype>(y, start + column, left, out);
    });
}

/* With n the normalised x and g = dy * weight: dx = (g - mean(g) - n * mean(g * n)) / deviation. */
template <cs_dtype dtype>
__global__ void __launch_bounds__(max_row_threads)
    normalize_backward(void *dx, bool accumulate, const void *dy, cs_norm norm) {
    constexpr int length = wide<dtype>;
    int64_t row = blockIdx.x, start = row * norm.width;
    float mean = norm.statistics[2 * row], inverse = norm.statistics[2 * row + 1];
    float n[length], g[length];
    auto fetch = [&](int64_t column, int64_t left) {
        auto x = load<dtype>(norm.x, start + column, left);
        auto incoming = load<dtype>(dy, start + column, left);
        auto weight = load<dtype>(norm.weight, column, left);
        for (int i = 0; i < length; i++) {
            n[i] = i < left ? (x[i] - mean) * inverse : 0;
            g[i] = incoming[i] * gain(norm, weight[i]);
        }
    };
    float sum = 0, dot = 0;
    walk_row<length>(norm.width, [&](int64_t column, int64_t left) {
        fetch(column, left);
        for (int i = 0; i < length; i++) {
            sum += g[i];
            dot += g[i] * n[i];
        }
    });
    float shift = norm.rms ? 0 : block_sum(sum) / static_cast<float>(norm.width);
    float tilt = norm.moments ? norm.moments[row] * inverse / static_cast<float>(norm.parts)
                              : block_sum(dot) / static_cast<float>(norm.width);
    walk_row<length>(norm.width, [&](int64_t column, int64_t left) {
        auto old = load<dtype>(accumulate ? dx : nullptr, start + column, left);
        fetch(column, left);
        float out[length];
        for (int i = 0; i < length; i++)
            out[i] = old[i] + (g[i] - shift - n[i] * tilt) * inverse;
        store<dtype>(dx, start + column, left, out);
    });
}

/* The rows of `values` [rows, width], each times the normalised row of `x` if there is one. */
struct terms {
    cs_dtype dtype;
    int64_t rows, width;
    const void *values, *x;
    const float *statistics;
};

/* Row p of sums [parts, width] gets the terms p, p + parts and so on. A lone part is added to. */
template <cs_dtype dtype> __global__ void fold_rows(float *sums, int64_t parts, terms from) {
    constexpr int length = wide<dtype>;
    walk<length>(parts, from.width, [&](int64_t part, int64_t column, int64_t left) {
        float sum[length] = {};
        for (int64_t row = part; row < from.rows; row += parts) {
            auto values = load<dtype>(from.values, row * from.width + column, left);
            auto x = load<dtype>(from.x, row * from.width + column, left);
            auto statistics = load<CS_F32, 2>(from.statistics, 2 * row, 2);
            for (int i = 0; i < length; i++)
                sum[i] += values[i] * (from.x ? (x[i] - statistics[0]) * statistics[1] : 1);
        }
        auto old = load<CS_F32, length>(parts == 1 ? sums : nullptr, column, left);
        for (int i = 0; i < length; i++)
            sum[i] += old[i];
        store<CS_F32>(sums, part * from.width + column, left, sum);
    });
}

/* Folds the rows into ever fewer, each stage in half of the scratch that is left. */
cs_status add_terms(cs_device *device, float *sums, terms from) {
    constexpr int64_t rows_per_part = 16;
    if (from.rows == 0 || from.width == 0)
        return CS_OK;
    auto *spare = static_cast<float *>(scratch_of(device));
    for (int64_t room = CS_CUDA_KERNEL_SCRATCH / sizeof(float) / 2;; spare += room, room /= 2) {
        int64_t parts =
            std::max<int64_t>(std::min(from.rows / rows_per_part, room / from.width), 1);
        cudaLaunchConfig_t grid = walk_grid(parts, from.width, from.dtype, device);
        CS_TRY(LAUNCH("a sum of rows", grid, FOR_DTYPE(fold_rows, from.dtype),
                      parts == 1 ? sums : spare, parts, from));
        if (parts == 1)
            return CS_OK;
        from = {CS_F32, parts, from.width, spare, nullptr, nullptr};
    }
}

} // namespace

cs_status cs_cuda_add_rows(cs_device *device, float *sums, const void *x, cs_dtype dtype,
                           int64_t rows, int64_t width) {
    return add_terms(device, sums, {dtype, rows, width, x, nullptr, nullptr});
}

cs_status cs_cuda_norm(cs_device *device, void *y, const cs_norm *norm) {
    cudaLaunchConfig_t grid = row_grid(norm->width > 0 ? norm->rows : 0, norm->width, device);
    return LAUNCH("a norm", grid, FOR_DTYPE(normalize, norm->dtype), y, *norm);
}

cs_status cs_cuda_norm_moments(cs_device *device, float *moments, const void *dy,
                               const cs_norm *norm) {
    cudaLaunchConfig_t grid = row_grid(norm->width > 0 ? norm->rows : 0, norm->width, device);
    return LAUNCH("a norm's moments", grid, FOR_DTYPE(find_moments, norm->dtype), moments, dy,
                  *norm);
}

/* The gradient of x comes last, since it may replace dy. */
cs_status cs_cuda_norm_backward(cs_device *device, const cs_norm_gradients *gradients,
                                const void *dy, const cs_norm *norm) {
    if (gradients->weight)
        CS_TRY(add_terms(device, gradients->weight,
                         {norm->dtype, norm->rows, norm->width, dy, norm->x, norm->statistics}));
    if (gradients->bias)
        CS_TRY(cs_cuda_add_rows(device, gradients->bias, dy, norm->dtype, norm->rows, norm->width));
    cudaLaunchConfig_t grid = row_grid(norm->width > 0 ? norm->rows : 0, norm->width, device);
    return LAUNCH("a norm's backward", grid, FOR_DTYPE(normalize_backward, norm->dtype),
                  gradients->x, gradients->accumulate, dy, *norm);
}
