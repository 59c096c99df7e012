/* The files of a model's folder that describe its tokenizer. */
#ifndef CS_TOKENIZER_SOURCES_H
#define CS_TOKENIZER_SOURCES_H

#include "storage/path.h"
#include "train/tokenizer/pipeline.h"

typedef struct {
    cs_path path;
    cJSON *json; /* NULL if the file is absent */
} cs_source;

typedef struct {
    cs_source description; /* tokenizer.json */
    cs_source vocabulary;  /* vocab.json; read only without a description */
    cs_source settings;    /* tokenizer_config.json */
    cs_source special_map; /* special_tokens_map.json */
    cs_source added;       /* added_tokens.json */
    cs_source model;       /* config.json */
} cs_sources;

/* Gives a tokenizer that has its steps and vocabulary the added tokens and the end token. Without
 * a description, it also sets the tokens around a text. */
cs_status cs_specials_read(cs_tokenizer *tokenizer, const cs_sources *sources);
/* Sets the tokens around a text from the "post_processor" of tokenizer.json. */
cs_status cs_post_processor_read(cs_tokenizer *tokenizer, const cJSON *item);

#endif
