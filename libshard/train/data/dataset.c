#include "train/data/dataset.h"

#include "base/context.h"
#include "base/crc32c.h"
#include "base/memory.h"
#include "operations.h"
#include "random.h"
#include "train/data/packing.h"
#include "train/data/token_file.h"

#include <inttypes.h>

/* A file of ids. Its samples are windows of seq_len + 1 ids, each of which shares its last id with
 * the next. */
typedef struct {
    cs_file file;
    cs_token_file tokens;
    int64_t end; /* the number of the sample after its last */
} id_stream;

/* The streams' samples are numbered first, and then the corpus's. */
struct cs_dataset {
    int64_t seq_len, vocab;
    bool shuffle;
    uint64_t seed;

    cs_input_files files;
    id_stream *streams;
    size_t stream_count;
    int64_t windows;
    cs_corpus corpus;
    cs_packing packing;
    uint32_t fingerprint;
    cs_sequence sequence;
};

static cs_status add_stream(cs_dataset *self, const cs_input_file *file,
                            const cs_context *context) {
    id_stream *stream = &self->streams[self->stream_count++];
    CS_TRY(cs_file_open(&stream->file, file->path));
    CS_TRY(cs_token_file_open(&stream->tokens, &stream->file, file->form == CS_DATA_NPY,
                              self->vocab, context));
    int64_t length = stream->tokens.layout.count;
    if (length <= self->seq_len)
        return cs_blame(cs_refuse_short_stream(length, self->seq_len), "%s", file->path);
    stream->end = self->windows += (length - 1) / self->seq_len;
    return CS_OK;
}

/* One part has its own fingerprint, as it had when data was always one file. */
static void add_fingerprint(cs_dataset *self, uint32_t part, bool is_first) {
    self->fingerprint = is_first ? part : cs_crc_extend(self->fingerprint, &part, sizeof part);
}

static cs_status load(cs_dataset *self, cs_strings paths, const cs_dataset_options *options,
                      const cs_context *context) {
    const cs_input_files *files = &self->files;
    CS_TRY(cs_input_files_find(&self->files, paths, options, context));
    CS_TRY(CS_NEW(self->streams, files->count));
    for (const cs_input_file *file = files->items; file < files->items + files->count; file++)
        if (cs_holds_ids(file))
            CS_TRY(add_stream(self, file, context));
    for (size_t i = 0; i < self->stream_count; i++)
        add_fingerprint(self, self->streams[i].tokens.fingerprint, i == 0);
    if (self->stream_count < files->count) {
        CS_TRY(cs_corpus_create(&self->corpus, files, options, context));
        CS_TRY(cs_packing_create(&self->packing, &self->corpus, paths.items[0], options, context));
        add_fingerprint(self, self->packing.fingerprint, self->stream_count == 0);
    }
    return cs_sequence_create(&self->sequence, self->seq_len + 1);
}

cs_status cs_dataset_open(cs_dataset **dataset, cs_strings paths, const cs_dataset_options *options,
                          const cs_context *context) {
    *dataset = NULL;
    if (options->seq_len < 1 || options->seq_len >= INT32_MAX || options->vocab < 1 ||
        options->vocab > INT32_MAX)
        return cs_fail(CS_INVALID,
                       "%s: cannot make samples of length %" PRId64 " for a vocabulary of %" PRId64,
                       paths.items[0], options->seq_len, options->vocab);
    cs_dataset *self;
    CS_TRY(CS_NEW(self, 1));
    self->seq_len = options->seq_len;
    self->vocab = options->vocab;
    self->shuffle = options->shuffle;
    self->seed = options->seed;
    cs_context resolved = cs_context_resolve(context);
    cs_status status = load(self, paths, options, &resolved);
    if (status == CS_OK)
        *dataset = self;
    else
        cs_dataset_close(self);
    return status;
}

void cs_dataset_close(cs_dataset *dataset) {
    if (!dataset)
        return;
    for (size_t i = 0; i < dataset->stream_count; i++)
        cs_file_close(&dataset->streams[i].file);
    free(dataset->streams);
    cs_packing_free(&dataset->packing);
    cs_corpus_close(&dataset->corpus);
    cs_input_files_free(&dataset->files);
    cs_sequence_free(&dataset->sequence);
    free(dataset);
}

int64_t cs_dataset_samples(const cs_dataset *dataset) {
    return dataset->windows + dataset->packing.count;
}

uint32_t cs_dataset_fingerprint(const cs_dataset *dataset) {
    return dataset->fingerprint;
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

static cs_status read_window(cs_dataset *self, int64_t number) {
    const id_stream *stream = self->streams;
    int64_t first = 0;
    while (number >= stream->end)
        first = stream++->end;
    cs_sequence *sequence = &self->sequence;
    sequence->length = self->seq_len + 1;
    CS_TRY(cs_token_file_read(sequence->ids, &stream->tokens, (number - first) * self->seq_len,
                              sequence->length));
    for (int32_t i = 0; i < sequence->length; i++) {
        sequence->labels[i] = sequence->ids[i];
        sequence->positions[i] = i;
    }
    return CS_OK;
}

cs_status cs_dataset_read(cs_sample *sample, cs_dataset *dataset, int64_t position) {
    if (position < 0)
        return cs_fail(CS_INVALID, "%s: no sample at position %" PRId64,
                       dataset->files.items[0].path, position);
    int64_t samples = cs_dataset_samples(dataset);
    int64_t number =
        dataset->shuffle ? shuffled_sample(position, samples, dataset->seed) : position % samples;
    cs_sequence *sequence = &dataset->sequence;
    CS_TRY(number < dataset->windows
               ? read_window(dataset, number)
               : cs_packing_read(sequence, &dataset->packing, number - dataset->windows));
    /* A record's first token is no target of the record before it. Padding lengthens the last. */
    for (int64_t i = 0; i < dataset->seq_len; i++) {
        bool is_real = i < sequence->length;
        bool has_next = i + 1 < sequence->length && sequence->positions[i + 1] > 0;
        sample->inputs[i] = is_real ? sequence->ids[i] : 0;
        sample->targets[i] = has_next ? sequence->labels[i + 1] : CS_NO_TARGET;
        sample->positions[i] = is_real ? sequence->positions[i] : sample->positions[i - 1] + 1;
    }
    sample->length = CS_MIN(sequence->length, dataset->seq_len);
    return CS_OK;
}
