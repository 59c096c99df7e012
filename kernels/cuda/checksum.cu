/* CRC-32C in GPU memory.
 *
 * A byte or word `v` that starts `n` bytes before the end adds v * x^(8n) to the remainder, so
 * threads can take them in any order. A thread's words lie one stride apart, and it sums them by
 * Horner's rule: sum = sum * x^(8 * stride) + word. That one multiplication is done by table. */
#include "base/crc32c.h"
#include "cuda/gpu.h"
#include "cuda/grid.cuh"

namespace {

constexpr size_t word_size = sizeof(uint32_t);
constexpr size_t words_per_thread = 128; /* enough to outweigh the `term` that ends each sum */

__device__ uint32_t term(uint32_t value, size_t bytes_to_end) {
    return cs_crc_multiply(value, cs_crc_zeros_factor(bytes_to_end));
}

/* What this thread's share of `count` words adds, when `bytes_after` more follow them. */
__device__ uint32_t sum_words(const uint32_t *__restrict__ words, size_t count, size_t bytes_after,
                              const uint32_t (*times_stride)[256]) {
    if (thread_index() >= count)
        return 0;
    uint32_t sum = 0;
    size_t last = 0;
#pragma unroll 8
    for (size_t i = thread_index(); i < count; i += thread_count()) {
        sum = times_stride[0][sum & 0xff] ^ times_stride[1][sum >> 8 & 0xff] ^
              times_stride[2][sum >> 16 & 0xff] ^ times_stride[3][sum >> 24] ^ words[i];
        last = i;
    }
    return term(sum, (count - last) * word_size + bytes_after);
}

__global__ void checksum(uint32_t *remainder, const uint8_t *data, size_t size,
                         uint32_t stride_factor) {
    static_assert(block_threads == 256, "each thread fills the table for one value of a byte");
    __shared__ uint32_t times_stride[word_size][256];
    __shared__ uint32_t block_sum;
    for (size_t byte = 0; byte < word_size; byte++)
        times_stride[byte][threadIdx.x] = cs_crc_multiply(threadIdx.x << 8 * byte, stride_factor);
    if (threadIdx.x == 0)
        block_sum = 0;
    __syncthreads();

    /* Aligned words, between a head and a tail of up to three bytes that get a thread each. */
    size_t to_boundary = -reinterpret_cast<uintptr_t>(data) % word_size;
    size_t head = to_boundary < size ? to_boundary : size, tail = (size - head) % word_size;
    uint32_t sum = sum_words(reinterpret_cast<const uint32_t *>(data + head),
                             (size - head) / word_size, tail, times_stride);
    size_t thread = thread_index();
    if (thread < head)
        sum ^= term(data[thread], size - thread);
    if (thread < tail)
        sum ^= term(data[size - tail + thread], tail - thread);

    atomicXor(&block_sum, sum);
    __syncthreads();
    if (threadIdx.x == 0)
        atomicXor(remainder, block_sum);
}

} // namespace

cs_status cs_cuda_checksum(cs_device *device, uint32_t *remainder, const void *data, size_t size) {
    if (size == 0)
        return CS_OK;
    cudaLaunchConfig_t grid = grid_for(size / word_size, words_per_thread, device);
    uint32_t stride_factor = cs_crc_zeros_factor(word_size * block_threads * grid.gridDim.x);
    return LAUNCH("a checksum", grid, checksum, remainder, static_cast<const uint8_t *>(data), size,
                  stride_factor);
}
