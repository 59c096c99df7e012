/* The tokens of a dataset's text files, made once and kept on disk. They do not depend on the
 * length of a sample, or on the packing. */
#ifndef CS_DATA_CORPUS_H
#define CS_DATA_CORPUS_H

#include "train/data/files.h"
#include "train/data/spool.h"

typedef struct {
    const cs_input_files *files;
    cs_spool words; /* as text_chunk.h describes them */
} cs_corpus;

/* Passes over the files that hold ids. `files` must outlive it. Close it even if this fails. */
cs_status cs_corpus_create(cs_corpus *corpus, const cs_input_files *files,
                           const cs_dataset_options *options, const cs_context *context);
void cs_corpus_close(cs_corpus *corpus);

typedef struct {
    const cs_input_file *file;
    int64_t line;
    bool is_labelled;  /* and so has two words a token; otherwise it is a document */
    bool ignores_text; /* it has a "text" that is not used */
    int64_t first;     /* its first word */
    int64_t length;    /* in tokens */
    /* Of a labelled record: its targets, those among its first `limit` tokens, and the place of the
     * first. The first token of a record is never a target. */
    int64_t counted, counted_within, first_counted;
    uint32_t remainder; /* of the CRC of its words */
} cs_record;

typedef cs_status cs_record_visitor(void *state, const cs_record *record);

/* Calls `visit` for each record in turn. */
cs_status cs_corpus_scan(const cs_corpus *corpus, int64_t limit, cs_record_visitor *visit,
                         void *state, const cs_context *context);

#endif
