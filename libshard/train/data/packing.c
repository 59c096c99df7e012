/* A sample is a list of excerpts of records, with room for seq_len + 1 tokens, since its last is
 * only a target. A labelled record is one excerpt, which loses what does not fit. A long document
 * is several, each of which shares its last token with the next, so that no target is lost.
 *
 * A lone .txt is instead one stream, which is cut into windows as a file of ids is. */
#include "train/data/packing.h"

#include "base/context.h"
#include "base/crc32c.h"
#include "base/memory.h"
#include "train/data/best_fit.h"

#include <inttypes.h>

/* The excerpts that are packed together. More would take memory, and gain next to nothing. */
enum { BATCH_OF_EXCERPTS = 1 << 16 };

typedef struct {
    int64_t first; /* word */
    int32_t length;
    int16_t is_labelled;
    int16_t continues; /* the one before it, as if they were one record */
} excerpt;

typedef struct {
    int64_t first, count;
} excerpt_list;

/* What can happen to a record that is worth a note. */
enum { TRUNCATED, DROPPED, UNCOUNTED, TEXT_IGNORED, FATE_COUNT };

typedef struct {
    int64_t count;
    cs_record first;
} record_tally;

typedef struct {
    cs_packing *packing;
    const char *name;
    int32_t capacity;
    bool packs;

    excerpt *waiting;
    int32_t *sizes, *next; /* for cs_best_fit */
    int32_t waiting_count;
    excerpt_list sample; /* under way */
    int32_t filled;      /* tokens of that, in a stream */

    record_tally fates[FATE_COUNT];
    int64_t stream_length, counted, lost, longest;

    /* Remainders and sizes for the fingerprint, which is the CRC of the three parts end to end. */
    struct fingerprint_part {
        uint32_t remainder;
        uint64_t size;
    } parts[3];
    cs_sequence sequence;
} packer;

static void packer_free(packer *self) {
    free(self->waiting);
    free(self->sizes);
    free(self->next);
    cs_sequence_free(&self->sequence);
}

cs_status cs_sequence_create(cs_sequence *sequence, int64_t capacity) {
    CS_TRY(CS_NEW(sequence->ids, 5 * capacity));
    sequence->labels = sequence->ids + capacity;
    sequence->positions = sequence->labels + capacity;
    sequence->words = sequence->positions + capacity;
    return CS_OK;
}

void cs_sequence_free(cs_sequence *sequence) {
    free(sequence->ids);
}

static cs_status read_excerpt(cs_sequence *sequence, const cs_corpus *corpus, excerpt part) {
    int64_t stride = part.is_labelled ? 2 : 1;
    const int32_t *word = sequence->words;
    CS_TRY(cs_spool_read(sequence->words, sizeof *word, &corpus->words, part.first,
                         stride * part.length));
    int32_t position = part.continues ? (int32_t)sequence->length : 0;
    for (int32_t i = 0; i < part.length; i++, word += stride, sequence->length++) {
        sequence->ids[sequence->length] = word[0];
        sequence->labels[sequence->length] = part.is_labelled ? word[1] - 1 : word[0];
        sequence->positions[sequence->length] = position + i;
    }
    return CS_OK;
}

cs_status cs_packing_read(cs_sequence *sequence, const cs_packing *packing, int64_t number) {
    excerpt_list sample;
    CS_TRY(cs_spool_read(&sample, sizeof sample, &packing->samples, number, 1));
    sequence->length = 0;
    for (int64_t i = 0; i < sample.count; i++) {
        excerpt part;
        CS_TRY(cs_spool_read(&part, sizeof part, &packing->excerpts, sample.first + i, 1));
        CS_TRY(read_excerpt(sequence, packing->corpus, part));
    }
    return CS_OK;
}

/* ---- Making samples ---- */

static cs_status extend_sample(packer *self, excerpt part) {
    self->sample.count++;
    return cs_spool_append(&self->packing->excerpts, &part, sizeof part);
}

static void begin_sample(packer *self) {
    self->sample = (excerpt_list){self->sample.first + self->sample.count, 0};
}

static cs_status end_sample(packer *self) {
    self->packing->count++;
    CS_TRY(cs_spool_append(&self->packing->samples, &self->sample, sizeof self->sample));
    begin_sample(self);
    return CS_OK;
}

/* Samples come in the order of their first records. */
static cs_status pack_waiting(packer *self) {
    CS_TRY(cs_best_fit(self->next, self->sizes, self->waiting_count, self->capacity));
    for (int32_t first = 0; first < self->waiting_count; first++) {
        if (self->sizes[first] == 0)
            continue;
        for (int32_t i = first; i >= 0; i = self->next[i]) {
            CS_TRY(extend_sample(self, self->waiting[i]));
            self->sizes[i] = 0;
        }
        CS_TRY(end_sample(self));
    }
    self->waiting_count = 0;
    return CS_OK;
}

