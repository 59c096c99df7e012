/* The calling thread cuts the text into chunks and gives them in turn to a ring of workers, each of
 * which encodes on a thread of its own. It collects the results in the same order, so the tokens,
 * the notes and the first error are the same however many workers there are. */
#include "train/data/corpus.h"

#include "base/crc32c.h"
#include "base/memory.h"
#include "train/data/meter.h"

#include <assert.h>
#include <errno.h>
#include <inttypes.h>
#include <string.h>
#include <unistd.h>

#define CHUNK_SIZE (128 * CS_KIB)
#define MAX_CHUNK_SIZE (64 * CS_MIB)

typedef struct {
    cs_text_chunk chunk;
    uint64_t end_offset;
    enum { IDLE, RUNNING, FAILED_TO_START } state;
    pthread_t thread;
    cs_status status;
    char message[CS_MESSAGE_SIZE];
} worker;

typedef struct {
    cs_corpus *corpus;
    const char *scratch_folder;
    cs_tokenizer *tokenizer;
    cs_text_rules rules;
    cs_meter meter;
    worker *workers;
    size_t worker_count;

    cs_file *file;
    uint64_t offset; /* of the next block to read */
    int64_t line;    /* likewise, from 1 */
    cs_text pending; /* read, but in no chunk yet */
    int64_t pending_line;
    bool started, exhausted;
} corpus_builder;

static int64_t count_lines(const char *text, size_t length) {
    int64_t count = 0;
    for (size_t i = 0; i < length; i++)
        count += text[i] == '\n';
    return count;
}

/* Adds the file's next block to the pending text, as valid UTF-8 with LF line ends. A character or
 * a CRLF that the block's end may cut in two is left for the next block. */
static cs_status read_block(corpus_builder *self) {
    enum { BLOCK = 64 * 1024, LONGEST_CHARACTER = 4 };
    cs_file *file = self->file;
    char block[BLOCK + 1];
    size_t size = CS_MIN(file->size - self->offset, BLOCK), skipped = 0;
    bool is_last = self->offset + size == file->size;
    CS_TRY(cs_file_read(file, self->offset, block, size));
    block[size] = '\0';
    if (self->offset == 0) {
        CS_TRY(cs_blame(cs_refuse_utf16((cs_str){block, size}), "%s", file->path));
        skipped = cs_starts_with(block, CS_UTF8_BOM) ? strlen(CS_UTF8_BOM) : 0;
    }
    size -= !is_last && block[size - 1] == '\r';
    size_t valid = cs_utf8_valid_length((cs_str){block, size});
    size_t length = cs_unify_line_ends(block + skipped, valid - skipped);
    cs_text_append(&self->pending, block + skipped, length);
    self->line += count_lines(block + skipped, length);
    self->offset += valid;
    if (valid == size || (!is_last && size - valid < LONGEST_CHARACTER))
        return cs_text_status(&self->pending);
    return cs_fail(CS_DAMAGED,
                   "%s: line %" PRId64 ": invalid UTF-8 at byte offset %" PRIu64
                   "; save the file as UTF-8",
                   file->path, self->line, self->offset);
}

/* Where the pending text may be cut, or 0. */
static size_t find_cut(const corpus_builder *self) {
    const cs_text *text = &self->pending;
    if (!self->rules.is_jsonl)
        return cs_tokenizer_cut(self->tokenizer, text->data, text->length);
    const char *newline = memrchr(text->data, '\n', text->length);
    return newline ? (size_t)(newline - text->data) + 1 : 0;
}

static cs_status read_to_cut(corpus_builder *self, size_t *cut) {
    for (size_t wanted = CHUNK_SIZE; wanted <= MAX_CHUNK_SIZE; wanted *= 2) {
        while (self->pending.length < wanted && self->offset < self->file->size)
            CS_TRY(read_block(self));
        self->exhausted = self->offset == self->file->size;
        *cut = self->exhausted ? self->pending.length : find_cut(self);
        if (*cut > 0 || self->exhausted)
            return CS_OK;
    }
    return cs_fail(CS_UNSUPPORTED, "%s: line %" PRId64 ": more than %" PRIu64 " MiB %s",
                   self->file->path, self->pending_line, MAX_CHUNK_SIZE / CS_MIB,
                   self->rules.is_jsonl ? "in one line; each line must be one record"
                                        : "of text in which the tokenizer has no place to pause; "
                                          "split it into the records of a .jsonl");
}

