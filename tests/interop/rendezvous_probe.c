/* Usage: rendezvous_probe TIMEOUT COMMAND...
 *
 * Takes part in the rendezvous of GPU ranks with the NCCL module, which is as far as a rank gets
 * without a GPU. Then runs COMMAND with the rank, the size, the id in hexadecimal and the interface
 * as further arguments. NCCL's listener lives in rank 0 until that ends. */
#include "ranks/comm/rendezvous.h"

#include "base/memory.h"
#include "base/text.h"

#include <spawn.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { PASSED, FAILED, WRONG_USAGE, COULD_NOT_MEET };

#define MOST_WORDS 16

static cs_status meet(cs_comm_id *id, cs_launch *launch, double timeout) {
    const void *module;
    CS_TRY(cs_launch_detect(launch));
    CS_TRY(cs_module_find(&module, "nccl", "cs_comm_backend", CS_MODULE_GLOBAL));
    return cs_rendezvous(id, module, launch, timeout);
}

static int run_command(char **words, size_t count, cs_comm_id *id, const cs_launch *launch) {
    char hexadecimal[2 * sizeof id->bytes + 1];
    for (size_t i = 0; i < sizeof id->bytes; i++)
        snprintf(hexadecimal + 2 * i, 3, "%02x", (unsigned char)id->bytes[i]);
    cs_label rank = cs_label_printf("%d", launch->rank), size = cs_label_printf("%d", launch->size);
    char *facts[] = {rank.text, size.text, hexadecimal, id->interface, NULL};
    char *command[MOST_WORDS + CS_LENGTH(facts)];
    memcpy(command, words, count * sizeof *words);
    memcpy(command + count, facts, sizeof facts);
    pid_t child;
    int result;
    bool ran = posix_spawnp(&child, command[0], NULL, NULL, command, environ) == 0 &&
               waitpid(child, &result, 0) == child;
    return ran && result == 0 ? PASSED : FAILED;
}

int main(int argc, char **argv) {
    if (argc < 3 || argc > 2 + MOST_WORDS) {
        fputs("usage: rendezvous_probe TIMEOUT COMMAND...\n", stderr);
        return WRONG_USAGE;
    }
    cs_comm_id id;
    cs_launch launch;
    if (meet(&id, &launch, strtod(argv[1], NULL)) == CS_OK)
        return run_command(argv + 2, (size_t)argc - 2, &id, &launch);
    fprintf(stderr, "%s\n", cs_last_error());
    return COULD_NOT_MEET;
}
