/* One pass of reading over a store. It assembles slabs from pieces, through any wrappers, and
 * checks the files beneath them: blocks against their checksums, replicas against each other, and
 * tensors against their fingerprints.
 *
 * The checks add up what passes, so they hold only for elements that are read once. A view that
 * takes elements twice, or in short runs, reads them without those checks, and the end of the pass
 * reads that part of the tensor again with them. */
#ifndef CS_STREAM_READER_H
#define CS_STREAM_READER_H

#include "stream/compare.h"
#include "stream/engine.h"
#include "stream/slab.h"

/* What a pass has seen of one role of one tensor of the base store, if that has fingerprints. */
typedef struct {
    uint32_t remainder;
    int64_t elements;   /* that the remainder covers */
    cs_range unchecked; /* around all that was read without the checks */
    cs_mismatch replicas;
    int ranks[2]; /* of two replicas that differ */
} cs_read_tally;

struct cs_reader {
    const cs_store *store, *base;
    const cs_context *context;
    cs_problems *problems; /* if set, faults go there and reading goes on */
    cs_range tensors;      /* those of the base that it may read; `tallies` starts at the first */
    cs_read_tally (*tallies)[CS_ROLE_COUNT];
    pthread_mutex_t lock;
    cs_reader **others; /* of the `others` of the store and of those that it wraps */
    size_t other_count;
};

/* A checkpoint has one reader at a time. `tensors` is NULL, or the only ones that the pass will
 * read, which then costs nothing for the others. A zeroed reader may be freed. */
cs_status cs_reader_begin(cs_reader *reader, const cs_store *store, const cs_context *context,
                          const cs_range *tensors);
void cs_reader_free(cs_reader *reader);
void cs_reader_remember(cs_reader *reader, cs_memo *memo);

/* Reads `range` of a tensor into `buffer`, and describes it in `slab`. Any thread may call it, but
 * a pass asks for no element twice. Here and below, `scratch` is at least as large as the slab. */
cs_status cs_reader_fill(cs_slab *slab, cs_reader *reader, size_t index, cs_role role,
                         cs_range range, void *buffer, cs_scratch scratch);
/* Fills at least the part of a slab that lies in `wanted`, reading one copy of each value. With
 * NULL it fills all, and compares the copies. */
cs_status cs_reader_fill_box(const cs_slab *slab, cs_reader *reader, size_t index, cs_role role,
                             const cs_box *wanted, cs_scratch scratch);
/* Fills what a piece has of a slab. The caller has made the piece, from one that `tensor` lists or
 * with `tensor` as its source. Outside a pass, `reader` is NULL. */
cs_status cs_reader_fill_piece(const cs_slab *slab, cs_reader *reader, cs_ref tensor,
                               const cs_piece *piece, cs_scratch scratch);
/* About how many elements cs_reader_fill_box reads for all the slabs of a box that is not empty. It
 * reads whole rows of each piece that the box touches. */
cs_status cs_box_read_cost(int64_t *elements, cs_ref tensor, const cs_box *wanted);
/* Reads outside any pass, and so promises no check. */
cs_status cs_peek(void *to, cs_ref tensor, cs_range range, cs_scratch scratch);

/* Completes the checks. Until this succeeds, nothing that was read may be trusted. */
cs_status cs_reader_end(cs_reader *reader);
/* A whole pass: begins the reader, runs a job that reads by it, and ends and frees it. */
cs_status cs_read_pass(cs_reader *reader, const cs_store *store, cs_problems *problems,
                       const cs_job *job, const cs_context *context);
/* A pass that only checks. It reads only the values whose files are here, so its time follows the
 * files, whatever sizes a manifest claims. */
cs_status cs_check_store(const cs_store *store, const cs_context *context, cs_problems *problems);
/* For a tensor of the base that several readers shared, given the XOR of their remainders and the
 * sum of their elements. It passes a tensor that has not been read whole. */
cs_status cs_reader_check_fingerprint(const cs_reader *reader, size_t index, cs_role role,
                                      uint32_t remainder, int64_t elements);

#endif
