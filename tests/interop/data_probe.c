/* Opens a data file and prints what the trainer would get, one event a line. Exits with the
 * cs_status. Usage: data_probe PATH MODEL SCRATCH [NAME=NUMBER...], with the names in `main`. */
#include "base/memory.h"
#include "base/text.h"
#include "train/data/dataset.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

enum { WRONG_USAGE = 64 };

static char **settings;

static int64_t setting(const char *name, int64_t fallback) {
    cs_label prefix = cs_label_printf("%s=", name);
    for (char **word = settings; *word; word++)
        if (cs_starts_with(*word, prefix.text))
            return strtoll(*word + strlen(prefix.text), NULL, 10);
    return fallback;
}

static void print_note(void *user, const char *text) {
    (void)user;
    printf("note %s\n", text);
}

static bool print_progress(void *cancel_at, const char *activity, uint64_t done, uint64_t total) {
    printf("progress %" PRIu64 " %" PRIu64 " %s\n", done, total, activity);
    return done < *(uint64_t *)cancel_at;
}

static void print_ids(const char *name, const int32_t *ids, int64_t count) {
    fputs(name, stdout);
    for (int64_t i = 0; i < count; i++)
        printf(" %" PRId32, ids[i]);
    putchar('\n');
}

static cs_status print_samples(cs_dataset *dataset, int64_t seq_len, int64_t first, int64_t count) {
    int32_t *ids;
    CS_TRY(CS_NEW(ids, 3 * seq_len));
    cs_status status = CS_OK;
    for (int64_t position = first; position < first + count; position++) {
        cs_sample sample = {ids, ids + seq_len, ids + 2 * seq_len, 0};
        status = cs_dataset_read(&sample, dataset, position);
        if (status != CS_OK)
            break;
        print_ids("inputs", ids, seq_len);
        print_ids("targets", ids + seq_len, seq_len);
        print_ids("positions", sample.positions, sample.length);
    }
    free(ids);
    return status;
}

int main(int argc, char **argv) {
    if (argc < 4) {
        fputs("usage: data_probe FILE MODEL SCRATCH [NAME=NUMBER...]\n", stderr);
        return WRONG_USAGE;
    }
    settings = argv + 4;
    cs_dataset_options options = {.model_folder = argv[2],
                                  .scratch_folder = argv[3],
                                  .seq_len = setting("seq_len", 8),
                                  .vocab = setting("vocab", 1000),
                                  .shuffle = setting("seed", -1) >= 0,
                                  .seed = (uint64_t)setting("seed", 0),
                                  .no_pack = setting("no_pack", 0),
                                  .joins_documents = setting("joins", 0),
                                  .is_held_out = setting("held_out", 0),
                                  .cache = setting("cache", 0) ? "cache.tokens" : NULL};
    uint64_t cancel_at = (uint64_t)setting("cancel_at", INT64_MAX);
    cs_context context = {.threads = (int)setting("threads", 2),
                          .note = print_note,
                          .progress = setting("progress", 0) ? print_progress : NULL,
                          .user = &cancel_at};
    cs_dataset *dataset;
    cs_status status =
        cs_dataset_open(&dataset, (cs_strings){CS_WORDS(argv[1]), 1}, &options, &context);
    if (status == CS_OK) {
        int64_t samples = cs_dataset_samples(dataset);
        printf("samples %" PRId64 "\n", samples);
        printf("fingerprint %08" PRIx32 "\n", cs_dataset_fingerprint(dataset));
        fflush(stdout);
        if (setting("wait_for_stdin", 0))
            getchar();
        status =
            print_samples(dataset, options.seq_len, setting("first", 0), setting("count", samples));
    }
    if (status != CS_OK)
        fprintf(stderr, "%s\n", cs_last_error());
    cs_dataset_close(dataset);
    return (int)status;
}
