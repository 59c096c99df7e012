/* A text file's tokens, made once and kept on disk. */
#ifndef CS_DATA_CORPUS_H
#define CS_DATA_CORPUS_H

#include "storage/file.h"
#include "train/data/dataset.h"
#include "train/data/text_chunk.h"

#include <stdio.h>

/* A temporary file without a name, which is first appended to and then read by position. */
typedef struct {
    FILE *file; /* NULL while it is empty */
    uint64_t size;
    uint32_t remainder; /* of the content's CRC */
} cs_spool;

typedef struct {
    cs_spool documents; /* int32 ids, end to end */
    cs_spool pair_ids;  /* likewise */
    cs_spool pairs;     /* a cs_pair for each, which points into `pair_ids` */
    cs_tally notes[CS_RECORD_NOTE_COUNT];
    int64_t stream_length, pair_count; /* the ids in `documents`, and the items in `pairs` */
    uint32_t fingerprint;
} cs_corpus;

/* `file` is a .txt or a .jsonl. Close the corpus even if this fails. */
cs_status cs_corpus_create(cs_corpus *corpus, cs_file *file, bool is_jsonl,
                           const cs_dataset_options *options, const cs_context *context);
void cs_corpus_close(cs_corpus *corpus);
/* Reads ids of the documents. */
cs_status cs_corpus_read(int32_t *ids, cs_corpus *corpus, int64_t first, int64_t count);
cs_status cs_corpus_read_pair(cs_pair *pair, int32_t *ids, cs_corpus *corpus, int64_t index);

#endif
