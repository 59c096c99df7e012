/* The files that a dataset's paths stand for, and the form of each. */
#ifndef CS_DATA_FILES_H
#define CS_DATA_FILES_H

#include "storage/file.h"
#include "train/data/dataset.h"

/* The first two hold ids, and the last three are read only by the Python package. */
typedef enum {
    CS_DATA_BIN,
    CS_DATA_NPY,
    CS_DATA_TXT,
    CS_DATA_JSONL,
    CS_DATA_COMPRESSED, /* JSONL or an array */
    CS_DATA_ARRAY,
    CS_DATA_TABLE, /* Parquet or Arrow */
} cs_data_form;

typedef struct {
    char *path;
    cs_data_form form;
} cs_input_file;

typedef struct {
    cs_input_file *items;
    size_t count;
} cs_input_files;

/* Starts zeroed, and gets at least one file. Free it even after a failure. */
cs_status cs_input_files_find(cs_input_files *files, cs_strings paths,
                              const cs_dataset_options *options, const cs_context *context);
void cs_input_files_free(cs_input_files *files);

static inline bool cs_holds_ids(const cs_input_file *file) {
    return file->form <= CS_DATA_NPY;
}

/* What a record's number counts in messages. */
static inline const char *cs_record_unit(const cs_input_file *file) {
    return file->form == CS_DATA_TABLE ? "row" : file->form == CS_DATA_ARRAY ? "record" : "line";
}

#endif
