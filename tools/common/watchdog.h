/* --timeout for the waits that the library cannot end: storage that hangs, and the start and the
 * end of MPI. A thread reports what is stuck, and ends the process with EXIT_FAILED. */
#ifndef TOOLS_WATCHDOG_H
#define TOOLS_WATCHDOG_H

#include "common/console.h"

#include <sys/types.h>

/* Slack for a wait that has a deadline of its own, and a better message. */
#define WATCHDOG_GRACE_SECONDS 3.0

/* On the main thread, before there is any other; and again in a child after a fork. */
void watchdog_start(double timeout);
/* Seconds for which the process has run. It stands still during a suspension, as by Ctrl-Z. */
double watchdog_clock(void);
/* Ends the process, leaving behind the threads that are stuck in `activity`. */
_Noreturn void watchdog_give_up(const char *activity);
/* Whether a signal or a debugger has stopped the process, which then cannot say so itself. */
bool is_stopped(pid_t process);

/* cs_group_join and cs_group_leave with a deadline. Joining mutes all but rank 0, and leaving
 * passes `code` on, or its failure. */
cs_status join_ranks(cs_group **group, cs_device_kind kind, const cs_context *context);
exit_code leave_ranks(cs_group *group, exit_code code);
/* Like conclude, for a status that all ranks have unless they have lost touch. */
exit_code conclude_together(const cs_group *group, cs_status status);

#endif
