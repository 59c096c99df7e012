/* Usage: fuzz_replay TARGET MUTANTS FILE...
 *
 * Runs a target without libFuzzer: on each file, whose outcome it prints, and then on that many
 * mutants of the file, which are the same every time. */
#include "mutate.h"
#include "targets.h"

#include "base/memory.h"
#include "storage/file.h"

#include <stdio.h>
#include <string.h>

#define MAX_PIECE 16

static void mutate(cs_text *input, unsigned short state[3]) {
    if (random_below(state, 2) && mutate_value(input, state))
        return;
    size_t at = random_below(state, input->length), from = random_below(state, input->length);
    size_t piece = 1 + random_below(state, CS_MIN(MAX_PIECE, input->length - CS_MAX(at, from)));
    switch (random_below(state, 4)) {
    case 0: memset(input->data + at, random_below(state, 2) ? 0xff : 0, piece); break;
    case 1: memmove(input->data + at, input->data + from, piece); break;
    case 2:
        input->length = at + 1;
        input->data[input->length] = 0;
        break;
    default: input->data[at] = (char)random_below(state, 256);
    }
}

static void replay(fuzz_fn *target, const char *path, const cs_text *input, long mutants) {
    cs_status status = fuzz_run(target, (const uint8_t *)input->data, input->length);
    printf("%s: %s\n", path, status == CS_OK ? "accepted" : cs_last_error());
    fflush(stdout);
    unsigned short state[3] = {(unsigned short)input->length};
    for (long i = 0; i < mutants && input->length > 0; i++) {
        cs_text mutant = {0};
        cs_text_append(&mutant, input->data, input->length);
        for (long change = 0; change <= i % 2; change++)
            mutate(&mutant, state);
        (void)fuzz_run(target, (const uint8_t *)mutant.data, mutant.length);
        cs_text_free(&mutant);
    }
}

int main(int argc, char **argv) {
    if (argc < 4) {
        fputs("usage: fuzz_replay TARGET MUTANTS FILE...\n", stderr);
        return 2;
    }
    fuzz_fn *target = fuzz_target(argv[1]);
    for (char **path = argv + 3; *path; path++) {
        cs_text input;
        if (cs_file_load(&input, *path, CS_MIB) != CS_OK) {
            fprintf(stderr, "fuzz_replay: %s\n", cs_last_error());
            return 2;
        }
        replay(target, *path, &input, strtol(argv[2], NULL, 10));
        cs_text_free(&input);
    }
    return 0;
}
