/* Checks a back end's table of collectives. Start it on any number of ranks, with any launcher. */
#include "suite.h"

#include <stdio.h>
#include <string.h>

enum { PASSED, FAILED, WRONG_USAGE, SKIPPED = 77 };

#define TIMEOUT 120
#define SHORT_TIMEOUT 4

static int run_cases(cs_group *group, const suite_case *cases) {
    static suite self;
    self.group = group;
    self.everyone = (subgroup){.stride = 1, .size = group->size, .member = group->rank};
    cs_status status = CS_OK;
    for (const suite_case *each = cases; each->run && status == CS_OK; each++) {
        status = each->run(&self);
        if (status != CS_OK) {
            fprintf(stderr, "rank %d: %s: %s\n", group->rank, each->name, cs_last_error());
            group->broken = true;
            if (group->comm)
                group->comm->collectives->wait(group->comm);
        }
        free_trials(&self);
    }
    if (status != CS_OK)
        return FAILED;
    printf("rank %d of %d passed: %zu operations, %zu subgroups\n", group->rank, group->size,
           self.checked, self.subgroup_count);
    return PASSED;
}

int main(int argc, char **argv) {
    bool is_cuda = argc > 1 && strcmp(argv[1], "cuda") == 0;
    bool lacks_rank = argc == 3 && strcmp(argv[2], "--absent-rank") == 0;
    if (argc != 2 + lacks_rank || (!is_cuda && strcmp(argv[1], "cpu") != 0)) {
        fputs("usage: collective_conformance cpu|cuda [--absent-rank]\n", stderr);
        return WRONG_USAGE;
    }
    setvbuf(stdout, NULL, _IOLBF, 0);
    cs_group *group;
    cs_context context = {.timeout = lacks_rank ? SHORT_TIMEOUT : TIMEOUT};
    cs_status status = cs_group_join(&group, is_cuda ? CS_CUDA : CS_CPU, &context);
    if (status != CS_OK) {
        fprintf(stderr, "%s%s\n", status == CS_UNSUPPORTED ? "skipped: " : "", cs_last_error());
        return status == CS_UNSUPPORTED ? SKIPPED : FAILED;
    }
    int result = run_cases(group, lacks_rank ? absent_rank_cases : working_cases);
    cs_group_leave(group);
    return result;
}
