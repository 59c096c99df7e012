/* A trial runs one case twice, first on the CPU and then on the device, and compares the arrays
 * that the case names. A case is a function that makes its arrays and calls operations on them,
 * and does not know which of the two runs it is in.
 *
 * The first failure stays in `status`. From then on arrays are NULL and calls do nothing, so a case
 * needs no error handling of its own. */
#ifndef CS_CHECK_TRIAL_H
#define CS_CHECK_TRIAL_H

#include "base/text.h"
#include "ranks/check/checks.h"

#define CS_TRIAL_ARRAYS 16

typedef struct {
    cs_dtype dtype;
    int64_t count;
    void *on_cpu, *on_device;
    void *staged;                   /* host memory that the device's values come and go through */
    const char *operation, *output; /* NULL unless it is compared */
} cs_trial_array;

typedef struct {
    cs_device *device; /* of the current run */
    bool is_reference; /* the current run is the CPU's */
    const cs_model_shape *shape;
    cs_dtype dtype;
    int variant;    /* which of its forms the case is to take */
    cs_label sizes; /* the case describes itself here */
    cs_status status;
    const char *operation; /* the last that was called */
    cs_trial_array arrays[CS_TRIAL_ARRAYS];
    int array_count;
} cs_trial;

typedef struct {
    void (*run)(cs_trial *trial);
    int variants;
} cs_trial_case;

/* Runs each variant of each case, and reports their comparisons. */
cs_status cs_trials_run(cs_device *device, const cs_model_shape *shape, const cs_trial_case *cases,
                        size_t count, cs_comparison_fn *report, void *user);

/* Random values from `low` up to `high`, of a float dtype, or I32. Those of U8 are any bytes. */
void *cs_trial_random(cs_trial *trial, cs_dtype dtype, int64_t count, float low, float high);
/* NaNs, so that a value which the operation fails to write shows. */
void *cs_trial_blank(cs_trial *trial, cs_dtype dtype, int64_t count);
/* A copy of values that are in host memory. */
void *cs_trial_given(cs_trial *trial, cs_dtype dtype, int64_t count, const void *values);
/* Compares the array, as the case leaves it, in the name of the last operation. NULL is ignored. */
void cs_trial_compare(cs_trial *trial, const char *output, const void *array);

/* Calls an entry of the device's `math` or `kernels`. */
#define CS_TRIAL_CALL(trial, table, name, ...)                                                     \
    ((trial)->operation = #name,                                                                   \
     (trial)->status = (trial)->status != CS_OK                                                    \
                           ? (trial)->status                                                       \
                           : (trial)->device->table->name((trial)->device, __VA_ARGS__))

#endif
