#include "ranks/check/trial.h"

#include "base/dtype.h"
#include "base/memory.h"
#include "cpu/cast.h"
#include "cpu/paths.h"

#include <assert.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#define BATCH 256 /* values that are converted at a time */

/* ---- Making arrays ---- */

static size_t bytes_of(const cs_trial_array *array) {
    return cs_dtype_bytes(array->dtype, array->count);
}

/* The values depend only on the key, which is the array's number, so both runs get the same. */
static void fill(char *to, const cs_trial_array *array, uint64_t key, float low, float high) {
    cs_cast_counts unused = {0};
    for (int64_t done = 0; done < array->count; done += BATCH) {
        int64_t count = CS_MIN(array->count - done, BATCH);
        float values[BATCH];
        for (int64_t i = 0; i < count; i++) {
            uint64_t bits = cs_random(key, (uint64_t)(done + i));
            values[i] = low + (high - low) * (float)(bits >> 48) * 0x1p-16f;
            if (array->dtype == CS_U8)
                to[done + i] = (char)bits;
            else if (array->dtype == CS_I32)
                ((int32_t *)to)[done + i] = (int32_t)floorf(values[i]);
        }
        if (cs_dtype_is_castable(array->dtype))
            cs_cast(to + cs_dtype_bytes(array->dtype, done), array->dtype, values, CS_F32, count,
                    false, &unused);
    }
}

/* Without `given` values, a NaN for `low` asks for a blank array. */
static cs_status make_array(cs_trial *trial, cs_trial_array *array, const void *given, float low,
                            float high) {
    char *host;
    size_t size = bytes_of(array);
    CS_TRY(CS_NEW(host, size));
    *(trial->is_reference ? &array->on_cpu : &array->staged) = host;
    if (given)
        memcpy(host, given, size);
    else if (isnan(low))
        memset(host, 0xff, size);
    else
        fill(host, array, (uint64_t)(array - trial->arrays), low, high);
    if (trial->is_reference)
        return CS_OK;
    cs_device *device = trial->device;
    CS_TRY(device->kernels->alloc(device, &array->on_device, size));
    return device->kernels->upload(device, array->on_device, host, size);
}

static void *in_this_run(const cs_trial *trial, const cs_trial_array *array) {
    return trial->is_reference ? array->on_cpu : array->on_device;
}

static void *add_array(cs_trial *trial, cs_dtype dtype, int64_t count, const void *given, float low,
                       float high) {
    if (trial->status != CS_OK)
        return NULL;
    assert(trial->array_count < CS_TRIAL_ARRAYS);
    cs_trial_array *array = &trial->arrays[trial->array_count++];
    array->dtype = dtype;
    array->count = count;
    trial->status = make_array(trial, array, given, low, high);
    return trial->status == CS_OK ? in_this_run(trial, array) : NULL;
}

void *cs_trial_random(cs_trial *trial, cs_dtype dtype, int64_t count, float low, float high) {
    return add_array(trial, dtype, count, NULL, low, high);
}

void *cs_trial_given(cs_trial *trial, cs_dtype dtype, int64_t count, const void *values) {
    return add_array(trial, dtype, count, values, 0, 0);
}

void *cs_trial_blank(cs_trial *trial, cs_dtype dtype, int64_t count) {
    return cs_trial_random(trial, dtype, count, NAN, NAN);
}

void cs_trial_compare(cs_trial *trial, const char *output, const void *array) {
    for (int i = 0; array && i < trial->array_count; i++) {
        if (in_this_run(trial, &trial->arrays[i]) == array) {
            trial->arrays[i].operation = trial->operation;
            trial->arrays[i].output = output;
        }
    }
}

/* ---- Judging them ---- */

/* Both sides start from the same bits and compute in fp32, so they differ only in how they round.
 *
 * Let u be the largest relative error of one rounding: 2^-8 in bf16, and 2^-11 in fp16. An output
 * that is rounded once can fall on neighbouring values on the two sides, which are at most 2u
 * apart. Attention on a GPU also rounds its probabilities and their gradients before it multiplies
 * by them. Those errors are independent, and come to 1.5u at the usual head sizes, and
 * to 4u with heads of a value or two, where little averages out. A false alarm would stop a sound
 * run, so 8u is allowed.
 *
 * In an fp32 output, the order of the sums and the last bits of expf give about 1e-6. Tensor cores
 * truncate their partial sums, which can add 2^-23 for every 4 terms, or 2e-5 at the depths used
 * here. TF32, which the trainer never asks for, would give 3e-4 or more. */
static double tolerance_of(cs_dtype dtype) {
    switch (dtype) {
    case CS_BF16: return 8 * 0x1p-8;
    case CS_F16: return 8 * 0x1p-11;
    case CS_U8: return 0;
    default: return 1e-4;
    }
}

/* The relative L2 error. A few wrong values would vanish in it among many right ones, so the result
 * is at least a quarter of the largest difference divided by the largest value. */
