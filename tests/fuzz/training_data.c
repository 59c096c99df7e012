/* Tokenizers and data files, used as colotrain uses them. */
#include "targets.h"

#include "base/memory.h"
#include "storage/path.h"
#include "train/data/dataset.h"
#include "train/tokenizer/tokenizer.h"

#include <string.h>

enum { SEQ_LEN = 4, VOCAB = 50000, MAX_SAMPLES = 16 };

static const char text[] =
    "  The cat's hat, <s>at 12345</s>!\r\n\n\tthe Ca\u0301t \u00e9\u00df\ufb01 "
    "\u4e2d\u6587 \ud55c \U0001f600<|endoftext|> ";

static cs_status encode(const cs_tokenizer *tokenizer) {
    cs_encoder *encoder;
    CS_TRY(cs_encoder_create(&encoder, tokenizer));
    cs_tokens tokens = {0};
    size_t cut = cs_tokenizer_cut(tokenizer, text, strlen(text));
    cs_status status = cs_encode(&tokens, encoder, text, cut, false);
    if (status == CS_OK)
        status = cs_encode(&tokens, encoder, text + cut, strlen(text) - cut, cut > 0);
    free(tokens.ids);
    cs_encoder_free(encoder);
    return status;
}

cs_status fuzz_tokenizer(const fuzz_case *given) {
    cs_tokenizer *tokenizer;
    cs_status status = cs_tokenizer_open(&tokenizer, given->input);
    if (status == CS_OK)
        status = encode(tokenizer);
    cs_tokenizer_free(tokenizer);
    return status;
}

/* An id outside the vocabulary would index past the embedding. */
static cs_status read_samples(cs_dataset *dataset) {
    for (int64_t i = 0; i < CS_MIN(cs_dataset_samples(dataset) + 1, MAX_SAMPLES); i++) {
        int32_t inputs[SEQ_LEN], targets[SEQ_LEN], positions[SEQ_LEN];
        CS_TRY(cs_dataset_read(&(cs_sample){inputs, targets, positions, 0}, dataset, i));
        for (int t = 0; t < SEQ_LEN; t++)
            if (inputs[t] < 0 || inputs[t] >= VOCAB || targets[t] >= VOCAB || positions[t] > t)
                abort();
    }
    return CS_OK;
}

/* The data is the first file. */
cs_status fuzz_tokens(const fuzz_case *given) {
    cs_path path;
    CS_TRY(cs_path_join(&path, given->input,
                        given->files->count ? given->files->files[0].name.text : "absent"));
    cs_dataset_options options = {SEQ_LEN, VOCAB, given->input, given->input, .shuffle = true};
    cs_dataset *dataset;
    setenv("COLOSHARD_PYTHON", "/dev/null", true); /* starting one for each case would be slow */
    cs_status status = cs_dataset_open(&dataset, (cs_strings){CS_WORDS(path.text), 1}, &options,
                                       &(cs_context){.threads = 1});
    if (status == CS_OK)
        status = read_samples(dataset);
    cs_dataset_close(dataset);
    return status;
}
