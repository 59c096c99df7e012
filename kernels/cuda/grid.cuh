/* Grid-stride kernels: thread t of T takes items t, t + T, t + 2T and so on, so a warp's accesses
 * are neighbours in memory and a bounded grid covers any size. */
#ifndef CS_CUDA_GRID_CUH
#define CS_CUDA_GRID_CUH

#include "cuda/pack.cuh"

#include <algorithm>
#include <cuda_runtime.h>

constexpr unsigned block_threads = 256;
constexpr size_t max_blocks = 2048;

__device__ inline size_t thread_index() {
    return size_t{blockIdx.x} * block_threads + threadIdx.x;
}

__device__ inline size_t thread_count() {
    return size_t{gridDim.x} * block_threads;
}

inline cudaLaunchConfig_t grid_for(size_t items, size_t items_per_thread, cs_device *device) {
    size_t blocks = std::clamp(items / items_per_thread / block_threads, size_t{1}, max_blocks);
    cudaLaunchConfig_t grid = {};
    grid.gridDim = dim3(static_cast<unsigned>(blocks));
    grid.blockDim = dim3(block_threads);
    grid.stream = static_cast<cudaStream_t>(device->stream);
    return grid;
}

/* Calls visit(at, left) for this thread's packs of `count` values. */
template <int length, class visitor> __device__ inline void walk(int64_t count, visitor visit) {
    for (int64_t at = thread_index() * length; at < count; at += thread_count() * length)
        visit(at, count - at);
}

/* Calls visit(row, column, left) for this thread's packs of [rows, width]. None spans two rows. */
template <int length, class visitor>
__device__ inline void walk(int64_t rows, int64_t width, visitor visit) {
    int64_t packs = packs_in(width, length);
    for (int64_t i = thread_index(); i < rows * packs; i += thread_count()) {
        int64_t row = i / packs, column = (i - row * packs) * length;
        visit(row, column, width - column);
    }
}

/* For a walk over [rows, width] in the wide packs of `dtype`. It is empty if the array is. */
inline cudaLaunchConfig_t walk_grid(int64_t rows, int64_t width, cs_dtype dtype,
                                    cs_device *device) {
    size_t packs = rows * packs_in(width, FOR_DTYPE(wide, dtype));
    cudaLaunchConfig_t grid = grid_for(packs + block_threads - 1, 1, device);
    grid.gridDim.x *= packs > 0;
    return grid;
}

#endif