static cs_status add_excerpt(packer *self, excerpt part) {
    if (!self->packs) {
        CS_TRY(extend_sample(self, part));
        return end_sample(self);
    }
    self->waiting[self->waiting_count] = part;
    self->sizes[self->waiting_count++] = part.length;
    return self->waiting_count < BATCH_OF_EXCERPTS ? CS_OK : pack_waiting(self);
}

static void tally(packer *self, int fate, const cs_record *record) {
    if (self->fates[fate].count++ == 0)
        self->fates[fate].first = *record;
}

static excerpt start_of(const packer *self, const cs_record *labelled) {
    return (excerpt){labelled->first, (int32_t)CS_MIN(labelled->length, self->capacity), true,
                     false};
}

static cs_status add_labelled(packer *self, const cs_record *record) {
    self->counted += record->counted;
    self->lost += record->counted - record->counted_within;
    if (record->ignores_text)
        tally(self, TEXT_IGNORED, record);
    if (record->counted_within < record->counted) {
        self->longest = CS_MAX(self->longest, record->length);
        tally(self, record->counted_within > 0 ? TRUNCATED : DROPPED, record);
    } else if (record->counted == 0) {
        tally(self, UNCOUNTED, record);
    }
    return record->counted_within > 0 ? add_excerpt(self, start_of(self, record)) : CS_OK;
}

static void add_to_fingerprint(struct fingerprint_part *part, const void *data, size_t size) {
    part->remainder = cs_crc_extend(part->remainder, data, size);
    part->size += size;
}

static cs_status add_record(void *state, const cs_record *record) {
    packer *self = state;
    int64_t summary[] = {record->remainder, record->length, record->is_labelled, self->packs};
    add_to_fingerprint(self->parts, summary, sizeof summary);
    if (record->is_labelled)
        return add_labelled(self, record);
    self->counted += CS_MAX(record->length - 1, 0);
    for (int64_t at = 0; at + 1 < record->length; at += self->capacity - 1)
        CS_TRY(add_excerpt(
            self, (excerpt){.first = record->first + at,
                            .length = (int32_t)CS_MIN(record->length - at, self->capacity)}));
    return CS_OK;
}

/* ---- One stream, and then a sample for each labelled record. The fingerprint is the one that
 * coloshard 0.1.0 stored: of the stream's ids, the records' ids, and a table of the records. ----
 */

static cs_status add_to_stream(void *state, const cs_record *record) {
    packer *self = state;
    if (record->is_labelled)
        return CS_OK;
    uint64_t size = (uint64_t)record->length * sizeof(int32_t);
    self->parts[0].remainder = cs_crc_shift(self->parts[0].remainder, size) ^ record->remainder;
    self->parts[0].size += size;
    self->stream_length += record->length;
    for (int64_t at = 0; at < record->length;) {
        int32_t length = (int32_t)CS_MIN(record->length - at, self->capacity - self->filled);
        CS_TRY(extend_sample(self, (excerpt){record->first + at, length, false, true}));
        at += length;
        self->filled += length;
        if (self->filled == self->capacity) {
            CS_TRY(end_sample(self));
            self->filled = 0;
            at--;
        }
    }
    return CS_OK;
}

static cs_status add_after_stream(void *state, const cs_record *record) {
    packer *self = state;
    if (record->counted_within > 0) {
        excerpt part = start_of(self, record);
        int64_t row[] = {(int64_t)(self->parts[1].size / sizeof(int32_t)), part.length,
                         record->first_counted};
        self->sequence.length = 0;
        CS_TRY(read_excerpt(&self->sequence, self->packing->corpus, part));
        add_to_fingerprint(&self->parts[1], self->sequence.ids,
                           (size_t)part.length * sizeof(int32_t));
        add_to_fingerprint(&self->parts[2], row, sizeof row);
    }
    return record->is_labelled ? add_labelled(self, record) : CS_OK;
}

static cs_status join(packer *self, const cs_context *context) {
    const cs_corpus *corpus = self->packing->corpus;
    CS_TRY(cs_sequence_create(&self->sequence, self->capacity));
    CS_TRY(cs_corpus_scan(corpus, self->capacity, add_to_stream, self, context));
    begin_sample(self); /* the last window is not whole */
    return cs_corpus_scan(corpus, self->capacity, add_after_stream, self, context);
}

static cs_status pack(packer *self, const cs_context *context) {
    CS_TRY(CS_NEW(self->waiting, BATCH_OF_EXCERPTS));
    CS_TRY(CS_NEW(self->sizes, BATCH_OF_EXCERPTS));
    CS_TRY(CS_NEW(self->next, BATCH_OF_EXCERPTS));
    CS_TRY(cs_corpus_scan(self->packing->corpus, self->capacity, add_record, self, context));
    return pack_waiting(self);
}

