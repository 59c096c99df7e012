#include "targets.h"

#include "base/memory.h"
#include "storage/path.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* Targets that share a function differ in their seeds, which make cs_open choose the parser. */
static const struct {
    const char *name;
    fuzz_fn *run;
} targets[] = {
    {"safetensors", fuzz_checkpoint},
    {"index", fuzz_checkpoint},
    {"manifest", fuzz_checkpoint},
    {"zip", fuzz_checkpoint},
    {"pickle", fuzz_checkpoint},
    {"layout", fuzz_checkpoint},
    {"ranks", fuzz_checkpoint},
    {"compressed", fuzz_checkpoint},
    {"tokens", fuzz_tokens},
    {"tokenizer", fuzz_tokenizer},
    {"s3", fuzz_s3},
};

fuzz_fn *fuzz_target(const char *name) {
    for (size_t i = 0; i < CS_LENGTH(targets); i++)
        if (strcmp(targets[i].name, name) == 0)
            return targets[i].run;
    fprintf(stderr, "there is no fuzz target '%s'\n", name);
    exit(2);
}

cs_status fuzz_run(fuzz_fn *target, const uint8_t *data, size_t size) {
    const char *scratch = getenv("TMPDIR");
    cs_path folder, input, output;
    if (cs_path_printf(&folder, "%s/fuzz-%d", scratch ? scratch : "/dev/shm", getpid()) != CS_OK ||
        cs_path_join(&input, folder.text, "in") != CS_OK ||
        cs_path_join(&output, folder.text, "out") != CS_OK ||
        cs_folder_create(input.text) != CS_OK) {
        fprintf(stderr, "%s\n", cs_last_error());
        exit(2);
    }
    bundle files;
    bundle_split(&files, data, size);
    bundle_repair(&files);
    bundle_write(&files, input.text);
    cs_status status = target(&(fuzz_case){&files, input.text, output.text});
    bundle_free(&files);
    cs_path_remove(folder.text);
    return status;
}
