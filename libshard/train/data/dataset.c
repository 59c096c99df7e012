#include "train/data/dataset.h"

#include "base/context.h"
#include "base/memory.h"
#include "operations.h"
#include "random.h"
#include "storage/file.h"
#include "storage/path.h"
#include "train/data/corpus.h"
#include "train/data/token_file.h"

#include <inttypes.h>
#include <string.h>
#include <strings.h>

/* A sample is a window of seq_len + 1 ids in the stream of documents, which shares its last id with
 * the next window, or else one prompt with its completion. The windows are numbered first. */
struct cs_dataset {
    int64_t seq_len;
    bool shuffle;
    uint64_t seed;

    cs_file file;
    bool is_text;
    cs_token_file tokens; /* unless it is text */
    cs_corpus corpus;     /* if it is */
    int64_t stream_length, windows;
    int32_t *sample; /* seq_len + 1 ids */
};

typedef enum { BIN, NPY, TXT, JSONL } data_form;

#define KNOWN_FORMS ".bin, .npy, .txt or .jsonl"

static const struct {
    const char *extension;
    data_form form;
} forms[] = {
    {".bin", BIN},     {".npy", NPY},    {".txt", TXT},
    {".jsonl", JSONL}, {".json", JSONL}, {".ndjson", JSONL},
};

/* What people find in place of their data. A raw .bin has no signature of its own, so these are
 * long enough not to occur as its first tokens. */
static const cs_impostor impostors[] = {
    {CS_SIGNATURE("version https://git-lfs"), CS_DAMAGED,
     "a Git LFS pointer, not the data; run `git lfs pull`"},
    {CS_SIGNATURE("\x1f\x8b\x08"), CS_UNSUPPORTED, "a gzip file; unpack it first"},
    {CS_SIGNATURE("\x28\xb5\x2f\xfd"), CS_UNSUPPORTED, "a Zstandard file; unpack it first"},
    {CS_SIGNATURE("\xfd\x37zXZ"), CS_UNSUPPORTED, "an xz file; unpack it first"},
    {CS_SIGNATURE("PK\x03\x04"), CS_UNSUPPORTED,
     "a zip archive, as numpy.savez and torch.save write; save the data as " KNOWN_FORMS},
    {CS_SIGNATURE("PAR1\x15"), CS_UNSUPPORTED, "a Parquet file; export it as .jsonl"},
    {CS_SIGNATURE("\xff\xfe\0\0"), CS_UNSUPPORTED, "text in UTF-32; save it as UTF-8"},
    {CS_SIGNATURE("\0\0\xfe\xff"), CS_UNSUPPORTED, "text in UTF-32; save it as UTF-8"},
};

static cs_status form_by_name(data_form *form, const char *path) {
    const char *extension = strrchr(cs_path_name(path), '.');
    for (size_t i = 0; extension && i < CS_LENGTH(forms); i++) {
        if (strcasecmp(extension, forms[i].extension) == 0) {
            *form = forms[i].form;
            return CS_OK;
        }
    }
    return cs_fail(CS_UNSUPPORTED, "%s: unknown form of data; the extension must be " KNOWN_FORMS,
                   path);
}

/* Opens the file, unless it is empty or its name or first bytes show that it is not data. */
static cs_status identify(cs_file *file, data_form *form, const char *path) {
    if (cs_path_is_folder(path))
        return cs_fail(CS_UNSUPPORTED, "%s: a folder; name one " KNOWN_FORMS " file", path);
    CS_TRY(cs_file_open(file, path));
    if (file->size == 0)
        return cs_fail(CS_INVALID, "%s: too little data: the file is empty", path);

    char start[32] = "";
    size_t length = CS_MIN(file->size, sizeof start - 1);
    CS_TRY(cs_file_read(file, 0, start, length));
    CS_TRY(
        cs_blame(cs_check_impostors(start, length, impostors, CS_LENGTH(impostors)), "%s", path));
    if (!cs_starts_with(start, CS_NPY_MAGIC))
        return form_by_name(form, path);
    *form = NPY;
    return CS_OK;
}

static cs_label counted(int64_t count, const char *noun) {
    return cs_label_printf("%s %s%s", cs_count_label((uint64_t)count).text, noun,
                           count == 1 ? "" : "s");
}

