/* A file of token ids, read in place: a raw .bin, one with llm.c's header, or a NumPy array. */
#ifndef CS_DATA_TOKEN_FILE_H
#define CS_DATA_TOKEN_FILE_H

#include "storage/file.h"

#define CS_NPY_MAGIC "\x93NUMPY"

typedef struct {
    uint64_t offset; /* of the first token */
    int64_t count;
    size_t width; /* 1, 2, 4 or 8 bytes */
    bool is_signed, big_endian;
} cs_token_layout;

typedef struct {
    cs_file *file;
    cs_token_layout layout;
    int64_t vocab;
    uint32_t fingerprint; /* of the ids, however they are stored */
} cs_token_file;

/* Checks the header and every token. `file` is a .bin or a .npy, and stays the caller's. */
cs_status cs_token_file_open(cs_token_file *tokens, cs_file *file, bool is_npy, int64_t vocab,
                             const cs_context *context);
/* Fails if the file has changed; never gives an id outside the vocabulary. */
cs_status cs_token_file_read(int32_t *ids, const cs_token_file *tokens, int64_t first,
                             int64_t count);

#endif
