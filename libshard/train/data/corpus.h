/* A text file's tokens, made once and kept on disk. */
#ifndef CS_DATA_CORPUS_H
#define CS_DATA_CORPUS_H

#include "train/data/dataset.h"
#include "train/data/form.h"
#include "train/data/passage.h"
#include "train/data/spool.h"

typedef struct {
    cs_spool documents; /* int32 ids, end to end */
    cs_spool pair_ids;  /* likewise */
    cs_spool pairs;     /* a cs_pair for each, which points into `pair_ids` */
    cs_tally remarks[CS_REMARK_COUNT];
} cs_corpus;

/* `file` is a .txt or a .jsonl. Close the corpus even if this fails. */
cs_status cs_corpus_create(cs_corpus *corpus, cs_file *file, cs_data_form form,
                           const cs_dataset_options *options, const cs_context *context);
void cs_corpus_close(cs_corpus *corpus);

#endif
