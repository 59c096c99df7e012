/* What the host code of the CUDA module shares. */
#ifndef CS_CUDA_GPU_H
#define CS_CUDA_GPU_H

#include "operations.h"

#include <cuda_runtime_api.h>

typedef struct cs_blas cs_blas;

/* One queue of a GPU. */
typedef struct cs_gpu {
    cs_device base;
    struct cs_gpu *first; /* the queue that the GPU was opened with */
    int index;
    double timeout;
    uint64_t peak_bytes;
    cs_error_fn *set_error;
    bool stuck; /* in `first`: work timed out and may never end; freeing memory would wait for it */
    void *scratch; /* for the kernels, and after it cuBLAS's; both come with the `math` */
    cs_blas *blas;
} cs_gpu;

/* Turns an error into "GPU 0 failed to `action`: why". */
cs_status cs_gpu_check(const cs_device *device, cudaError_t error, const char *action);

/* math.c */
cs_status cs_gpu_start_math(cs_device *device, int threads);
void cs_gpu_stop_math(cs_device *device);

/* Products of one shape, on evenly spaced matrices. Their results do not overlap. */
typedef struct {
    int64_t count;
    int64_t out_step, a_step, b_step; /* in elements */
    float scale;                      /* of a x b */
} cs_gemm_batch;

/* blas.c. The workspace has CS_CUDA_BLAS_SCRATCH bytes. Stop it even if it failed to start. */
cs_status cs_blas_start(cs_gpu *gpu, void *workspace);
void cs_blas_stop(cs_gpu *gpu);
cs_status cs_blas_describe(char *text, size_t capacity, cs_error_fn *set_error);
/* No size is 0, and the bias is not read. */
cs_status cs_blas_multiply(cs_device *device, const cs_matmul *product, const cs_gemm_batch *batch);

/* attention.c */
cs_status cs_gpu_attend(cs_device *device, const cs_attention *attention);
cs_status cs_gpu_attend_backward(cs_device *device, void *dq, void *dk, void *dv, const void *dy,
                                 const cs_attention *attention);

#endif
