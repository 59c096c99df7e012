/* What `coloshard doctor` finds, as data: what this machine has, and whether its GPUs compute and
 * talk correctly. A broken driver or library can crash or hang its caller, and CUDA does not
 * survive a fork, so these are best called in a child process. Rates are in bytes a second. */
#ifndef COLODOCTOR_H
#define COLODOCTOR_H

#include "coloshard.h"

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/* What this process may use, within the limits of a container or a batch job. */
typedef struct {
    int cores;
    uint64_t free_memory;
    const char *cpu_kernels; /* "portable", "AVX2" or "AVX-512" */
} cs_host_description;

cs_host_description cs_host_describe(void);

/* Whether the build has the module "mpi", "cuda", "nccl", "hdf5", "hub" or "s3", even if it is
 * broken. */
bool cs_module_exists(const char *name);
/* Loads such a module, or else "openblas" or "cublas", and gives the version of its library. */
cs_status cs_library_version(cs_label *version, const char *name);

/* True if there is an NVIDIA GPU that this process is meant to have, even one that it cannot use.
 * GPUs that CUDA_VISIBLE_DEVICES, a container or a batch system keeps from it do not count. */
bool cs_machine_has_gpu(void);
/* Counts the GPUs that can be used, or says why none can. Either way, if a driver answers,
 * `*cuda_version` becomes the newest that it supports, as 1000 * major + 10 * minor. */
cs_status cs_gpu_count(int *gpus, int *cuda_version);

typedef struct {
    char name[96];
    char bus_id[16];  /* on PCI, which tells the GPU whatever CUDA_VISIBLE_DEVICES says */
    int major, minor; /* its compute capability */
    uint64_t memory;
} cs_gpu_description;

cs_status cs_gpu_describe(cs_gpu_description *gpu, int index);

typedef struct {
    double upload, download; /* from and to pinned host memory */
    double memory;           /* of a copy within the device, counting its reads and its writes */
} cs_copy_rates;

/* Sends random bytes to the GPU, through its memory and back: CS_DAMAGED if they change. The
 * context's progress callback hears of each stage before it begins. */
cs_status cs_gpu_check_copies(cs_copy_rates *rates, int index, const cs_context *context);

/* One output of one operation. */
typedef struct {
    char operation[24]; /* such as "attend" */
    char output[16];
    char sizes[80];
    cs_dtype dtype;
    /* For floats, the distance relative to the size of the values, and infinity if a value is not
     * finite. For what must be equal bit for bit, the share of the bytes that differ. */
    double error;
    double tolerance;
} cs_comparison;

bool cs_comparison_passes(const cs_comparison *comparison);
/* Such as "attend in bfloat16 (40 tokens, ...): out differs from the CPU's by 0.2, ...". */
void cs_comparison_describe(char *text, size_t size, const cs_comparison *comparison);

/* Gets each comparison, whether or not it passes. A failure that it returns ends them. */
typedef cs_status cs_comparison_fn(void *user, const cs_comparison *comparison);

/* Runs every kernel on the GPU and on the CPU, with the same random inputs, in the dtypes and the
 * sizes of several usual models. Progress is as above. */
cs_status cs_gpu_check_kernels(int index, cs_comparison_fn *report, void *user,
                               const cs_context *context);

typedef struct {
    double send;       /* of a rank that sends to the next, over the few channels of `exchange` */
    double all_reduce; /* the bus bandwidth: what a rank sends in a ring, over the time taken */
} cs_collective_rates;

/* Collective, in a group of several ranks. Tries every collective on numbers whose results are
 * known, and fails on all ranks if any gets one wrong. */
cs_status cs_check_collectives(cs_collective_rates *rates, cs_group *group);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
