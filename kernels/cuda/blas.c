/* Matrix products on cuBLAS. Merely loading it takes some 200 MB of host memory, so a build that
 * names it in CS_CUBLAS_LIBRARY opens it when training starts. Any other build links it. */
#include "base/memory.h"
#include "cuda/gpu.h"
#include "workspace.h"

#include <cublas_v2.h>
#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>

#define FOR_EACH_FUNCTION(X)                                                                       \
    X(cublasCreate_v2)                                                                             \
    X(cublasDestroy_v2)                                                                            \
    X(cublasGetProperty)                                                                           \
    X(cublasGetStatusString)                                                                       \
    X(cublasSetMathMode)                                                                           \
    X(cublasSetStream_v2)                                                                          \
    X(cublasSetWorkspace_v2)                                                                       \
    X(cublasGemmEx)                                                                                \
    X(cublasGemmStridedBatchedEx)

struct cs_blas {
    cublasHandle_t handle;
#define DECLARE(name) __typeof__(name) *(name);
    FOR_EACH_FUNCTION(DECLARE)
};

/* If this fails, dlerror says why. The library is never unloaded. */
static bool find_functions(cs_blas *blas) {
#ifdef CS_CUBLAS_LIBRARY
    void *library = dlopen(CS_CUBLAS_LIBRARY, RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return false;
#define FIND(name)                                                                                 \
    if (!(blas->name = __extension__(__typeof__(name) *) dlsym(library, #name)))                   \
        return false;
#else
#define FIND(name) blas->name = name;
#endif
    FOR_EACH_FUNCTION(FIND)
    return true;
}

static cs_status load(cs_blas *blas, cs_error_fn *set_error) {
    if (find_functions(blas))
        return CS_OK;
    set_error("training on a GPU needs cuBLAS; add its folder to LD_LIBRARY_PATH (%s)", dlerror());
    return CS_UNSUPPORTED;
}

cs_status cs_blas_describe(char *text, size_t capacity, cs_error_fn *set_error) {
    cs_blas blas;
    int major = 0, minor = 0, patch = 0;
    CS_TRY(load(&blas, set_error));
    blas.cublasGetProperty(MAJOR_VERSION, &major);
    blas.cublasGetProperty(MINOR_VERSION, &minor);
    blas.cublasGetProperty(PATCH_LEVEL, &patch);
    snprintf(text, capacity, "cuBLAS %d.%d.%d", major, minor, patch);
    return CS_OK;
}

static cs_status check(const cs_gpu *gpu, cublasStatus_t status, const char *action) {
    if (status == CUBLAS_STATUS_SUCCESS)
        return CS_OK;
    gpu->set_error("cuBLAS failed to %s on GPU %d: %s", action, gpu->index,
                   gpu->blas->cublasGetStatusString(status));
    return CS_SYSTEM;
}

cs_status cs_blas_start(cs_gpu *gpu, void *workspace) {
    cs_blas *blas = gpu->blas = calloc(1, sizeof *blas);
    if (!blas) {
        gpu->set_error("out of memory");
        return CS_SYSTEM;
    }
    CS_TRY(load(blas, gpu->set_error));
    cublasHandle_t handle;
    CS_TRY(check(gpu, blas->cublasCreate_v2(&handle), "start"));
    blas->handle = handle;
    /* The default mode has no TF32 and no atomics. The flag keeps partial sums in fp32. */
    cublasMath_t mode = CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
    CS_TRY(check(gpu, blas->cublasSetMathMode(handle, mode), "start"));
    /* In this order, because setting the stream forgets the workspace. */
    CS_TRY(check(gpu, blas->cublasSetStream_v2(handle, gpu->base.stream), "start"));
    return check(gpu, blas->cublasSetWorkspace_v2(handle, workspace, CS_CUDA_BLAS_SCRATCH),
                 "start");
}

void cs_blas_stop(cs_gpu *gpu) {
    if (gpu->blas && gpu->blas->handle && !gpu->first->stuck)
        gpu->blas->cublasDestroy_v2(gpu->blas->handle);
    free(gpu->blas);
    gpu->blas = NULL;
}

static cudaDataType type_of(cs_dtype dtype) {
    return dtype == CS_F32 ? CUDA_R_32F : dtype == CS_BF16 ? CUDA_R_16BF : CUDA_R_16F;
}

static cublasOperation_t operation_of(const cs_operand *operand) {
    return operand->transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
}

static cs_status check_support(const cs_gpu *gpu, const cs_matmul *product, int64_t count) {
    if (product->dtype == CS_BF16 && gpu->base.fastest_dtype != CS_BF16) {
        gpu->set_error("GPU %d cannot multiply in bf16, which needs compute capability 8.0; use "
                       "fp16 or fp32",
                       gpu->index);
        return CS_UNSUPPORTED;
    }
    const int64_t sizes[] = {product->rows,     product->columns,  product->depth,     count,
                             product->a.stride, product->b.stride, product->out_stride};
    for (size_t i = 0; i < CS_LENGTH(sizes); i++)
        if (sizes[i] > INT_MAX) {
            gpu->set_error("a matrix dimension of %lld is beyond cuBLAS", (long long)sizes[i]);
            return CS_UNSUPPORTED;
        }
    return CS_OK;
}

/* cuBLAS is column-major, so it sees each matrix transposed, and works out out' = b' x a'. */
cs_status cs_blas_multiply(cs_device *device, const cs_matmul *product,
                           const cs_gemm_batch *batch) {
    const cs_gpu *gpu = (const cs_gpu *)device;
    CS_TRY(check_support(gpu, product, batch->count));
    const cs_operand *a = &product->a, *b = &product->b;
    int m = (int)product->columns, n = (int)product->rows, k = (int)product->depth;
    cudaDataType type = type_of(product->dtype), out_type = type_of(product->out_dtype);
    float keep = product->accumulate ? 1 : 0; /* with 0, `out` is not read */
    cublasStatus_t status;
    if (batch->count == 1)
        status = gpu->blas->cublasGemmEx(
            gpu->blas->handle, operation_of(b), operation_of(a), m, n, k, &batch->scale, b->data,
            type, (int)b->stride, a->data, type, (int)a->stride, &keep, product->out, out_type,
            (int)product->out_stride, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
    else
        status = gpu->blas->cublasGemmStridedBatchedEx(
            gpu->blas->handle, operation_of(b), operation_of(a), m, n, k, &batch->scale, b->data,
            type, (int)b->stride, batch->b_step, a->data, type, (int)a->stride, batch->a_step,
            &keep, product->out, out_type, (int)product->out_stride, batch->out_step,
            (int)batch->count, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
    return check(gpu, status, "multiply matrices");
}

/* cuBLAS adds to what is there before it rounds, so a bias goes in first. */
cs_status cs_cuda_matmul(cs_device *device, const cs_matmul *product) {
    if (product->rows == 0 || product->columns == 0)
        return CS_OK;
    cs_matmul rest = *product;
    if (product->bias || (product->depth == 0 && !product->accumulate)) {
        CS_TRY(cs_cuda_fill_rows(device, product->out, product->out_dtype, product->out_stride,
                                 product->bias, product->rows, product->columns));
        rest.accumulate = true;
    }
    if (product->depth == 0)
        return CS_OK;
    float scale = product->scale != 0 ? product->scale : 1;
    return cs_blas_multiply(device, &rest, &(cs_gemm_batch){.count = 1, .scale = scale});
}