static double distance(const cs_trial_array *array) {
    double squared_differences = 0, squared_values = 0, largest_difference = 0, largest_value = 0;
    cs_cast_counts unused = {0};
    for (int64_t done = 0; done < array->count; done += BATCH) {
        int64_t count = CS_MIN(array->count - done, BATCH);
        size_t offset = cs_dtype_bytes(array->dtype, done);
        double expected[BATCH], got[BATCH];
        cs_cast(expected, CS_F64, (char *)array->on_cpu + offset, array->dtype, count, false,
                &unused);
        cs_cast(got, CS_F64, (char *)array->staged + offset, array->dtype, count, false, &unused);
        for (int64_t i = 0; i < count; i++) {
            double difference = fabs(got[i] - expected[i]);
            squared_differences += difference * difference;
            squared_values += expected[i] * expected[i];
            largest_difference = CS_MAX(largest_difference, difference);
            largest_value = CS_MAX(largest_value, fabs(expected[i]));
        }
    }
    if (!isfinite(squared_differences))
        return INFINITY;
    if (squared_differences == 0)
        return 0;
    return fmax(sqrt(squared_differences / squared_values), largest_difference / largest_value / 4);
}

static double share_of_unequal_bytes(const cs_trial_array *array) {
    int64_t unequal = 0;
    for (int64_t i = 0; i < array->count; i++)
        unequal += ((char *)array->on_cpu)[i] != ((char *)array->staged)[i];
    return (double)unequal / (double)array->count;
}

static cs_comparison judge(const cs_trial *trial, const cs_trial_array *array) {
    cs_comparison result = {.dtype = trial->dtype,
                            .error = array->dtype == CS_U8 ? share_of_unequal_bytes(array)
                                                           : distance(array),
                            .tolerance = tolerance_of(array->dtype)};
    snprintf(result.operation, sizeof result.operation, "%s", array->operation);
    snprintf(result.output, sizeof result.output, "%s", array->output);
    snprintf(result.sizes, sizeof result.sizes, "%.*s", (int)sizeof result.sizes - 1,
             trial->sizes.text);
    return result;
}

bool cs_comparison_passes(const cs_comparison *comparison) {
    return comparison->error <= comparison->tolerance;
}

void cs_comparison_describe(char *text, size_t size, const cs_comparison *comparison) {
    const char *dtype = cs_dtype_torch_name(comparison->dtype);
    cs_label finding =
        comparison->tolerance == 0
            ? cs_label_printf("differs from the CPU's in %.2g%% of its bytes",
                              100 * comparison->error)
        : isinf(comparison->error)
            ? cs_label_printf("has a NaN or an infinity")
            : cs_label_printf("differs from the CPU's by %.2g of its size, where rounding explains "
                              "up to %.2g",
                              comparison->error, comparison->tolerance);
    snprintf(text, size, "%s%s%s (%s): %s %s", comparison->operation, dtype ? " in " : "",
             dtype ? dtype : "", comparison->sizes, comparison->output, finding.text);
}

/* ---- Running cases ---- */

static cs_status run_twice(cs_trial *trial, const cs_trial_case *chosen, cs_device *cpu,
                           cs_device *device) {
    for (int run = 0; run < 2 && trial->status == CS_OK; run++) {
        trial->is_reference = run == 0;
        trial->device = run == 0 ? cpu : device;
        trial->array_count = 0;
        chosen->run(trial);
    }
    if (trial->status != CS_OK) {
        device->kernels->finish(device); /* queued work may still use the arrays */
        return trial->status;
    }
    /* Before the downloads, since one to pageable memory would wait without a deadline. */
    CS_TRY(device->kernels->finish(device));
    for (cs_trial_array *array = trial->arrays; array < trial->arrays + trial->array_count;
         array++) {
        if (!array->output)
            continue;
        CS_TRY(device->kernels->download(device, array->staged, array->on_device, bytes_of(array)));
        CS_TRY(device->kernels->finish(device));
    }
    return CS_OK;
}

static cs_status run_trial(cs_trial *trial, const cs_trial_case *chosen, cs_device *cpu,
                           cs_device *device, cs_comparison_fn *report, void *user) {
    cs_status status = run_twice(trial, chosen, cpu, device);
    if (status != CS_OK && trial->operation)
        cs_prefix_error("checking %s (%s)", trial->operation, trial->sizes.text);
    for (cs_trial_array *array = trial->arrays; array < trial->arrays + CS_TRIAL_ARRAYS; array++) {
        if (status == CS_OK && array->output) {
            cs_comparison comparison = judge(trial, array);
            status = report(user, &comparison);
        }
        device->kernels->free(device, array->on_device);
        free(array->on_cpu);
        free(array->staged);
    }
    return status;
}

cs_status cs_trials_run(cs_device *device, const cs_model_shape *shape, const cs_trial_case *cases,
                        size_t count, cs_comparison_fn *report, void *user) {
    cs_device *cpu;
    CS_TRY(cs_cpu_open_reference(&cpu));
    cs_status status = CS_OK;
    for (size_t i = 0; i < count; i++) {
        for (int variant = 0; variant < cases[i].variants && status == CS_OK; variant++) {
            cs_trial trial = {.shape = shape, .dtype = shape->dtype, .variant = variant};
            status = run_trial(&trial, &cases[i], cpu, device, report, user);
        }
    }
    cpu->kernels->close(cpu);
    return status;
}
