/* What is done with an input. Most inputs are refused, which is no fault. */
#ifndef FUZZ_TARGETS_H
#define FUZZ_TARGETS_H

#include "bundle.h"

/* The files are in `input`; `output` is a path that is free. */
typedef struct {
    const bundle *files;
    const char *input, *output;
} fuzz_case;

typedef cs_status fuzz_fn(const fuzz_case *given);

fuzz_fn fuzz_checkpoint, fuzz_tokenizer, fuzz_tokens, fuzz_s3;

/* Exits if there is no target of that name. */
fuzz_fn *fuzz_target(const char *name);
/* Gives CS_OK if the input was taken all the way. */
cs_status fuzz_run(fuzz_fn *target, const uint8_t *data, size_t size);

#endif
