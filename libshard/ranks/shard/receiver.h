/* Where the pieces of a shard arrive in device memory, and the receive check, in which the device
 * checksums what it finds there while later pieces are on their way.
 *
 * A piece arrives in its place in the local tensor, which is checked once it has all its pieces. A
 * paged shard has no such place: each piece arrives in an inbox, is checked and cast there, and is
 * then handed to the trainer. */
#ifndef CS_SHARD_RECEIVER_H
#define CS_SHARD_RECEIVER_H

#include "base/crc32c.h"
#include "ranks/shard/shard.h"
#include "ranks/shard/upload.h"

/* A range of the local tensor that a flow fills. */
typedef struct {
    size_t flow;
    cs_range range;
} cs_local_piece;

typedef struct {
    cs_local_piece piece;
    const char *data;
} cs_arrival;

typedef struct {
    cs_shard *shard;
    cs_report *report;
    char *inbox; /* or NULL */
    size_t tile_size;
    int64_t *missing; /* by flow: the elements that are not yet on their way */

    /* A ring of what is to be checked, with the counts of what has entered it and left it. */
    cs_arrival *items;
    size_t capacity, expected, checked;

    uint32_t *remainders; /* by flow, in device memory */
    uint32_t found;       /* the sum of the checks so far; see cs_fold */
} cs_receiver;

/* The XOR of these over a rank's flows is one checksum for its whole shard. The shift keeps equal
 * tensors from cancelling out. */
static inline uint32_t cs_fold(uint32_t remainder, size_t flow) {
    return cs_crc_shift(remainder, flow);
}

/* A zeroed receiver may be freed. */
cs_status cs_receiver_begin(cs_receiver *self, cs_shard *shard, cs_report *report,
                            const cs_load_buffers *buffers);
void cs_receiver_free(cs_receiver *self);

/* Gives the device address to which the caller is about to bring a piece. An inbox holds one piece
 * from each reader, so it must be checked before that reader's next. */
void *cs_receiver_expect(cs_receiver *self, cs_local_piece piece, int reader);
/* Starts the checks that were due when `expected` had this value. Those pieces must arrive before
 * the device's later work starts. An inbox is empty again when this returns. */
cs_status cs_receiver_check(cs_receiver *self, size_t expected);
/* Completes the checks, when all pieces are there. Fails unless their sum is `sent`. */
cs_status cs_receiver_end(cs_receiver *self, uint32_t sent);

#endif
