/* The gradient's norm, and the AdamW step. Each reads and writes its arrays once. */
#include "cuda/gpu.h"
#include "cuda/grid.cuh"
#include "cuda/row.cuh"

namespace {

static_assert(block_threads <= max_row_threads, "block_sum has room for the block's warps");

/* In fp64, where no square of a float overflows. */
template <cs_dtype dtype>
__global__ void square_blocks(double *of_block, const void *x, int64_t count) {
    double sum = 0;
    walk<wide<dtype>>(count, [&](int64_t at, int64_t left) {
        auto values = load<dtype>(x, at, left);
        for (int i = 0; i < wide<dtype>; i++)
            sum += double{values[i]} * values[i];
    });
    sum = block_sum(sum);
    if (threadIdx.x == 0)
        of_block[blockIdx.x] = sum;
}

__global__ void add_blocks(double *total, const double *of_block, int64_t blocks) {
    double sum = 0;
    walk_row<1>(blocks, [&](int64_t block, int64_t) { sum += of_block[block]; });
    sum = block_sum(sum);
    if (threadIdx.x == 0)
        *total += sum;
}

/* Most of the traffic is fp32, so its packs set the length: a warp's access is then one range. */
template <cs_dtype gradient_dtype> __global__ void adamw(cs_adamw step) {
    constexpr int length = wide<CS_F32>;
    walk<length>(step.count, [&](int64_t at, int64_t left) {
        auto gradients = load<gradient_dtype, length>(step.gradient, at, left);
        auto old_master = load<CS_F32>(step.master, at, left);
        auto old_mean = load<CS_F32>(step.exp_avg, at, left);
        auto old_square = load<CS_F32>(step.exp_avg_sq, at, left);
        float master[length], mean[length], square[length];
#pragma unroll
        for (int i = 0; i < length; i++) {
            float gradient = gradients[i] * step.gradient_scale;
            mean[i] = old_mean[i] + step.rate1 * (gradient - old_mean[i]);
            square[i] = old_square[i] * step.beta2 + step.rate2 * gradient * gradient;
            float spread = sqrtf(square[i]) / step.root_correction2 + step.epsilon;
            master[i] = old_master[i] * step.shrink - step.step_size * (mean[i] / spread);
        }
        store<CS_F32>(step.master, at, left, master);
        store<CS_F32>(step.exp_avg, at, left, mean);
        store<CS_F32>(step.exp_avg_sq, at, left, square);
        if (!step.working)
            return;
        if (step.working_dtype == CS_BF16)
            store<CS_BF16>(step.working, at, left, master);
        else if (step.working_dtype == CS_F16)
            store<CS_F16>(step.working, at, left, master);
        else
            store<CS_F32>(step.working, at, left, master);
    });
}

} // namespace

cs_status cs_cuda_add_squares(cs_device *device, double *sum, const void *x, cs_dtype dtype,
                              int64_t count) {
    constexpr size_t values_per_thread = 64;
    if (count == 0)
        return CS_OK;
    auto *of_block = static_cast<double *>(scratch_of(device));
    cudaLaunchConfig_t grid = grid_for(count, values_per_thread, device);
    CS_TRY(LAUNCH("a sum of squares", grid, FOR_DTYPE(square_blocks, dtype), of_block, x, count));
    int64_t blocks = grid.gridDim.x;
    grid = row_grid(1, blocks, device);
    return LAUNCH("a sum of squares", grid, add_blocks, sum, of_block, blocks);
}

cs_status cs_cuda_adamw(cs_device *device, const cs_adamw *step) {
    cudaLaunchConfig_t grid = walk_grid(1, step->count, CS_F32, device);
    return LAUNCH("an AdamW step", grid, FOR_DTYPE(adamw, step->gradient_dtype), *step);
}
