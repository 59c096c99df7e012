#include "train/data/dataset.h"

#include "base/context.h"
#include "base/crc32c.h"
#include "base/memory.h"
#include "operations.h"
#include "train/data/corpus.h"
#include "train/data/order.h"
#include "train/data/token_file.h"

#include <inttypes.h>

/* The windows of a stream of tokens are numbered first, then the pairs. */
struct cs_dataset {
    int64_t seq_len;
    bool shuffle;
    uint64_t seed;

    cs_file file;
    bool is_text;
    cs_token_file tokens; /* unless it is text */
    cs_corpus corpus;     /* if it is */
    int64_t stream_length, windows, pairs;
    uint32_t fingerprint;
    int32_t *sample; /* seq_len + 1 ids */
};

static cs_label counted(int64_t count, const char *noun) {
    return cs_label_printf("%s %s%s", cs_count_label((uint64_t)count).text, noun,
                           count == 1 ? "" : "s");
}

static cs_status open_tokens(cs_dataset *self, cs_data_form form, int64_t vocab,
                             const cs_context *context) {
    CS_TRY(cs_token_file_open(&self->tokens, &self->file, form, vocab, context));
    self->stream_length = self->tokens.layout.count;
    self->fingerprint = self->tokens.fingerprint;
    return CS_OK;
}

static cs_status open_text(cs_dataset *self, cs_data_form form, const cs_dataset_options *options,
                           const cs_context *context) {
    cs_corpus *corpus = &self->corpus;
    CS_TRY(cs_corpus_create(corpus, &self->file, form, options, context));
    self->stream_length = (int64_t)(corpus->documents.size / sizeof(int32_t));
    self->pairs = (int64_t)(corpus->pairs.size / sizeof(cs_pair));

    /* The CRC of the spools end to end: without pairs, that of the same ids in a token file. */
    const cs_spool *spools[] = {&corpus->documents, &corpus->pair_ids, &corpus->pairs};
    uint32_t remainder = 0;
    uint64_t size = 0;
    for (size_t i = 0; i < CS_LENGTH(spools); i++) {
        remainder = cs_crc_shift(remainder, spools[i]->size) ^ spools[i]->remainder;
        size += spools[i]->size;
    }
    self->fingerprint = cs_crc_finish(remainder, size);
    return CS_OK;
}

static cs_status refuse_too_little(const cs_dataset *self) {
    cs_tally dropped = self->corpus.remarks[CS_DROPPED];
    if (dropped.count > 0)
        return cs_fail(CS_INVALID,
                       "%s: too little data: no record has a completion token within the sequence "
                       "length of %" PRId64 " (%s dropped, the first at line %" PRId64 ")",
                       self->file.path, self->seq_len, counted(dropped.count, "record").text,
                       dropped.first_line);
    return cs_fail(CS_INVALID,
                   "%s: too little data: it has %s, and one sample of sequence length %" PRId64
                   " needs %s",
                   self->file.path, counted(self->stream_length, "token").text, self->seq_len,
                   cs_count_label((uint64_t)self->seq_len + 1).text);
}

static void give_notes(const cs_dataset *self, const cs_context *context) {
    static const char *const remarks[CS_REMARK_COUNT] = {
        [CS_TRUNCATED] = "truncated to the sequence length",
        [CS_DROPPED] = "dropped for having no completion token within the sequence length",
        [CS_TEXT_IGNORED] = "read as \"prompt\" and \"completion\", ignoring \"text\"",
    };
    for (cs_remark remark = 0; remark < CS_REMARK_COUNT; remark++) {
        cs_tally tally = self->corpus.remarks[remark];
        if (tally.count > 0)
            cs_note(context, "%s: %s %s, the first at line %" PRId64, self->file.path,
                    counted(tally.count, "record").text, remarks[remark], tally.first_line);
    }
    if (self->pairs > 0 && self->stream_length > 0)
        cs_note(context, "%s: mixes two kinds of record: %s of \"text\" give %s, and prompts %s",
                self->file.path, counted(self->stream_length, "token").text,
                counted(self->windows, "sample").text, counted(self->pairs, "sample").text);
}

