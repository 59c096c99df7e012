/* Which of a corpus's tokens make up each sample. */
#ifndef CS_DATA_PACKING_H
#define CS_DATA_PACKING_H

#include "train/data/corpus.h"

/* A sample before it is split into inputs and targets, and so of up to seq_len + 1 tokens. */
typedef struct {
    int32_t *ids, *labels, *positions; /* a label that does not count is CS_NO_TARGET */
    int32_t *words;                    /* scratch, with two for each token */
    int64_t length;
} cs_sequence;

cs_status cs_sequence_create(cs_sequence *sequence, int64_t capacity);
void cs_sequence_free(cs_sequence *sequence);

/* The tables are on disk, so that memory does not depend on the number of records. */
typedef struct {
    const cs_corpus *corpus;
    cs_spool excerpts, samples;
    int64_t count;
    uint32_t fingerprint;
} cs_packing;

/* Makes at least one sample, and notes what it had to cut. Messages call the data `name`. Free it
 * even if this fails. */
cs_status cs_packing_create(cs_packing *packing, const cs_corpus *corpus, const char *name,
                            const cs_dataset_options *options, const cs_context *context);
void cs_packing_free(cs_packing *packing);
cs_status cs_packing_read(cs_sequence *sequence, const cs_packing *packing, int64_t number);

/* Fails for a stream of tokens that is shorter than one sample. */
cs_status cs_refuse_short_stream(int64_t length, int64_t seq_len);

#endif
