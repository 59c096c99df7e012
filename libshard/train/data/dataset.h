/* Training data as numbered samples, read from disk when they are asked for. */
#ifndef CS_DATA_DATASET_H
#define CS_DATA_DATASET_H

#include "base/status.h"

typedef struct cs_dataset cs_dataset;

typedef struct {
    int64_t seq_len, vocab;
    const char *model_folder;   /* has the tokenizer, which only text needs */
    const char *scratch_folder; /* text's tokens are kept here, in a file without a name */
    bool shuffle;
    uint64_t seed;
} cs_dataset_options;

/* Reads the whole file once, so that every fault in it is found before training starts. */
cs_status cs_dataset_open(cs_dataset **dataset, const char *path, const cs_dataset_options *options,
                          const cs_context *context);
void cs_dataset_close(cs_dataset *dataset);
/* In one epoch; at least 1. */
int64_t cs_dataset_samples(const cs_dataset *dataset);
/* Of the tokens and their masks, to tell whether a resumed run has the same data. */
uint32_t cs_dataset_fingerprint(const cs_dataset *dataset);
/* The sample at `position` in the run, which counts on through the epochs. Each array has `seq_len`
 * ids. A target that does not count is CS_NO_TARGET; at least one counts. */
cs_status cs_dataset_read(int32_t *inputs, int32_t *targets, cs_dataset *dataset, int64_t position);

#endif
