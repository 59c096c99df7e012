/* Tokenizes texts from standard input, so that a test can hold the ids to the `tokenizers`
 * library's. Each text ends in the byte 0xff, which UTF-8 never has. The output is lines of JSON:
 * the special tokens, and then for each text the ids of each of its pieces. With a WINDOW, a text
 * is read that many bytes at a time and cut wherever the tokenizer allows. */
#include "base/memory.h"
#include "train/tokenizer/tokenizer.h"

#include <stdio.h>

enum { FAILED = 1, WRONG_USAGE = 2, END_OF_TEXT = 0xff };

static void print_ids(const char *before, const int32_t *ids, size_t count) {
    printf("%s[", before);
    for (size_t i = 0; i < count; i++)
        printf(i ? ",%d" : "%d", ids[i]);
    putchar(']');
}

static size_t piece_length(const cs_tokenizer *tokenizer, const char *text, size_t length,
                           size_t window) {
    for (size_t seen = window; window > 0 && seen < length; seen += window) {
        size_t cut = cs_tokenizer_cut(tokenizer, text, seen);
        if (cut > 0)
            return cut;
    }
    return length;
}

static cs_status print_text(cs_encoder *encoder, const cs_tokenizer *tokenizer, const char *text,
                            size_t length, size_t window) {
    cs_tokens tokens = {0};
    cs_status status;
    size_t done = 0;
    do {
        size_t piece = piece_length(tokenizer, text + done, length - done, window);
        tokens.count = 0;
        status = cs_encode(&tokens, encoder, text + done, piece, done > 0);
        print_ids(done ? "," : "[", tokens.ids, tokens.count);
        done += piece;
    } while (done < length && status == CS_OK);
    puts("]");
    free(tokens.ids);
    return status;
}

static cs_status print_all(const cs_tokenizer *tokenizer, size_t window) {
    cs_special_tokens specials = cs_tokenizer_specials(tokenizer);
    print_ids("{\"before\":", specials.before, specials.before_count);
    print_ids(",\"after\":", specials.after, specials.after_count);
    printf(",\"end\":%d}\n", specials.end);

    cs_encoder *encoder;
    CS_TRY(cs_encoder_create(&encoder, tokenizer));
    char *text = NULL;
    size_t capacity = 0;
    cs_status status = CS_OK;
    for (ssize_t length;
         status == CS_OK && (length = getdelim(&text, &capacity, END_OF_TEXT, stdin)) > 0;)
        status = print_text(encoder, tokenizer, text, (size_t)length - 1, window);
    free(text);
    cs_encoder_free(encoder);
    return status;
}

int main(int argc, char **argv) {
    if (argc != 2 && argc != 3) {
        fputs("usage: tokenizer_probe FOLDER [WINDOW]\n", stderr);
        return WRONG_USAGE;
    }
    cs_tokenizer *tokenizer;
    cs_status status = cs_tokenizer_open(&tokenizer, argv[1]);
    if (status == CS_OK)
        status = print_all(tokenizer, argc == 3 ? strtoul(argv[2], NULL, 10) : 0);
    if (status != CS_OK)
        fprintf(stderr, "tokenizer_probe: %s\n", cs_last_error());
    cs_tokenizer_free(tokenizer);
    return status == CS_OK ? 0 : FAILED;
}