static cs_status take_chunk(cs_text_chunk *chunk, corpus_builder *self) {
    size_t cut;
    CS_TRY(read_to_cut(self, &cut));
    chunk->first_line = self->pending_line;
    chunk->is_first = !self->started;
    chunk->is_last = self->exhausted;
    self->started = true;

    cs_text_free(&chunk->text);
    chunk->text = self->pending;
    self->pending = (cs_text){0};
    cs_text_append(&self->pending, chunk->text.data + cut, chunk->text.length - cut);
    chunk->text.data[cut] = '\0';
    chunk->text.length = cut;

    self->pending_line = self->line - count_lines(self->pending.data, self->pending.length);
    return cs_text_status(&self->pending);
}

static void keep_outcome(worker *self, cs_status status) {
    self->status = status;
    if (status != CS_OK)
        snprintf(self->message, sizeof self->message, "%s", cs_last_error());
}

static void *encode(void *argument) {
    worker *self = argument;
    keep_outcome(self, cs_text_chunk_encode(&self->chunk));
    return NULL;
}

static cs_status start(worker *next, corpus_builder *self) {
    CS_TRY(take_chunk(&next->chunk, self));
    next->end_offset = self->offset;
    next->chunk.rules = &self->rules;
    if (!next->chunk.encoder)
        CS_TRY(cs_encoder_create(&next->chunk.encoder, self->tokenizer));
    errno = pthread_create(&next->thread, NULL, encode, next);
    return errno == 0 ? CS_OK : cs_fail_errno("cannot start a thread");
}

static cs_status cannot_write(const corpus_builder *self) {
    return cs_fail_errno("cannot keep the tokenised data in %s", self->scratch_folder);
}

static cs_status create_spool(cs_spool *spool, const corpus_builder *self) {
    int fd = cs_open_unnamed(self->scratch_folder);
    if (fd >= 0 && (spool->file = fdopen(fd, "w+")))
        return CS_OK;
    cs_status status = cannot_write(self);
    if (fd >= 0)
        close(fd);
    return status;
}

/* The first byte creates the file. */
static cs_status append(cs_spool *spool, const corpus_builder *self, const void *data,
                        size_t size) {
    if (size == 0)
        return CS_OK;
    if (!spool->file)
        CS_TRY(create_spool(spool, self));
    if (fwrite(data, 1, size, spool->file) != size)
        return cannot_write(self);
    spool->size += size;
    spool->remainder = cs_crc_extend(spool->remainder, data, size);
    return CS_OK;
}

static cs_status store(const corpus_builder *self, cs_text_chunk *chunk) {
    cs_corpus *corpus = self->corpus;
    for (cs_record_note note = 0; note < CS_RECORD_NOTE_COUNT; note++)
        cs_tally_add(&corpus->notes[note], chunk->notes[note]);
    for (size_t i = 0; i < chunk->pair_count; i++)
        chunk->pairs[i].first += (int64_t)(corpus->pair_ids.size / sizeof(int32_t));
    CS_TRY(append(&corpus->documents, self, chunk->documents.ids,
                  chunk->documents.count * sizeof(int32_t)));
    CS_TRY(append(&corpus->pair_ids, self, chunk->pair_ids.ids,
                  chunk->pair_ids.count * sizeof(int32_t)));
    return append(&corpus->pairs, self, chunk->pairs, chunk->pair_count * sizeof(cs_pair));
}

static cs_status collect(corpus_builder *self, worker *oldest) {
    if (oldest->state == FAILED_TO_START)
        return cs_fail(oldest->status, "%s", oldest->message);
    pthread_join(oldest->thread, NULL);
    oldest->state = IDLE;
    if (oldest->status != CS_OK)
        return cs_fail(oldest->status, "%s: %s", self->file->path, oldest->message);
    CS_TRY(store(self, &oldest->chunk));
    return cs_meter_show(&self->meter, oldest->end_offset);
}

static cs_status run_workers(corpus_builder *self) {
    for (size_t turn = 0, busy = 0; busy > 0 || !self->exhausted; turn++) {
        worker *current = &self->workers[turn % self->worker_count];
        if (current->state != IDLE) {
            CS_TRY(collect(self, current));
            busy--;
        }
        if (self->exhausted)
            continue;
        cs_status status = start(current, self);
        current->state = status == CS_OK ? RUNNING : FAILED_TO_START;
        busy++;
        if (status != CS_OK) { /* report it in its turn, after any earlier fault */
            keep_outcome(current, status);
            self->exhausted = true;
        }
    }
    return CS_OK;
}

