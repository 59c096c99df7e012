/* The calling thread cuts the text into passages and deals them round a ring of lanes, each of
 * which encodes on a thread of its own. Collecting them in the same order keeps the tokens, the
 * notes and the first error the same however many lanes there are. */
#include "train/data/corpus.h"

#include "base/encoding.h"
#include "base/memory.h"
#include "train/data/meter.h"

#include <errno.h>
#include <inttypes.h>
#include <string.h>

#define PASSAGE_SIZE (128 * CS_KIB)
#define MAX_PASSAGE_SIZE (64 * CS_MIB)

typedef struct {
    cs_passage passage;
    uint64_t end_offset;
    enum { IDLE, RUNNING, FAILED_TO_START } state;
    pthread_t thread;
    cs_status status;
    char message[CS_MESSAGE_SIZE];
} lane;

typedef struct {
    cs_corpus *corpus;
    cs_tokenizer *tokenizer;
    cs_text_rules rules;
    cs_meter meter;
    lane *lanes;
    size_t lane_count;

    cs_file *file;
    uint64_t offset; /* of the next block to read */
    int64_t line;    /* likewise, from 1 */
    cs_text pending; /* read, but in no passage yet */
    int64_t pending_line;
    bool started, exhausted;
} tokenising;

static int64_t count_lines(const char *text, size_t length) {
    int64_t count = 0;
    for (size_t i = 0; i < length; i++)
        count += text[i] == '\n';
    return count;
}

/* Adds the file's next block to the pending text, as valid UTF-8 with LF line ends. A character or
 * a CRLF that the block's end may cut in two is left for the next block. */
