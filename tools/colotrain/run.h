/* One rank's part in a run, from joining the others to the summary. */
#ifndef COLOTRAIN_RUN_H
#define COLOTRAIN_RUN_H

#include "arguments.h"
#include "common/console.h"

exit_code run_as_rank(arguments *parsed);

/* SIGINT, SIGTERM, SIGHUP and SIGUSR1 ask to stop from now on. A second signal kills. */
void catch_stop_signals(void);
/* For a rank that this program started, which may hear of one request twice: directly, and from
 * its parent. A second signal kills only the parent, which takes the ranks with it. */
void catch_stop_signals_as_child(void);

#endif
