/* Host memory as a device. */
#include "base/crc32c.h"
#include "base/memory.h"
#include "base/pool.h"
#include "cpu/blas.h"
#include "cpu/footprint.h"
#include "cpu/memory.h"
#include "cpu/paths.h"

#include <string.h>

static const cs_kernels kernels;
/* The process shares these two, so they are never closed. */
static cs_device host = {.kernels = &kernels}, host_queue = {.kernels = &kernels};

static cs_status copy(cs_device *device, void *to, const void *from, size_t size) {
    (void)device;
    if (size > 0)
        memcpy(to, from, size);
    return CS_OK;
}

static cs_status zero(cs_device *device, void *memory, size_t size) {
    (void)device;
    if (size > 0)
        memset(memory, 0, size);
    return CS_OK;
}

static cs_status cast(cs_device *device, void *to, cs_dtype to_dtype, const void *from,
                      cs_dtype from_dtype, int64_t count, bool clamp, cs_cast_counts *counts) {
    (void)device;
    cs_cast(to, to_dtype, from, from_dtype, count, clamp, counts);
    return CS_OK;
}

static cs_status checksum(cs_device *device, uint32_t *remainder, const void *data, size_t size) {
    (void)device;
    *remainder ^= cs_crc_extend(0, data, size);
    return CS_OK;
}

static cs_status start_math_on(cs_device *device, cs_math_path path, int threads) {
    cs_pool *pool;
    CS_TRY(cs_pool_open(&pool, CS_MIN(threads, CS_CPU_MOST_THREADS), CS_CPU_SCRATCH));
    device->stream = pool;
    device->math = cs_math_on(path);
    device->fastest_dtype = CS_F32;
    return CS_OK;
}

static cs_status start_math(cs_device *device, int threads) {
    CS_TRY(cs_blas_load());
    return device->math ? CS_OK : start_math_on(device, cs_best_math_path(), threads);
}

/* Nothing is deferred, so one queue serves for all, and an event has nothing to hold. */
static cs_status open_queue(cs_device *device, cs_device **queue) {
    (void)device;
    *queue = &host_queue;
    return CS_OK;
}

static cs_status create_event(cs_device *device, cs_event **event) {
    *event = (cs_event *)device;
    return CS_OK;
}

static void destroy_event(cs_device *device, cs_event *event) {
    (void)device;
    (void)event;
}

static cs_status pass_event(cs_device *device, cs_event *event) {
    (void)device;
    (void)event;
    return CS_OK;
}

static cs_status finish(cs_device *device) {
    (void)device;
    return CS_OK;
}

static void close_device(cs_device *device) {
    if (device == &host || device == &host_queue)
        return;
    cs_pool_close(device->stream);
    free(device);
}

static const cs_kernels kernels = {
    .alloc = cs_cpu_alloc,
    .free = cs_cpu_free,
    .alloc_pinned = cs_cpu_alloc_pinned,
    .free_pinned = cs_cpu_free_pinned,
    .measure = cs_cpu_measure,
    .upload = copy,
    .download = copy,
    .copy = copy,
    .zero = zero,
    .cast = cast,
    .checksum = checksum,
    .start_math = start_math,
    .open_queue = open_queue,
    .create_event = create_event,
    .destroy_event = destroy_event,
    .record = pass_event,
    .wait_event = pass_event,
    .finish_event = pass_event,
    .finish = finish,
    .close = close_device,
};

cs_device *cs_cpu_device(void) {
    return &host;
}

static cs_status open_another(cs_device **device, cs_math_path path, int threads) {
    cs_device *opened;
    CS_TRY(CS_NEW(opened, 1));
    opened->kernels = &kernels;
    cs_status status = start_math_on(opened, path, threads);
    if (status == CS_OK)
        *device = opened;
    else
        free(opened);
    return status;
}

cs_status cs_cpu_open(cs_device **device, cs_math_path path, int threads) {
    *device = NULL;
    if (!cs_math_path_available(path))
        return cs_fail(CS_UNSUPPORTED, "this processor lacks the instructions asked for");
    CS_TRY(cs_blas_load());
    return open_another(device, path, threads);
}

cs_status cs_cpu_open_reference(cs_device **device) {
    *device = NULL;
    return open_another(device, cs_best_math_path(), 1);
}
