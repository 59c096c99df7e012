/* Comparing a device's kernels with the CPU's, on the same random inputs. The trainer does it for
 * its own model before the first step, and `coloshard doctor` for several usual ones. */
#ifndef CS_CHECK_KERNELS_H
#define CS_CHECK_KERNELS_H

#include "base/text.h"
#include "colodoctor.h"
#include "operations.h"

/* What decides the paths that a model takes through the kernels. The comparison keeps the head
 * size, the group and the width of a norm, and cuts the other sizes down to what a CPU does in a
 * fraction of a second. */
typedef struct {
    cs_dtype dtype;
    int64_t length; /* the tokens of a sample */
    int64_t hidden, mlp, vocab;
    int64_t head_size;
    int64_t group;  /* the query heads that share a KV head */
    int64_t window; /* 0 for none */
    cs_nonlinearity nonlinearity;
    bool gated, rms_norm, norms_heads, rope;
} cs_model_shape;

/* The casts between all dtypes, and the checksum. */
cs_status cs_compare_loading(cs_device *device, cs_comparison_fn *report, void *user);
/* Every operation of the device's `math`, which must be started, forward and backward. It takes a
 * few MB on the device and on the host, and frees them. It does not need OpenBLAS. */
cs_status cs_compare_math(cs_device *device, const cs_model_shape *shape, cs_comparison_fn *report,
                          void *user);

#endif
