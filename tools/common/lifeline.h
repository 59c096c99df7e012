/* A direct line between this program and each rank that it starts through mpirun, which would
 * otherwise stand between them: mixing its banners into their output, hiding the terminal, and
 * killing them a second after a signal.
 *
 * A rank connects to a local socket, sends its number, and is handed the parent's stdout and
 * stderr. Its last act is to send its exit code as one byte. It dies if the parent hangs up. */
#ifndef TOOLS_LIFELINE_H
#define TOOLS_LIFELINE_H

#include "common/console.h"

#include <sys/types.h>

/* The parent's side. Listening names the socket in the environment. Accepting gives false unless
 * one of the `ranks` is calling. */
cs_status lifeline_listen(int *listener);
bool lifeline_accept(int *line, pid_t *pid, int *rank, int listener, int ranks);

/* A rank's side. Once it has attached, the parent may send it signals. */
bool has_lifeline(void);
cs_status lifeline_attach(void);
void lifeline_report(exit_code code);

#endif
