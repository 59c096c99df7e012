/* Starting a job's ranks on this machine when no launcher has, and supervising them. GPU ranks are
 * forked. CPU ranks talk through MPI, so mpirun starts them, and they call back on a lifeline. */
#ifndef TOOLS_LAUNCHER_H
#define TOOLS_LAUNCHER_H

#include "common/console.h"

typedef struct {
    cs_device_kind device;
    int ranks;
    double timeout;
    exit_code (*rank_main)(void *data); /* what a GPU rank runs */
    void *data;
    char *const *words;          /* the arguments with which a CPU rank runs this program */
    void (*catch_signals)(void); /* the parent calls it once the ranks have started */
    /* What the ranks get when the parent is interrupted; they may then take their time.
     * 0: they get SIGTERM, and a few seconds. */
    int stop_signal;
} local_job;

/* Gives the exit code of the first failure, once the ranks have ended. */
exit_code launch_ranks(const local_job *job);

#endif
