/* One rank's part in a run, from joining the others to the summary. */
#ifndef COLOTRAIN_RUN_H
#define COLOTRAIN_RUN_H

#include "arguments.h"
#include "common/console.h"

exit_code run_as_rank(arguments *parsed);

#endif
