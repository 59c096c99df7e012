/* A tokenizer is a list of steps and then BPE. Each step rewrites a segment of text or splits it,
 * and hands the results to the next. The steps are: added tokens, the normalizers, the added
 * tokens that match normalized text, and the pre-tokenizers. */
#ifndef CS_TOKENIZER_PIPELINE_H
#define CS_TOKENIZER_PIPELINE_H

#include "storage/path.h"
#include "train/tokenizer/added.h"
#include "train/tokenizer/bpe.h"
#include "train/tokenizer/pattern.h"

#define CS_MAX_STEPS 32

/* Where a segment begins: at the start of a document, at a cut in one, or anywhere else. */
typedef enum { CS_AT_START, CS_AT_CUT, CS_FURTHER_ON } cs_segment_start;

typedef struct {
    cs_str text;
    cs_segment_start origin;
} cs_segment;

typedef enum {
    CS_STEP_ADDED,
    CS_STEP_SPLIT,
    CS_STEP_NORMALIZE,
    CS_STEP_LOWERCASE,
    CS_STEP_STRIP,
    CS_STEP_PREPEND,
    CS_STEP_REPLACE,
    CS_STEP_SPELL_BYTES,
} cs_step_kind;

/* What a split does with its delimiters. */
typedef enum {
    CS_REMOVED,
    CS_ISOLATED,
    CS_MERGED_WITH_PREVIOUS,
    CS_MERGED_WITH_NEXT,
    CS_CONTIGUOUS,
} cs_split_behavior;

typedef struct {
    cs_step_kind kind;

    cs_added_set added;

    cs_pattern *pattern;  /* split, replace */
    cs_text literal;      /* what the pattern matches, if that is one string */
    bool by_char;         /* the pattern matches single characters, whatever their neighbours */
    cs_pattern *boundary; /* matches two characters between which the split always falls */
    cs_split_behavior behavior;
    bool invert; /* the delimiters are what the pattern does not match */

    cs_normal_form form;
    bool strip_left, strip_right;

    cs_text content;     /* prepend, replace */
    bool only_at_start;  /* prepend to the text, not to each segment */
    bool unless_present; /* do not prepend to a segment that starts with the content */
} cs_step;

struct cs_tokenizer {
    cs_step steps[CS_MAX_STEPS];
    size_t step_count;
    size_t normalized_step; /* the second CS_STEP_ADDED; the first is step 0 */
    cs_bpe bpe;
    cs_tokens before, after;
    int32_t end;
};

typedef struct {
    cs_path path;
    cJSON *json; /* NULL if the file is absent */
} cs_tokenizer_file;

/* The files of a model's folder that describe its tokenizer. */
typedef struct {
    cs_tokenizer_file description; /* tokenizer.json */
    cs_tokenizer_file vocabulary;  /* vocab.json; read only without a description */
    cs_tokenizer_file settings;    /* tokenizer_config.json */
    cs_tokenizer_file special_map; /* special_tokens_map.json */
    cs_tokenizer_file added;       /* added_tokens.json */
    cs_tokenizer_file model;       /* config.json */
} cs_tokenizer_files;

/* Gives a tokenizer that has its steps and vocabulary the added tokens and the end token. Without
 * a description, it also sets the tokens around a text. */
cs_status cs_specials_read(cs_tokenizer *tokenizer, const cs_tokenizer_files *files);

/* The steps from "normalizer" and "pre_tokenizer" of tokenizer.json, with no added tokens yet. */
cs_status cs_steps_read(cs_tokenizer *tokenizer, const cJSON *description);
/* The same for the two kinds of tokenizer that may come as vocab.json and merges.txt. */
cs_status cs_steps_of_gpt2(cs_tokenizer *tokenizer, bool prefix_space);
cs_status cs_steps_of_qwen2(cs_tokenizer *tokenizer, bool prefix_space);
void cs_steps_free(cs_tokenizer *tokenizer);

/* Applies a step that does not split. The result may lie in `buffer`, and may be empty. It fails
 * if the result is out of all proportion to the `source_length` that the first step was given. */
cs_status cs_rewrite(cs_segment *segment, cs_text *buffer, cs_matcher *matcher, const cs_step *step,
                     size_t source_length);

#endif
