/* Checking a device: its copies, and its kernels against the CPU's on the same random inputs. The
 * trainer compares kernels for its own model, and `coloshard doctor` for several usual ones. */
#ifndef CS_CHECK_CHECKS_H
#define CS_CHECK_CHECKS_H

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
    bool divides_norms; /* ranks share the rows of the norms of queries and keys */
    bool interleaves_heads, fuses_mlp;
    bool caps_scores, caps_logits;
    float norm_offset;
    int64_t unturned; /* the values of a head that RoPE leaves alone */
} cs_model_shape;

/* Sends random bytes to the device, through its memory and back. */
cs_status cs_check_copies(cs_copy_rates *rates, cs_device *device);
/* Compares the casts between all dtypes, and the checksum. */
cs_status cs_compare_loading(cs_device *device, cs_comparison_fn *report, void *user);
/* Compares each operation of the device's `math`, which must be started, forward and backward. It
 * takes a few MB on the device and on the host, and frees them. It does not need OpenBLAS. */
cs_status cs_compare_math(cs_device *device, const cs_model_shape *shape, cs_comparison_fn *report,
                          void *user);

#endif