static cs_status refuse_too_little(const cs_dataset *self) {
    cs_tally dropped = self->corpus.notes[CS_DROPPED];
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
    static const char *const notes[CS_RECORD_NOTE_COUNT] = {
        [CS_TRUNCATED] = "truncated to the sequence length",
        [CS_DROPPED] = "dropped for having no completion token within the sequence length",
        [CS_TEXT_IGNORED] = "read as \"prompt\" and \"completion\", ignoring \"text\"",
    };
    for (cs_record_note note = 0; note < CS_RECORD_NOTE_COUNT; note++) {
        cs_tally tally = self->corpus.notes[note];
        if (tally.count > 0)
            cs_note(context, "%s: %s %s, the first at line %" PRId64, self->file.path,
                    counted(tally.count, "record").text, notes[note], tally.first_line);
    }
    if (self->corpus.pair_count > 0 && self->stream_length > 0)
        cs_note(context, "%s: mixes two kinds of record: %s of \"text\" give %s, and prompts %s",
                self->file.path, counted(self->stream_length, "token").text,
                counted(self->windows, "sample").text,
                counted(self->corpus.pair_count, "sample").text);
}

static cs_status load(cs_dataset *self, const char *path, const cs_dataset_options *options,
                      const cs_context *context) {
    data_form form;
    CS_TRY(identify(&self->file, &form, path));
    self->is_text = form == TXT || form == JSONL;
    if (self->is_text)
        CS_TRY(cs_corpus_create(&self->corpus, &self->file, form == JSONL, options, context));
    else
        CS_TRY(
            cs_token_file_open(&self->tokens, &self->file, form == NPY, options->vocab, context));
    self->stream_length = self->is_text ? self->corpus.stream_length : self->tokens.layout.count;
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
    return dataset->windows + dataset->corpus.pair_count;
}

uint32_t cs_dataset_fingerprint(const cs_dataset *dataset) {
    return dataset->is_text ? dataset->corpus.fingerprint : dataset->tokens.fingerprint;
}

/* Narrower halves would make some orders of a few samples likelier than others. */
enum { ROUNDS = 8, LEAST_HALF_BITS = 4 };

/* Keeps the order apart from whatever else the seed decides. */
#define ORDER_STREAM 0x6f72646572u

/* A Feistel network: a keyed permutation of the numbers of 2 * `half_bits` bits. */
static uint64_t permute(uint64_t value, int half_bits, uint64_t key) {
    uint64_t mask = ((uint64_t)1 << half_bits) - 1;
    uint64_t left = value >> half_bits, right = value & mask;
    for (uint64_t round = 0; round < ROUNDS; round++) {
        uint64_t mixed = left ^ (cs_random(cs_random(key, round), right) & mask);
        left = right;
        right = mixed;
    }
    return left << half_bits | right;
}

/* The sample at `position`, where every epoch of `samples` positions is a new permutation. */
static int64_t shuffled_sample(int64_t position, int64_t samples, uint64_t seed) {
    uint64_t key = cs_random(cs_random(seed, ORDER_STREAM), (uint64_t)(position / samples));
    int half_bits = LEAST_HALF_BITS;
    while ((samples - 1) >> half_bits >> half_bits != 0)
        half_bits++;
    /* Following a cycle until it comes back into range permutes the range. */
    uint64_t sample = (uint64_t)(position % samples);
    do
        sample = permute(sample, half_bits, key);
    while (sample >= (uint64_t)samples);
    return (int64_t)sample;
}

/* Fills `sample`. A window is described as a pair in which every target counts. */
static cs_status fetch(cs_pair *extent, cs_dataset *self, int64_t number) {
    if (number >= self->windows)
        return cs_corpus_read_pair(extent, self->sample, &self->corpus, number - self->windows);
    *extent = (cs_pair){number * self->seq_len, self->seq_len + 1, 1};
    return self->is_text
               ? cs_corpus_read(self->sample, &self->corpus, extent->first, extent->length)
               : cs_token_file_read(self->sample, &self->tokens, extent->first, extent->length);
}

cs_status cs_dataset_read(int32_t *inputs, int32_t *targets, cs_dataset *dataset,
                          int64_t position) {
    if (position < 0)
        return cs_fail(CS_INVALID, "%s: no sample at position %" PRId64, dataset->file.path,
                       position);
    int64_t samples = cs_dataset_samples(dataset);
    cs_pair extent;
    CS_TRY(fetch(&extent, dataset,
                 dataset->shuffle ? shuffled_sample(position, samples, dataset->seed)
                                  : position % samples));
    for (int64_t i = 0; i < dataset->seq_len; i++) {
        bool counts = i + 1 >= extent.masked && i + 1 < extent.length;
        inputs[i] = i < extent.length ? dataset->sample[i] : 0;
        targets[i] = counts ? dataset->sample[i + 1] : CS_NO_TARGET;
    }
    return CS_OK;
}
