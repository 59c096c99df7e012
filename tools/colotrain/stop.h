/* Requests to stop. They cancel the loading of a model, but let a step and its save finish. */
#ifndef COLOTRAIN_STOP_H
#define COLOTRAIN_STOP_H

#include "colotrain.h"

/* SIGINT, SIGTERM, SIGHUP and SIGUSR1 ask to stop from now on. A second signal kills. */
void catch_stop_signals(void);
/* For a rank that this program started, which may hear of one request twice: directly, and from
 * its parent. A second signal kills only the parent, which takes the ranks with it. */
void catch_stop_signals_as_child(void);

/* Requests, an earlier one included, go to `trainer` and no longer cancel. NULL: to nobody. */
void send_stops_to(cs_trainer *trainer);

#endif
