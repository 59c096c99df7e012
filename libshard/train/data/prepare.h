/* Having the Python package turn what only it reads, such as chats and Parquet, into JSONL. */
#ifndef CS_DATA_PREPARE_H
#define CS_DATA_PREPARE_H

#include "storage/staging.h"
#include "train/data/files.h"

/* Starts zeroed. */
typedef struct {
    const cs_input_files *files; /* NULL until it has run */
    size_t first;
    cs_staging scratch;
} cs_preparation;

/* Python is slow to start, so one process takes every file of records from number `first` on. */
cs_status cs_preparation_run(cs_preparation *preparation, const cs_input_files *files, size_t first,
                             const cs_dataset_options *options, const cs_context *context);
bool cs_preparation_has(const cs_preparation *preparation, size_t index);
/* The file's JSONL, whose line N stands for its line, record or row N. */
cs_status cs_preparation_output(cs_path *path, const cs_preparation *preparation, size_t index);
/* Removes the outputs. */
void cs_preparation_free(cs_preparation *preparation);

/* Adds the files of a model's folder, which may be NULL, that its tokenizer and its chat template
 * are read from. */
cs_status cs_tokenizer_file_names(cs_names *names, const char *folder);

#endif
