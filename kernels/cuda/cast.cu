/* Casts in GPU memory. They use convert.h, since the GPU's own instructions drop NaN payloads. */
#include "convert.h"
#include "cuda/gpu.h"
#include "cuda/grid.cuh"

#include <type_traits>

namespace {

template <cs_dtype dtype>
using bits_of = std::conditional_t<dtype == CS_F64, uint64_t,
                                   std::conditional_t<dtype == CS_F32, uint32_t, uint16_t>>;

/* Moved with wide loads and stores: two bytes a thread would leave most of the bandwidth idle. */
constexpr size_t pack_length = 4;
template <cs_dtype dtype> struct alignas(pack_length * sizeof(bits_of<dtype>)) pack {
    bits_of<dtype> values[pack_length];
};

template <cs_dtype dtype> __device__ bool starts_pack(const void *address) {
    return reinterpret_cast<uintptr_t>(address) % alignof(pack<dtype>) == 0;
}

__device__ void add_count(uint64_t *total, uint64_t count) {
    if (count != 0)
        atomicAdd(reinterpret_cast<unsigned long long *>(total), count);
}

template <cs_dtype to_dtype, cs_dtype from_dtype>
__global__ void cast(void *__restrict__ to, const void *__restrict__ from, size_t count, bool clamp,
                     cs_cast_counts *counts) {
    cs_cast_counts own = {};
    auto convert = [&](uint64_t bits) {
        return static_cast<bits_of<to_dtype>>(cs_convert(bits, to_dtype, from_dtype, clamp, &own));
    };
    bool aligned = starts_pack<to_dtype>(to) && starts_pack<from_dtype>(from);
    size_t packs = aligned ? count / pack_length : 0;
    for (size_t i = thread_index(); i < packs; i += thread_count()) {
        pack<from_dtype> in = static_cast<const pack<from_dtype> *>(from)[i];
        pack<to_dtype> out;
        for (size_t j = 0; j < pack_length; j++)
            out.values[j] = convert(in.values[j]);
        static_cast<pack<to_dtype> *>(to)[i] = out;
    }
    auto *to_values = static_cast<bits_of<to_dtype> *>(to);
    auto *from_values = static_cast<const bits_of<from_dtype> *>(from);
    for (size_t i = packs * pack_length + thread_index(); i < count; i += thread_count())
        to_values[i] = convert(from_values[i]);
    add_count(&counts->overflowed, own.overflowed);
    add_count(&counts->flushed, own.flushed);
}

} // namespace

cs_status cs_cuda_cast(cs_device *device, void *to, cs_dtype to_dtype, const void *from,
                       cs_dtype from_dtype, int64_t count, bool clamp, cs_cast_counts *counts) {
    if (count == 0 || to_dtype == from_dtype)
        return device->kernels->copy(device, to, from, count * cs_float_size(to_dtype));
    cudaLaunchConfig_t grid = grid_for(count, 2 * pack_length, device);
#define LAUNCH_IF(TO, FROM)                                                                        \
    if (to_dtype == (TO) && from_dtype == (FROM))                                                  \
        return LAUNCH("a cast", grid, cast<TO, FROM>, to, from, size_t(count), clamp, counts);
    CS_CASTS(LAUNCH_IF)
    return cs_gpu_check(device, cudaErrorInvalidValue, "start a cast");
}