static cs_status finish(const packer *self) {
    cs_packing *packing = self->packing;
    CS_TRY(cs_spool_flush(&packing->excerpts));
    CS_TRY(cs_spool_flush(&packing->samples));

    struct fingerprint_part whole = {0};
    for (size_t i = 0; i < CS_LENGTH(self->parts); i++) {
        whole.remainder =
            cs_crc_shift(whole.remainder, self->parts[i].size) ^ self->parts[i].remainder;
        whole.size += self->parts[i].size;
    }
    packing->fingerprint = cs_crc_finish(whole.remainder, whole.size);
    return CS_OK;
}

/* ---- Telling what was cut ---- */

static cs_label counted(int64_t count, const char *noun) {
    return cs_label_printf("%s %s%s", cs_count_label((uint64_t)count).text, noun,
                           count == 1 ? "" : "s");
}

cs_status cs_refuse_short_stream(int64_t length, int64_t seq_len) {
    return cs_fail(
        CS_INVALID,
        "too little data: it has %s, and one sample of sequence length %" PRId64 " needs %s",
        counted(length, "token").text, seq_len, cs_count_label((uint64_t)seq_len + 1).text);
}

/* "2 records dropped, the first at line 7" */
static cs_status describe(cs_path *text, const packer *self, int fate) {
    static const char *const fates[FATE_COUNT] = {
        [TRUNCATED] = "truncated to the sequence length",
        [DROPPED] = "dropped for having no token that counts within the sequence length",
        [UNCOUNTED] = "dropped for having no token that counts",
        [TEXT_IGNORED] = "read as \"prompt\" and \"completion\", ignoring \"text\"",
    };
    const cs_record *first = &self->fates[fate].first;
    bool names_file = self->packing->corpus->files->count > 1;
    return cs_path_printf(text, "%s %s, the first at %s %" PRId64 "%s%s",
                          counted(self->fates[fate].count, "record").text, fates[fate],
                          cs_record_unit(first->file), first->line, names_file ? " of " : "",
                          names_file ? first->file->path : "");
}

static cs_status refuse_too_little(const packer *self) {
    int fate = self->fates[DROPPED].count > 0 ? DROPPED : UNCOUNTED;
    if (self->fates[fate].count == 0)
        return cs_refuse_short_stream(self->stream_length, self->capacity - 1);
    cs_path text;
    CS_TRY(describe(&text, self, fate));
    return cs_fail(CS_INVALID, "too little data: %s", text.text);
}

static cs_status report(const packer *self, bool must_fit, const cs_context *context) {
    int64_t share = CS_CEIL_DIV(100 * self->lost, CS_MAX(self->counted, 1));
    if (must_fit && 2 * self->lost > self->counted)
        return cs_fail(CS_INVALID,
                       "%s: the default length of %d would cut off %" PRId64
                       "%% of the tokens that "
                       "count; pass {seq_len} %" PRId64 " to keep them all, or a lower one to cut",
                       self->name, self->capacity - 1, share, self->longest - 1);
    if (self->packing->count == 0)
        return cs_blame(refuse_too_little(self), "%s", self->name);
    for (int fate = 0; fate < FATE_COUNT; fate++) {
        if (self->fates[fate].count == 0)
            continue;
        cs_path text;
        CS_TRY(describe(&text, self, fate));
        cs_note(context, "%s: %s", self->name, text.text);
    }
    if (self->lost > 0)
        cs_note(context,
                "%s: %" PRId64 "%% of the tokens that count are cut off; {seq_len} %" PRId64
                " would keep them all",
                self->name, share, self->longest - 1);
    return CS_OK;
}

cs_status cs_packing_create(cs_packing *packing, const cs_corpus *corpus, const char *name,
                            const cs_dataset_options *options, const cs_context *context) {
    cs_spool empty = {.folder = options->scratch_folder};
    *packing = (cs_packing){.corpus = corpus, .excerpts = empty, .samples = empty};
    bool is_stream = options->joins_documents ||
                     (corpus->files->count == 1 && corpus->files->items->form == CS_DATA_TXT);
    packer self = {.packing = packing,
                   .name = name,
                   .capacity = (int32_t)options->seq_len + 1,
                   .packs = !is_stream && !options->no_pack};
    cs_status status = is_stream ? join(&self, context) : pack(&self, context);
    if (status == CS_OK)
        status = finish(&self);
    if (status == CS_OK)
        status = report(&self, options->must_fit, context);
    packer_free(&self);
    return status;
}

void cs_packing_free(cs_packing *packing) {
    cs_spool_free(&packing->excerpts);
    cs_spool_free(&packing->samples);
}
