/* The calling thread cuts the text into chunks and gives them in turn to a ring of workers, each of
 * which encodes on a thread of its own. It collects the results in the same order, so the tokens,
 * the notes and the first error are the same however many workers there are. */
#include "train/data/text_file.h"

#include "base/memory.h"
#include "train/data/meter.h"

#include <errno.h>
#include <inttypes.h>
#include <string.h>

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
    cs_spool *words;
    cs_text_need need;
    const cs_text_rules *rules;
    cs_meter meter;
    worker *workers;
    size_t worker_count;

    cs_file *file;
    const char *name;
    uint64_t offset; /* of the next block to read */
    int64_t line;    /* likewise, from 1 */
    cs_text pending; /* read, but in no chunk yet */
    int64_t pending_line;
    bool started, exhausted;
} text_reader;

static int64_t count_lines(const char *text, size_t length) {
    int64_t count = 0;
    for (size_t i = 0; i < length; i++)
        count += text[i] == '\n';
    return count;
}

/* Adds the file's next block to the pending text, as valid UTF-8 with LF line ends. A character or
 * a CRLF that the block's end may cut in two is left for the next block. */
static cs_status read_block(text_reader *self) {
    enum { BLOCK = 64 * 1024, LONGEST_CHARACTER = 4 };
    cs_file *file = self->file;
    char block[BLOCK + 1];
    size_t size = CS_MIN(file->size - self->offset, BLOCK), skipped = 0;
    bool is_last = self->offset + size == file->size;
    CS_TRY(cs_file_read(file, self->offset, block, size));
    block[size] = '\0';
    if (self->offset == 0) {
        CS_TRY(cs_blame(cs_refuse_utf16((cs_str){block, size}), "%s", self->name));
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
                   self->name, self->line, self->offset);
}

/* Where the pending text may be cut, or 0. */
static size_t find_cut(const text_reader *self) {
    const cs_text *text = &self->pending;
    if (!self->rules->is_jsonl)
        return cs_tokenizer_cut(self->rules->tokenizer, text->data, text->length);
    const char *newline = memrchr(text->data, '\n', text->length);
    return newline ? (size_t)(newline - text->data) + 1 : 0;
}

static cs_status read_to_cut(text_reader *self, size_t *cut) {
    for (size_t wanted = CHUNK_SIZE; wanted <= MAX_CHUNK_SIZE; wanted *= 2) {
        while (self->pending.length < wanted && self->offset < self->file->size)
            CS_TRY(read_block(self));
        self->exhausted = self->offset == self->file->size;
        *cut = self->exhausted ? self->pending.length : find_cut(self);
        if (*cut > 0 || self->exhausted)
            return CS_OK;
    }
    return cs_fail(CS_UNSUPPORTED, "%s: line %" PRId64 ": more than %" PRIu64 " MiB %s", self->name,
                   self->pending_line, MAX_CHUNK_SIZE / CS_MIB,
                   self->rules->is_jsonl ? "in one line; each line must be one record"
                                         : "of text in which the tokenizer has no place to pause; "
                                           "split it into the records of a .jsonl");
}

static cs_status take_chunk(cs_text_chunk *chunk, text_reader *self) {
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

static cs_status start(worker *next, text_reader *self) {
    CS_TRY(take_chunk(&next->chunk, self));
    next->end_offset = self->offset;
    next->chunk.rules = self->rules;
    if (!next->chunk.encoder && self->rules->tokenizer)
        CS_TRY(cs_encoder_create(&next->chunk.encoder, self->rules->tokenizer));
    errno = pthread_create(&next->thread, NULL, encode, next);
    return errno == 0 ? CS_OK : cs_fail_errno("cannot start a thread");
}

static cs_status collect(text_reader *self, worker *oldest) {
    if (oldest->state == FAILED_TO_START)
        return cs_fail(oldest->status, "%s", oldest->message);
    pthread_join(oldest->thread, NULL);
    oldest->state = IDLE;
    self->need = oldest->chunk.need;
    if (oldest->status != CS_OK)
        return cs_fail(oldest->status, "%s: %s", self->name, oldest->message);
    const cs_tokens *words = &oldest->chunk.words;
    CS_TRY(cs_spool_append(self->words, words->ids, words->count * sizeof *words->ids));
    return cs_meter_show(&self->meter, oldest->end_offset);
}

static cs_status run_workers(text_reader *self) {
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

static cs_status tokenise(text_reader *self) {
    CS_TRY(CS_NEW(self->workers, self->worker_count));
    CS_TRY(cs_meter_show(&self->meter, 0));
    CS_TRY(run_workers(self));
    return cs_file_check_unchanged(self->file);
}

cs_status cs_text_file_tokenise(cs_spool *words, cs_text_need *need, cs_file *file,
                                const char *name, const cs_text_rules *rules,
                                const cs_context *context) {
    text_reader self = {
        .words = words,
        .rules = rules,
        .meter = {.context = context, .activity = "tokenising", .total = file->size},
        .worker_count = (size_t)context->threads,
        .file = file,
        .name = name,
        .line = 1,
        .pending_line = 1,
    };
    cs_status status = tokenise(&self);
    for (size_t i = 0; self.workers && i < self.worker_count; i++) {
        if (self.workers[i].state == RUNNING)
            pthread_join(self.workers[i].thread, NULL);
        cs_text_chunk_free(&self.workers[i].chunk);
    }
    free(self.workers);
    cs_text_free(&self.pending);
    *need = self.need;
    return status;
}