static cs_status load(cs_dataset *self, const char *path, const cs_dataset_options *options,
                      const cs_context *context) {
    cs_data_form form;
    CS_TRY(cs_data_identify(&self->file, &form, path));
    self->is_text = form == CS_DATA_TXT || form == CS_DATA_JSONL;
    CS_TRY(self->is_text ? open_text(self, form, options, context)
                         : open_tokens(self, form, options->vocab, context));
    self->windows = CS_MAX(self->stream_length - 1, 0) / self->seq_len;
    if (cs_dataset_samples(self) == 0)
        return refuse_too_little(self);
    give_notes(self, context);
    return CS_NEW(self->sample, self->seq_len + 1);
}

cs_status cs_dataset_open(cs_dataset **dataset, const char *path, const cs_dataset_options *options,
                          const cs_context *context) {
    *dataset = NULL;
    if (options->seq_len < 1 || options->seq_len >= INT32_MAX || options->vocab < 1 ||
        options->vocab > INT32_MAX)
        return cs_fail(CS_INVALID,
                       "%s: cannot make samples of length %" PRId64 " for a vocabulary of %" PRId64,
                       path, options->seq_len, options->vocab);
    cs_dataset *self;
    CS_TRY(CS_NEW(self, 1));
    self->seq_len = options->seq_len;
    self->shuffle = options->shuffle;
    self->seed = options->seed;
    cs_context resolved = cs_context_resolve(context);
    cs_status status = load(self, path, options, &resolved);
    if (status == CS_OK)
        *dataset = self;
    else
        cs_dataset_close(self);
    return status;
}

void cs_dataset_close(cs_dataset *dataset) {
    if (!dataset)
        return;
    cs_corpus_close(&dataset->corpus);
    cs_file_close(&dataset->file);
    free(dataset->sample);
    free(dataset);
}

int64_t cs_dataset_samples(const cs_dataset *dataset) {
    return dataset->windows + dataset->pairs;
}

uint32_t cs_dataset_fingerprint(const cs_dataset *dataset) {
    return dataset->fingerprint;
}

/* Fills `sample`. A window is described as a pair in which every target counts. */
static cs_status fetch(cs_pair *extent, cs_dataset *self, int64_t number) {
    cs_spool *ids = &self->corpus.documents;
    if (number < self->windows) {
        *extent = (cs_pair){number * self->seq_len, self->seq_len + 1, 1};
    } else {
        ids = &self->corpus.pair_ids;
        CS_TRY(cs_spool_read(&self->corpus.pairs,
                             (uint64_t)(number - self->windows) * sizeof *extent, extent,
                             sizeof *extent));
    }
    if (!self->is_text)
        return cs_token_file_read(self->sample, &self->tokens, extent->first, extent->length);
    return cs_spool_read(ids, (uint64_t)extent->first * sizeof(int32_t), self->sample,
                         (size_t)extent->length * sizeof(int32_t));
}

cs_status cs_dataset_read(int32_t *inputs, int32_t *targets, cs_dataset *dataset,
                          int64_t position) {
    if (position < 0)
        return cs_fail(CS_INVALID, "%s: no sample at position %" PRId64, dataset->file.path,
                       position);
    int64_t samples = cs_dataset_samples(dataset);
    cs_pair extent;
    CS_TRY(fetch(&extent, dataset,
                 dataset->shuffle ? cs_shuffled_sample(position, samples, dataset->seed)
                                  : position % samples));
    for (int64_t i = 0; i < dataset->seq_len; i++) {
        bool counts = i + 1 >= extent.masked && i + 1 < extent.length;
        inputs[i] = i < extent.length ? dataset->sample[i] : 0;
        targets[i] = counts ? dataset->sample[i + 1] : CS_NO_TARGET;
    }
    return CS_OK;
}
