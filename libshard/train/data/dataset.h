/* Training data as numbered samples, read from disk when they are asked for.
 *
 * files.c finds the files. Those of token ids are read in place (token_file.c). The others become
 * one corpus of tokens (corpus.c), by way of Python if need be (prepare.c), which is kept for a
 * resume (token_cache.c). packing.c then decides which records make up each sample. */
#ifndef CS_DATA_DATASET_H
#define CS_DATA_DATASET_H

#include "base/text.h"

typedef struct cs_dataset cs_dataset;

typedef struct {
    int64_t seq_len, vocab;
    const char *model_folder;   /* has the tokenizer, which only text needs */
    const char *scratch_folder; /* for temporary files; local */
    bool shuffle;
    uint64_t seed;
    bool no_pack;
    /* For a run that coloshard 0.1.0 began: documents are joined into one stream, a prompt has a
     * sample to itself, and a record's "text" wins over the keys that 0.1.0 did not know. */
    bool joins_documents;
    bool must_fit;    /* refuse to cut off most of the tokens that count, which is else a note */
    bool is_held_out; /* chooses among a folder's splits */
    const char *run_folder; /* holds no data, even if it lies in a folder of data; or NULL */
    const char *cache;      /* a file that keeps the tokens for the next opening; or NULL */
} cs_dataset_options;

/* The arrays have `seq_len` ids each. */
typedef struct {
    int32_t *inputs;
    int32_t *targets;   /* one that does not count is CS_NO_TARGET; at least one counts */
    int32_t *positions; /* 0 where a record starts */
    int64_t length;     /* of the inputs, without the padding that follows them */
} cs_sample;

/* `paths` are files and folders. Reads them all once, so that every fault is found before training
 * starts. */
cs_status cs_dataset_open(cs_dataset **dataset, cs_strings paths, const cs_dataset_options *options,
                          const cs_context *context);
void cs_dataset_close(cs_dataset *dataset);
/* In one epoch; at least 1. */
int64_t cs_dataset_samples(const cs_dataset *dataset);
/* Of the tokens, their masks and their packing, to tell whether a resumed run has the same data. */
uint32_t cs_dataset_fingerprint(const cs_dataset *dataset);
/* The sample at `position` in the run, which counts on through the epochs. */
cs_status cs_dataset_read(cs_sample *sample, cs_dataset *dataset, int64_t position);

/* Adds `count` samples from `position` on as text for people, a record a line (preview.c). */
cs_status cs_dataset_preview(cs_text *text, cs_dataset *dataset, int64_t position, int64_t count,
                             const cs_dataset_options *options);

#endif
