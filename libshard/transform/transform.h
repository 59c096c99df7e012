/* Transforms: stores that wrap another, and compute some of its tensors anew as they are read. */
#ifndef CS_TRANSFORM_TRANSFORM_H
#define CS_TRANSFORM_TRANSFORM_H

#include "models/dequantization.h"
#include "tensor/store.h"
#include "transform/adapter.h"

typedef struct {
    cs_ref tensor;
    cs_dtype dtype; /* in the stash: the tensor's own, or F32 */
    uint64_t offset;
} cs_stashed;

/* Tensors that a job reads many times over, such as scales and LoRA's factors. They are read once,
 * with all their checks, into a temporary file: any format will do, and no memory is held. It
 * starts zeroed. */
typedef struct {
    cs_stashed *items;
    size_t count;
    uint64_t size;
    cs_file file;
} cs_stash;

/* Reserves room for a tensor, and gives the number by which it is read. */
cs_status cs_stash_add(size_t *item, cs_stash *stash, cs_ref tensor, cs_dtype dtype);
/* Reads all the items into a file in `folder`. Their stores must have no other reader meanwhile. */
cs_status cs_stash_fill(cs_stash *stash, const char *folder, const cs_context *context);
/* Any thread may call it, from the time that the stash is filled until its file is closed. */
cs_status cs_stash_read(void *to, cs_stash *stash, size_t item, cs_range range);
void cs_stash_free(cs_stash *stash);

typedef struct {
    cs_store store;
    cs_store_ops ops;
    /* A tensor's origin is its index in the inner store, or counts on into `other`. */
    cs_catalog catalog;
    const cs_store *other; /* of a join */
    void *recipes;         /* how its tensors are computed; freed with it */
    cs_stash *stash;
} cs_transform;

/* Wraps `*store` in a transform that has no tensors yet, and puts that in its place. */
cs_status cs_transform_begin(cs_transform **transform, cs_store **store, cs_list_fn *list,
                             cs_stash *stash);
/* Gives it tensor `origin` of the inner store, under `name`. */
cs_status cs_transform_add(cs_transform *transform, const char *name, size_t origin);
/* The tensor that a transform's tensor comes from. */
cs_ref cs_transform_source(cs_ref tensor);
/* Gives it the inner store's ties. */
cs_status cs_transform_keep_ties(cs_transform *transform);
/* The dtype of a tensor's working copy, as the user knows it. */
static inline cs_dtype cs_own_dtype(const cs_tensor *tensor) {
    return tensor->rounds_to != CS_NO_DTYPE ? tensor->rounds_to : tensor->dtype[CS_WORKING];
}

/* Converts floats of 8 to 64 bits to fp32. */
void cs_widen(float *to, const void *from, cs_dtype dtype, int64_t count);

typedef struct {
    cs_names fp8, mxfp4; /* the chosen weights, by their stored names */
    cs_quantization declared;
    bool is_whole; /* no FP8 stays, so the scales that belong to no one weight go too */
} cs_dequantization;

static inline size_t cs_dequantization_count(const cs_dequantization *wanted) {
    return wanted->fp8.count + wanted->mxfp4.count;
}

/* Chooses a weight, which must have a scheme and a scale. */
cs_status cs_dequantization_add(cs_dequantization *wanted, const cs_tensor *weight);
void cs_dequantization_free(cs_dequantization *wanted);

/* Each chosen FP8 weight is then in fp32, and its scales are gone. */
cs_status cs_fp8_wrap(cs_store **store, const cs_dequantization *wanted, cs_stash *stash);
/* Each of these X_blocks and its X_scales then make X in bf16, which holds their values exactly. */
cs_status cs_mxfp4_wrap(cs_store **store, const cs_names *blocks);
/* Wraps `*store` in as many of those two as have weights to dequantize. */
cs_status cs_dequantize(cs_store **store, const cs_dequantization *wanted, cs_stash *stash);
/* Each weight that the adapter changes then has the merged values. `*store` is the adapter's base,
 * or wraps that. */
cs_status cs_lora_wrap(cs_store **store, const cs_adapter *adapter, cs_stash *stash);
/* Adds the working weights of these `names` in `other`, which is another checkpoint's store or
 * wraps that, and must outlive the result. */
cs_status cs_join_wrap(cs_store **store, const cs_store *other, const cs_names *names);

/* ---- The mean of several checkpoints (mean.c) ---- */

typedef struct {
    cs_ref tensor;
    bool is_alias; /* so its values are read under another name too */
} cs_term;

/* The weights for cs_mean_wrap, in the given proportions; equal ones for NULL. */
void cs_mean_scale_weights(float *scaled, const double *weights, size_t count);
/* Wraps `*store`, the first of `count` sources, in their mean. `others` and `weights` must outlive
 * it. A tensor keeps its index, and can be read once it has a term from every source. */
cs_status cs_mean_wrap(cs_store **store, const cs_store *const *others, const float *weights,
                       size_t count);
/* Fails if the term has another shape, or another kind of values. Its master counts if it has one.
 */
cs_status cs_mean_set_term(cs_store *mean, size_t index, size_t source, cs_term term);

#endif