/* The fingerprint is the CRC of the spools end to end. Without pairs, it therefore equals that of
 * the same ids in a token file. */
static cs_status finish(const corpus_builder *self) {
    cs_corpus *corpus = self->corpus;
    const cs_spool *spools[] = {&corpus->documents, &corpus->pair_ids, &corpus->pairs};
    uint32_t remainder = 0;
    uint64_t size = 0;
    for (size_t i = 0; i < CS_LENGTH(spools); i++) {
        if (spools[i]->file && fflush(spools[i]->file) != 0)
            return cannot_write(self);
        remainder = cs_crc_shift(remainder, spools[i]->size) ^ spools[i]->remainder;
        size += spools[i]->size;
    }
    corpus->fingerprint = cs_crc_finish(remainder, size);
    corpus->stream_length = (int64_t)(corpus->documents.size / sizeof(int32_t));
    corpus->pair_count = (int64_t)(corpus->pairs.size / sizeof(cs_pair));
    return CS_OK;
}

static cs_status tokenise(corpus_builder *self, const char *model_folder) {
    cs_file *file = self->file;
    if (!model_folder)
        return cs_fail(CS_INVALID, "%s: text needs a model folder with a tokenizer", file->path);
    CS_TRY(cs_blame(cs_tokenizer_open(&self->tokenizer, model_folder), "cannot tokenise %s",
                    file->path));
    self->rules.specials = cs_tokenizer_specials(self->tokenizer);
    if (self->rules.specials.end < 0)
        cs_note(self->meter.context, "%s: the model names no end token, so none ends a text",
                file->path);
    CS_TRY(CS_NEW(self->workers, self->worker_count));
    CS_TRY(cs_meter_show(&self->meter, 0));
    CS_TRY(run_workers(self));
    CS_TRY(cs_file_check_unchanged(file));
    return finish(self);
}

cs_status cs_corpus_create(cs_corpus *corpus, cs_file *file, bool is_jsonl,
                           const cs_dataset_options *options, const cs_context *context) {
    *corpus = (cs_corpus){0};
    corpus_builder self = {
        .corpus = corpus,
        .scratch_folder = options->scratch_folder,
        .rules = {.is_jsonl = is_jsonl, .seq_len = options->seq_len, .vocab = options->vocab},
        .meter = {.context = context, .activity = "tokenising", .total = file->size},
        .worker_count = (size_t)context->threads,
        .file = file,
        .line = 1,
        .pending_line = 1,
    };
    cs_status status = tokenise(&self, options->model_folder);
    for (size_t i = 0; self.workers && i < self.worker_count; i++) {
        if (self.workers[i].state == RUNNING)
            pthread_join(self.workers[i].thread, NULL);
        cs_text_chunk_free(&self.workers[i].chunk);
    }
    free(self.workers);
    cs_text_free(&self.pending);
    cs_tokenizer_free(self.tokenizer);
    return status;
}

void cs_corpus_close(cs_corpus *corpus) {
    FILE *files[] = {corpus->documents.file, corpus->pair_ids.file, corpus->pairs.file};
    for (size_t i = 0; i < CS_LENGTH(files); i++)
        if (files[i])
            fclose(files[i]);
}

static cs_status read_items(void *items, size_t size, cs_spool *spool, int64_t first,
                            int64_t count) {
    assert((uint64_t)(first + count) * size <= spool->size);
    if (fseeko(spool->file, first * (off_t)size, SEEK_SET) != 0 ||
        fread(items, size, (size_t)count, spool->file) != (size_t)count)
        return cs_fail_errno("cannot read the tokenised data back");
    return CS_OK;
}

cs_status cs_corpus_read(int32_t *ids, cs_corpus *corpus, int64_t first, int64_t count) {
    return read_items(ids, sizeof *ids, &corpus->documents, first, count);
}

cs_status cs_corpus_read_pair(cs_pair *pair, int32_t *ids, cs_corpus *corpus, int64_t index) {
    CS_TRY(read_items(pair, sizeof *pair, &corpus->pairs, index, 1));
    assert(1 <= pair->masked && pair->masked < pair->length);
    return read_items(ids, sizeof *ids, &corpus->pair_ids, pair->first, pair->length);
}
