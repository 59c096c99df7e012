/* A GPU's table of training operations. A launch cannot be empty, so empty work ends here. */
#include "cuda/gpu.h"
#include "cuda/launch.h"
#include "workspace.h"

#define LAUNCH(is_empty, what, launcher, ...)                                                      \
    ((is_empty) ? CS_OK                                                                            \
                : cs_gpu_check(device, launcher(__VA_ARGS__, device->stream), "start " what))

static void *scratch_of(const cs_device *device) {
    return ((const cs_gpu *)device)->scratch;
}

/* cuBLAS adds to what is there before it rounds, so a bias goes in first. */
static cs_status matmul(cs_device *device, const cs_matmul *product) {
    if (product->rows == 0 || product->columns == 0)
        return CS_OK;
    cs_matmul rest = *product;
    if (product->bias || (product->depth == 0 && !product->accumulate)) {
        cudaError_t error =
            cs_cuda_fill_rows(product->out, product->out_dtype, product->out_stride, product->bias,
                              product->rows, product->columns, device->stream);
        CS_TRY(cs_gpu_check(device, error, "start a product"));
        rest.accumulate = true;
    }
    if (product->depth == 0)
        return CS_OK;
    return cs_blas_multiply(device, &rest, &(cs_gemm_batch){.count = 1, .scale = 1});
}

static cs_status residual(cs_device *device, const cs_residual *sum) {
    return LAUNCH(sum->rows == 0 || sum->width == 0, "a residual sum", cs_cuda_residual, sum);
}

static cs_status add_rows(cs_device *device, float *sums, const void *x, cs_dtype dtype,
                          int64_t rows, int64_t width) {
    return LAUNCH(rows == 0 || width == 0, "a sum of rows", cs_cuda_add_rows, sums, x, dtype, rows,
                  width, scratch_of(device));
}

static cs_status embed(cs_device *device, void *y, const void *table, const cs_lookup *lookup) {
    return LAUNCH(lookup->rows == 0 || lookup->width == 0, "an embedding", cs_cuda_embed, y, table,
                  lookup);
}

static cs_status embed_backward(cs_device *device, float *dtable, const void *dy,
                                const cs_lookup *lookup) {
    return LAUNCH(lookup->rows == 0 || lookup->width == 0, "an embedding's backward",
                  cs_cuda_embed_backward, dtable, dy, lookup, scratch_of(device));
}

static cs_status normalize(cs_device *device, void *y, const cs_norm *norm) {
    return LAUNCH(norm->rows == 0 || norm->width == 0, "a norm", cs_cuda_norm, y, norm);
}

static cs_status norm_backward(cs_device *device, const cs_norm_gradients *gradients,
                               const void *dy, const cs_norm *norm) {
    return LAUNCH(norm->rows == 0 || norm->width == 0, "a norm's backward", cs_cuda_norm_backward,
                  gradients, dy, norm, scratch_of(device));
}

static cs_status activate(cs_device *device, void *y, const cs_activation *activation) {
    return LAUNCH(activation->count == 0, "an activation", cs_cuda_activate, y, activation);
}

static cs_status activate_backward(cs_device *device, void *dx, void *dfactor, const void *dy,
                                   const cs_activation *activation) {
    return LAUNCH(activation->count == 0, "an activation's backward", cs_cuda_activate_backward, dx,
                  dfactor, dy, activation);
}

static cs_status rotate(cs_device *device, const cs_rotation *rotation) {
    return LAUNCH(rotation->samples == 0 || rotation->length == 0, "a rotation", cs_cuda_rotate,
                  rotation);
}

static cs_status summarize_logits(cs_device *device, cs_logit_summary *summaries,
                                  const cs_logits *logits) {
    return LAUNCH(logits->rows == 0, "a summary of logits", cs_cuda_summarize_logits, summaries,
                  logits);
}

static cs_status cross_entropy(cs_device *device, const cs_cross_entropy *result,
                               const cs_logits *logits) {
    return LAUNCH(logits->rows == 0, "the loss", cs_cuda_cross_entropy, result, logits);
}

static cs_status accumulate(cs_device *device, void *to, cs_dtype dtype, const float *from,
                            int64_t count, bool add) {
    return LAUNCH(count == 0, "an accumulation", cs_cuda_accumulate, to, dtype, from, count, add);
}

static cs_status add_squares(cs_device *device, double *sum, const void *x, cs_dtype dtype,
                             int64_t count) {
    return LAUNCH(count == 0, "a sum of squares", cs_cuda_add_squares, sum, x, dtype, count,
                  scratch_of(device));
}

static cs_status adamw(cs_device *device, const cs_adamw *step) {
    return LAUNCH(step->count == 0, "an AdamW step", cs_cuda_adamw, step);
}

static const cs_math math = {
    .matmul = matmul,
    .residual = residual,
    .add_rows = add_rows,
    .embed = embed,
    .embed_backward = embed_backward,
    .norm = normalize,
    .norm_backward = norm_backward,
    .activate = activate,
    .activate_backward = activate_backward,
    .rotate = rotate,
    .attend = cs_gpu_attend,
    .attend_backward = cs_gpu_attend_backward,
    .summarize_logits = summarize_logits,
    .cross_entropy = cross_entropy,
    .accumulate = accumulate,
    .add_squares = add_squares,
    .adamw = adamw,
};

cs_status cs_gpu_start_math(cs_device *device, int threads) {
    (void)threads;
    cs_gpu *gpu = (cs_gpu *)device;
    if (device->math)
        return CS_OK;
    int major;
    cudaError_t error =
        cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, gpu->index);
    CS_TRY(cs_gpu_check(device, error, "tell its compute capability"));
    CS_TRY(device->kernels->alloc(device, &gpu->scratch, CS_CUDA_MATH_SCRATCH));
    cs_status status = cs_blas_start(gpu, (char *)gpu->scratch + CS_CUDA_KERNEL_SCRATCH);
    if (status != CS_OK) {
        cs_gpu_stop_math(device);
        return status;
    }
    device->math = &math;
    device->fastest_dtype = major >= 8 ? CS_BF16 : CS_F16;
    return CS_OK;
}

void cs_gpu_stop_math(cs_device *device) {
    cs_gpu *gpu = (cs_gpu *)device;
    cs_blas_stop(gpu);
    device->kernels->free(device, gpu->scratch);
    gpu->scratch = NULL;
}
