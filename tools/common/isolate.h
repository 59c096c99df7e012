/* Running a check in a process of its own, so that a crash or a hang in a library or a driver is
 * one more finding. It also keeps CUDA, which does not survive a fork, out of the parent. */
#ifndef TOOLS_ISOLATE_H
#define TOOLS_ISOLATE_H

#include "base/status.h"

#include <sys/types.h>

/* Like fork, but the child dies with its parent. */
pid_t start_child(void);

/* Calls `work` on a copy of `data`, which processes that it starts share, and then copies that back
 * however the work has ended. Fails as the work does; or if its process dies; or if it announces
 * nothing for `timeout` seconds, and a few more in which its own deadlines can speak first. */
cs_status run_isolated(cs_status (*work)(void *data), void *data, size_t size, double timeout);

/* Within such work: says what comes next, such as "loading cuBLAS", and renews the deadline. */
void announce(const char *format, ...) CS_PRINTF(1, 2);

/* cs_device_probe for CUDA, isolated. */
cs_status probe_gpus(int ranks, double timeout);

#endif
