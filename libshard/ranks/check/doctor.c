/* The checks that colodoctor.h offers. */
#include "base/context.h"
#include "base/machine.h"
#include "base/memory.h"
#include "cpu/blas.h"
#include "cpu/paths.h"
#include "hdf5/library.h"
#include "ranks/check/checks.h"
#include "ranks/comm/group.h"
#include "source/hub/library.h"
#include "storage/s3/library.h"

#include <string.h>

#define GATED_WITH_ROPE .gated = true, .rms_norm = true, .rope = true

/* Between them they have the usual head sizes, and every form of norm, activation and attention.
 * The columns: dtype, length, hidden, mlp, vocab, head size, group, window. */
static const cs_model_shape shapes[] = {
    {CS_NO_DTYPE, 24, 96, 64, 99, 32, 2, 0, .nonlinearity = CS_GELU},
    {CS_NO_DTYPE, 300, 768, 64, 1001, 64, 1, 0, .nonlinearity = CS_GELU_TANH},
    {CS_NO_DTYPE, 40, 160, 256, 512, 80, 1, 0, .nonlinearity = CS_RELU, .rope = true,
     .unturned = 60, .interleaves_heads = true},
    {CS_NO_DTYPE, 40, 192, 64, 512, 96, 3, 0, CS_GELU, GATED_WITH_ROPE, .fuses_mlp = true,
     .divides_norms = true},
    {CS_NO_DTYPE, 300, 4096, 128, 32000, 128, 4, 100, CS_SILU, GATED_WITH_ROPE,
     .norms_heads = true},
    {CS_NO_DTYPE, 40, 256, 64, 512, 256, 2, 0, CS_GELU_TANH, GATED_WITH_ROPE, .caps_scores = true,
     .caps_logits = true, .norm_offset = 1},
};

cs_host_description cs_host_describe(void) {
    static const char *const paths[] = {
        [CS_MATH_PORTABLE] = "portable", [CS_MATH_AVX2] = "AVX2", [CS_MATH_AVX512] = "AVX-512"};
    return (cs_host_description){cs_machine_cores(1), cs_machine_free_memory(),
                                 paths[cs_best_math_path()]};
}

cs_status cs_library_version(cs_label *version, const char *name) {
    const void *table;
    if (strcmp(name, "mpi") == 0 || strcmp(name, "nccl") == 0) {
        CS_TRY(cs_module_find(&table, name, "cs_comm_backend", CS_MODULE_GLOBAL));
        ((const cs_comm_module *)table)->describe(version->text, sizeof version->text);
    } else if (strcmp(name, "hdf5") == 0) {
        CS_TRY(cs_module_find(&table, name, CS_HDF5_SYMBOL, CS_MODULE_PRIVATE));
        ((const cs_hdf5_library *)table)->describe(version->text, sizeof version->text);
    } else if (strcmp(name, "hub") == 0) {
        CS_TRY(cs_module_find(&table, name, CS_HUB_LIBRARY_SYMBOL, CS_MODULE_PRIVATE));
        ((const cs_hub_library *)table)->http->describe(version->text, sizeof version->text);
    } else if (strcmp(name, "s3") == 0) {
        CS_TRY(cs_module_find(&table, name, CS_S3_LIBRARY_SYMBOL, CS_MODULE_PRIVATE));
        ((const cs_s3_library *)table)->http->describe(version->text, sizeof version->text);
    } else if (strcmp(name, "openblas") == 0) {
        CS_TRY(cs_blas_load());
        *version = cs_label_printf("%s", cs_blas_configuration());
    } else if (strcmp(name, "cuda") == 0 || strcmp(name, "cublas") == 0) {
        const cs_device_module *cuda;
        CS_TRY(cs_find_cuda(&cuda));
        if (strcmp(name, "cublas") == 0)
            return cuda->describe_blas(version->text, sizeof version->text, cs_set_error);
        *version = cs_label_printf("CUDA %d.%d", cuda->toolkit / 1000, cuda->toolkit % 1000 / 10);
    } else {
        return cs_fail(CS_INVALID, "\"%s\" is no library that coloshard loads", name);
    }
    return CS_OK;
}

cs_status cs_gpu_count(int *gpus, int *cuda_version) {
    const cs_device_module *cuda;
    CS_TRY(cs_find_cuda(&cuda));
    *cuda_version = cuda->driver_version();
    return cuda->count(gpus, cs_set_error);
}

cs_status cs_gpu_describe(cs_gpu_description *gpu, int index) {
    const cs_device_module *cuda;
    CS_TRY(cs_find_cuda(&cuda));
    return cuda->describe_gpu(gpu, index, cs_set_error);
}

static cs_status open_gpu(cs_device **device, int index, const cs_context *context) {
    const cs_device_module *cuda;
    CS_TRY(cs_progress(context, "opening the GPU", 0, 0));
    CS_TRY(cs_find_cuda(&cuda));
    return cuda->open(device, index, context->timeout, cs_set_error);
}

/* Closing a GPU that hangs would hang too. */
static cs_status close_gpu(cs_device *device, cs_status status) {
    if (status != CS_TIMED_OUT)
        device->kernels->close(device);
    return status;
}

cs_status cs_gpu_check_copies(cs_copy_rates *rates, int index, const cs_context *context) {
    cs_context resolved = cs_context_resolve(context);
    cs_device *device;
    CS_TRY(open_gpu(&device, index, &resolved));
    cs_status status = cs_progress(&resolved, "copying to and from the GPU", 0, 0);
    return close_gpu(device, status == CS_OK ? cs_check_copies(rates, device) : status);
}

static cs_status compare_kernels(cs_device *device, cs_comparison_fn *report, void *user,
                                 const cs_context *context) {
    static const cs_dtype dtypes[] = {CS_F32, CS_F16, CS_BF16};
    CS_TRY(cs_progress(context, "comparing the first kernel", 0, 0));
    CS_TRY(cs_compare_loading(device, report, user));
    CS_TRY(cs_progress(context, "starting cuBLAS", 0, 0));
    CS_TRY(device->kernels->start_math(device, 1));
    for (size_t i = 0; i < CS_LENGTH(dtypes); i++) {
        if (dtypes[i] == CS_BF16 && device->fastest_dtype != CS_BF16)
            continue;
        for (size_t j = 0; j < CS_LENGTH(shapes); j++) {
            cs_model_shape shape = shapes[j];
            shape.dtype = dtypes[i];
            CS_TRY(cs_compare_math(device, &shape, report, user));
        }
    }
    return CS_OK;
}

cs_status cs_gpu_check_kernels(int index, cs_comparison_fn *report, void *user,
                               const cs_context *context) {
    cs_context resolved = cs_context_resolve(context);
    cs_device *device;
    CS_TRY(open_gpu(&device, index, &resolved));
    return close_gpu(device, compare_kernels(device, report, user, &resolved));
}