static cs_status read_block(tokenising *self) {
    enum { BLOCK = 64 * 1024, LONGEST_CHARACTER = 4 };
    cs_file *file = self->file;
    char block[BLOCK + 1];
    size_t size = CS_MIN(file->size - self->offset, BLOCK), skipped = 0;
    bool is_last = self->offset + size == file->size;
    CS_TRY(cs_file_read(file, self->offset, block, size));
    block[size] = '\0';
    if (self->offset == 0) {
        cs_status status = cs_refuse_utf16((cs_str){block, size});
        CS_TRY(cs_blame(status, "%s", file->path));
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
static size_t find_cut(const tokenising *self) {
    const cs_text *text = &self->pending;
    if (!self->rules.is_jsonl)
        return cs_tokenizer_cut(self->tokenizer, text->data, text->length);
    const char *newline = memrchr(text->data, '\n', text->length);
    return newline ? (size_t)(newline - text->data) + 1 : 0;
}

static cs_status read_to_cut(tokenising *self, size_t *cut) {
    for (size_t wanted = PASSAGE_SIZE; wanted <= MAX_PASSAGE_SIZE; wanted *= 2) {
        while (self->pending.length < wanted && self->offset < self->file->size)
            CS_TRY(read_block(self));
        self->exhausted = self->offset == self->file->size;
        *cut = self->exhausted ? self->pending.length : find_cut(self);
        if (*cut > 0 || self->exhausted)
            return CS_OK;
    }
    return cs_fail(CS_UNSUPPORTED, "%s: line %" PRId64 ": more than %" PRIu64 " MiB %s",
                   self->file->path, self->pending_line, MAX_PASSAGE_SIZE / CS_MIB,
                   self->rules.is_jsonl ? "in one line; each line must be one record"
                                        : "of text in which the tokenizer has no place to pause; "
                                          "split it into the records of a .jsonl");
}

static cs_status take_passage(cs_passage *passage, tokenising *self) {
    size_t cut;
    CS_TRY(read_to_cut(self, &cut));
    passage->first_line = self->pending_line;
    passage->is_first = !self->started;
    passage->is_last = self->exhausted;
    self->started = true;

    cs_text_free(&passage->text);
    passage->text = self->pending;
    self->pending = (cs_text){0};
    cs_text_append(&self->pending, passage->text.data + cut, passage->text.length - cut);
    passage->text.data[cut] = '\0';
    passage->text.length = cut;

    self->pending_line = self->line - count_lines(self->pending.data, self->pending.length);
    return cs_text_status(&self->pending);
}

static void keep_outcome(lane *self, cs_status status) {
    self->status = status;
    if (status != CS_OK)
        snprintf(self->message, sizeof self->message, "%s", cs_last_error());
}

static void *encode(void *argument) {
    lane *self = argument;
    keep_outcome(self, cs_passage_encode(&self->passage));
    return NULL;
}

static cs_status start(lane *next, tokenising *self) {
    CS_TRY(take_passage(&next->passage, self));
    next->end_offset = self->offset;
    next->passage.rules = &self->rules;
    if (!next->passage.encoder)
        CS_TRY(cs_encoder_create(&next->passage.encoder, self->tokenizer));
    errno = pthread_create(&next->thread, NULL, encode, next);
    return errno == 0 ? CS_OK : cs_fail_errno("cannot start a thread");
}

static cs_status store(cs_corpus *corpus, cs_passage *passage) {
    for (cs_remark remark = 0; remark < CS_REMARK_COUNT; remark++)
        cs_tally_add(&corpus->remarks[remark], passage->remarks[remark]);
    for (size_t i = 0; i < passage->pair_count; i++)
        passage->pairs[i].first += (int64_t)(corpus->pair_ids.size / sizeof(int32_t));
    CS_TRY(cs_spool_append(&corpus->documents, passage->documents.ids,
                           passage->documents.count * sizeof(int32_t)));
    CS_TRY(cs_spool_append(&corpus->pair_ids, passage->pair_ids.ids,
                           passage->pair_ids.count * sizeof(int32_t)));
    return cs_spool_append(&corpus->pairs, passage->pairs, passage->pair_count * sizeof(cs_pair));
}

static cs_status collect(tokenising *self, lane *oldest) {
    if (oldest->state == FAILED_TO_START)
        return cs_fail(oldest->status, "%s", oldest->message);
    pthread_join(oldest->thread, NULL);
    oldest->state = IDLE;
    if (oldest->status != CS_OK)
        return cs_fail(oldest->status, "%s: %s", self->file->path, oldest->message);
    CS_TRY(store(self->corpus, &oldest->passage));
    return cs_meter_show(&self->meter, oldest->end_offset);
}

static cs_status run_lanes(tokenising *self) {
    for (size_t turn = 0, busy = 0; busy > 0 || !self->exhausted; turn++) {
        lane *current = &self->lanes[turn % self->lane_count];
        if (current->state != IDLE) {
            CS_TRY(collect(self, current));
            busy--;
        }
        if (self->exhausted)
            continue;
        cs_status status = start(current, self);
        current->state = status == CS_OK ? RUNNING : FAILED_TO_START;
        busy++;
        if (status != CS_OK) { /* it waits for its turn, behind any earlier fault */
            keep_outcome(current, status);
            self->exhausted = true;
        }
    }
    return CS_OK;
}

static cs_status tokenise(tokenising *self, const char *model_folder) {
    cs_file *file = self->file;
    if (!model_folder)
        return cs_fail(CS_INVALID, "%s: text needs a model folder with a tokenizer", file->path);
    cs_status status = cs_tokenizer_open(&self->tokenizer, model_folder);
    CS_TRY(cs_blame(status, "cannot tokenise %s", file->path));
    self->rules.specials = cs_tokenizer_specials(self->tokenizer);
    if (self->rules.specials.end < 0)
        cs_note(self->meter.context, "%s: the model names no end token, so none ends a text",
                file->path);
    CS_TRY(CS_NEW(self->lanes, self->lane_count));
    CS_TRY(cs_meter_show(&self->meter, 0));
    CS_TRY(run_lanes(self));
    CS_TRY(cs_file_check_unchanged(file));
    CS_TRY(cs_spool_finish(&self->corpus->documents));
    CS_TRY(cs_spool_finish(&self->corpus->pair_ids));
    return cs_spool_finish(&self->corpus->pairs);
}

cs_status cs_corpus_create(cs_corpus *corpus, cs_file *file, cs_data_form form,
                           const cs_dataset_options *options, const cs_context *context) {
    cs_spool empty = {.folder = options->scratch_folder};
    *corpus = (cs_corpus){.documents = empty, .pair_ids = empty, .pairs = empty};
    tokenising self = {
        .corpus = corpus,
        .rules = {.is_jsonl = form == CS_DATA_JSONL,
                  .seq_len = options->seq_len,
                  .vocab = options->vocab},
        .meter = {.context = context, .activity = "tokenising", .total = file->size},
        .lane_count = (size_t)context->threads,
        .file = file,
        .line = 1,
        .pending_line = 1,
    };
    cs_status status = tokenise(&self, options->model_folder);
    for (size_t i = 0; self.lanes && i < self.lane_count; i++) {
        if (self.lanes[i].state == RUNNING)
            pthread_join(self.lanes[i].thread, NULL);
        cs_passage_free(&self.lanes[i].passage);
    }
    free(self.lanes);
    cs_text_free(&self.pending);
    cs_tokenizer_free(self.tokenizer);
    return status;
}

void cs_corpus_close(cs_corpus *corpus) {
    cs_spool_close(&corpus->documents);
    cs_spool_close(&corpus->pair_ids);
    cs_spool_close(&corpus->pairs);
}
