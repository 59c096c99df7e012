/* The state of Megatron's distributed optimizer in its flat buckets, which have no names in them.
 *
 * Each model chunk of each rank has a buffer of its parameters, and another of its experts if those
 * are divided otherwise than the rest. A buffer is cut into buckets. It holds the parameters in the
 * reverse of the order in which they were registered, each from a multiple of 64 in its bucket. So
 * the order can be rebuilt, by walking the model backwards and passing to the previous pipeline
 * stage wherever a buffer ends. It is then proved, by rounding each master and comparing it with
 * its weight (torch/copies.h): in samples at once, and whole as the state is read.
 *
 * That proof cannot tell equal weights apart, as norms are that still round to 1. But the matrices
 * around a norm fix its place, and neighbours such as the norms of Q and K have one order in every
 * Megatron. Where the order does depend on how the model was built, each possible one is tried, and
 * the state is taken only if exactly one fits. */
#ifndef CS_FORMATS_MEGATRON_BUCKETS_H
#define CS_FORMATS_MEGATRON_BUCKETS_H

#include "megatron/parameters.h"

typedef struct {
    int chain;  /* which of several optimizers, of which the last may be the experts' */
    int rank;   /* counting tp fastest, then ep for experts, then pp */
    int buffer; /* of that optimizer on that rank */
    int number; /* in the buffer */
    size_t leaves[CS_ROLE_COUNT]; /* one-dimensional, with their parts in order; no working one */
} cs_bucket;

/* Where a part of a weight has its state. */
typedef struct {
    size_t leaf, part, bucket;
    int64_t start;
} cs_bucket_slot;

typedef struct {
    cs_bucket_slot *items;
    size_t count;
} cs_bucket_slots;

static inline void cs_bucket_slots_free(cs_bucket_slots *slots) {
    free(slots->items);
}

/* The ways in which models that have the same keys differ in their order. */
enum {
    CS_NORM_FIRST = 1,      /* see may_come_first */
    CS_EXPERTS_GROUPED = 2, /* all of a rank's fc1 precede its fc2, instead of taking turns */
    CS_EXPERTS_APART = 4,   /* the last optimizer has the experts */
    CS_BUCKET_ORDERS = 8
};

/* Lays the weights out in the buckets, in one of those orders, by their sizes alone. It fails with
 * CS_UNSUPPORTED unless they fill them exactly. The buckets are sorted by rank, then from the last
 * buffer to the first, then by number. (bucket_order.c) */
cs_status cs_buckets_lay_out(cs_bucket_slots *slots, const cs_state_dict *state,
                             const cs_bucket *buckets, size_t count, int order);

/* If the state dict has buckets, adds the leaves that the reshardable form would have instead. A
 * weight's parts must be those that its ranks held. If the state cannot be placed for certain, the
 * contents forgo their optimizer. */
cs_status cs_buckets_unpack(cs_contents *contents);

/* The key of a role of a bucket, as torch_dist has it. */
cs_status cs_bucket_key(cs_path *key, const cs_bucket *bucket, cs_role role);

#endif
