/* One pass of reading over a checkpoint: it assembles slabs from pieces, and checks as it goes
 * that blocks match their checksums, replicas each other, and tensors their fingerprints. */
#ifndef CS_STREAM_READER_H
#define CS_STREAM_READER_H

#include "source/checkpoint.h"
#include "stream/compare.h"
#include "stream/slab.h"

typedef struct {
    uint32_t remainder;
    int64_t elements; /* that the remainder covers */
    cs_mismatch replicas;
    int holders[2]; /* of two replicas that differ */
} cs_read_tally;

typedef struct {
    const cs_contents *contents;
    cs_problems *problems; /* if set, faults go there and reading goes on */
    cs_range tensors;      /* the indices that it may read; `tallies` starts at the first */
    cs_read_tally (*tallies)[CS_ROLE_COUNT];
    /* Whether the tallies get remainders. It starts true if there are fingerprints to check. */
    bool checksums_tensors;
    pthread_mutex_t lock;
} cs_reader;

/* A checkpoint has one reader at a time. A zeroed reader may be freed. */
cs_status cs_reader_begin(cs_reader *reader, const cs_checkpoint *checkpoint,
                          cs_problems *problems);
/* For a pass over a few tensors, which then costs nothing for the others. */
cs_status cs_reader_begin_within(cs_reader *reader, const cs_checkpoint *checkpoint,
                                 cs_problems *problems, cs_range tensors);
void cs_reader_free(cs_reader *reader);
void cs_reader_remember(cs_reader *reader, cs_memo *memo);

/* Reads `range` of a tensor into `buffer`, and describes it in `slab`. `scratch` is as large as
 * `buffer`. Any thread may call it; a pass reads no element twice. */
cs_status cs_reader_fill(cs_slab *slab, cs_reader *reader, size_t index, cs_role role,
                         cs_range range, void *buffer, void *scratch);
/* Fills at least the part of a slab that lies in `wanted`, reading one copy of each value. */
cs_status cs_reader_fill_box(const cs_slab *slab, cs_reader *reader, size_t index, cs_role role,
                             const cs_box *wanted, void *scratch);
/* Fills a slab of one holder's local tensor, from that holder's files alone. */
cs_status cs_reader_fill_local(const cs_slab *slab, cs_reader *reader, size_t index, cs_role role,
                               int holder, void *scratch);
/* Likewise from a store that generates its values, and so can give any holding. */
cs_status cs_reader_generate_local(const cs_slab *slab, cs_reader *reader, size_t index,
                                   const cs_holding *holding, void *scratch);

/* Completes the checks. Until this succeeds, nothing that was read may be trusted. */
cs_status cs_reader_end(cs_reader *reader);
/* For a tensor that several readers shared: `remainder` is the XOR of their tallies' ones. */
cs_status cs_reader_check_fingerprint(const cs_reader *reader, size_t index, cs_role role,
                                      uint32_t remainder);

#endif
