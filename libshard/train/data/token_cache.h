/* A file that keeps a corpus's words, so that a resumed run need not make them again. */
#ifndef CS_DATA_TOKEN_CACHE_H
#define CS_DATA_TOKEN_CACHE_H

#include "train/data/files.h"
#include "train/data/spool.h"

typedef struct {
    const char *path;
    const cs_context *context;
    /* Of all that the words depend on: the contents of the data and of the tokenizer's files. */
    uint32_t data_key, tokenizer_key;
} cs_token_cache;

/* Reads the data through for its key. */
cs_status cs_token_cache_open(cs_token_cache *cache, const cs_input_files *files,
                              const cs_dataset_options *options, const cs_context *context);
/* Leaves `words` empty if the file is absent, damaged or of other data. */
cs_status cs_token_cache_load(cs_spool *words, bool *is_loaded, const cs_token_cache *cache);
/* Training can do without the file, so trouble with it is only a note. */
cs_status cs_token_cache_save(const cs_token_cache *cache, const cs_spool *words);

#endif
