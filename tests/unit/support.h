/* What the C tests share. Criterion runs each test in a process of its own. */
#ifndef CS_TESTS_SUPPORT_H
#define CS_TESTS_SUPPORT_H

#include "storage/path.h"

#include <criterion/criterion.h>

#define assert_ok(call) check_status(__FILE__, __LINE__, #call, (call), CS_OK, "")
/* The call must fail with `status`, and a message that holds `words`. */
#define assert_fails(call, status, words)                                                          \
    check_status(__FILE__, __LINE__, #call, (call), (status), (words))

/* Ends the test unless the status and the last error are as expected. */
void check_status(const char *file, int line, const char *call, cs_status status,
                  cs_status expected, const char *words);

/* Empty when a test first asks for it, and removed when the test ends. */
const char *scratch_folder(void);
cs_path scratch_path(const char *name);

/* Creates or replaces a file, without the library's help. */
void write_file(const char *path, const void *data, size_t size);

/* Any `*state` is a good seed, and gives the same numbers on every machine. */
uint64_t random_next(uint64_t *state);
/* From 0 to `bound` - 1. */
int64_t random_below(uint64_t *state, int64_t bound);
void random_fill(uint64_t *state, void *data, size_t size);

#endif
