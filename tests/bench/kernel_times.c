/* Usage: kernel_times cpu|cuda COUNT
 *
 * Prints, as JSON, the seconds that a device takes to copy, to cast to bf16, and to update with
 * AdamW, COUNT fp32 values. Each is the best of a few rounds. */
#include "base/clock.h"
#include "base/memory.h"
#include "common/openblas.h"
#include "operations.h"
#include "ranks/comm/group.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

enum { ROUNDS = 4, REPEATS = 10, PATTERN_LENGTH = 1 << 20, EXIT_USAGE = 2 };
enum { MASTER, EXP_AVG, EXP_AVG_SQ, GRADIENT, WORKING, COUNTS, ARRAY_COUNT };

typedef struct {
    cs_device *device;
    int64_t count;
    void *arrays[ARRAY_COUNT];
    void *pattern;
} bench;

static size_t bytes_of(int64_t count) {
    return (size_t)count * sizeof(float);
}

static cs_status copy(const bench *self) {
    return self->device->kernels->copy(self->device, self->arrays[MASTER], self->arrays[GRADIENT],
                                       bytes_of(self->count));
}

static cs_status cast(const bench *self) {
    return self->device->kernels->cast(self->device, self->arrays[WORKING], CS_BF16,
                                       self->arrays[MASTER], CS_F32, self->count, false,
                                       self->arrays[COUNTS]);
}

static cs_status adamw(const bench *self) {
    cs_adamw step = {.count = self->count,
                     .master = self->arrays[MASTER],
                     .exp_avg = self->arrays[EXP_AVG],
                     .exp_avg_sq = self->arrays[EXP_AVG_SQ],
                     .gradient = self->arrays[GRADIENT],
                     .gradient_dtype = CS_F32,
                     .working = self->arrays[WORKING],
                     .working_dtype = CS_BF16,
                     .gradient_scale = 1,
                     .shrink = 1,
                     .rate1 = 0.1f,
                     .beta2 = 0.999f,
                     .rate2 = 0.001f,
                     .step_size = 1e-5f,
                     .root_correction2 = 1,
                     .epsilon = 1e-8f};
    return self->device->math->adamw(self->device, &step);
}

/* The gradient gets values between -1 and 1, since zeros could take a shorter path. */
static cs_status prepare(bench *self) {
    cs_device *device = self->device;
    const cs_kernels *kernels = device->kernels;
    CS_TRY(kernels->start_math(device, 1));
    for (int i = 0; i < ARRAY_COUNT; i++) {
        size_t size = i == COUNTS ? sizeof(cs_cast_counts) : bytes_of(self->count);
        CS_TRY(kernels->alloc(device, &self->arrays[i], size));
        CS_TRY(kernels->zero(device, self->arrays[i], size));
    }
    CS_TRY(kernels->alloc_pinned(device, &self->pattern, bytes_of(PATTERN_LENGTH)));
    for (int i = 0; i < PATTERN_LENGTH; i++)
        ((float *)self->pattern)[i] = cosf((float)i);
    for (int64_t at = 0; at < self->count; at += PATTERN_LENGTH)
        CS_TRY(kernels->upload(device, (float *)self->arrays[GRADIENT] + at, self->pattern,
                               bytes_of(CS_MIN(PATTERN_LENGTH, self->count - at))));
    return kernels->finish(device);
}

static cs_status time_of(double *seconds, const bench *self, cs_status work(const bench *)) {
    *seconds = INFINITY;
    for (int round = 0; round < ROUNDS; round++) {
        double start = cs_now();
        for (int i = 0; i < REPEATS; i++)
            CS_TRY(work(self));
        CS_TRY(self->device->kernels->finish(self->device));
        *seconds = fmin(*seconds, (cs_now() - start) / REPEATS);
    }
    return CS_OK;
}

static cs_status measure(bench *self) {
    double copying, casting, updating;
    CS_TRY(prepare(self));
    CS_TRY(time_of(&copying, self, copy));
    CS_TRY(time_of(&casting, self, cast));
    CS_TRY(time_of(&updating, self, adamw));
    printf("{\"copy\": %g, \"cast\": %g, \"adamw\": %g}\n", copying, casting, updating);
    return CS_OK;
}

int main(int argc, char **argv) {
    set_openblas_environment();
    bench self = {.count = argc == 3 ? strtoll(argv[2], NULL, 10) : 0};
    if (self.count <= 0 || (strcmp(argv[1], "cpu") != 0 && strcmp(argv[1], "cuda") != 0)) {
        fputs("Usage: kernel_times cpu|cuda COUNT\n", stderr);
        return EXIT_USAGE;
    }
    cs_group *group;
    cs_status status = cs_group_join(&group, strcmp(argv[1], "cuda") == 0 ? CS_CUDA : CS_CPU, NULL);
    if (status == CS_OK) {
        self.device = group->device;
        status = measure(&self);
        for (int i = 0; i < ARRAY_COUNT; i++)
            self.device->kernels->free(self.device, self.arrays[i]);
        self.device->kernels->free_pinned(self.device, self.pattern);
    }
    if (status != CS_OK)
        fprintf(stderr, "kernel_times: %s\n", cs_last_error());
    cs_group_leave(group);
    return status == CS_OK ? EXIT_SUCCESS : EXIT_FAILURE;
}
