/* The commands. */
#ifndef COLOSHARD_COMMANDS_H
#define COLOSHARD_COMMANDS_H

#include "arguments.h"

/* In seconds. */
typedef struct {
    double whole;
    double loading; /* from the ranks' meeting until they hold their checked shards; else 0 */
} job_times;
#include "common/console.h"

exit_code run_inspect(arguments *parsed);
exit_code run_plan(arguments *parsed);
exit_code run_distribute(arguments *parsed);
exit_code run_convert(arguments *parsed);
exit_code run_merge(arguments *parsed);
exit_code run_verify(arguments *parsed);
exit_code run_diff(arguments *parsed);
exit_code run_doctor(arguments *parsed);

/* Writes the output in this one process. */
exit_code write_alone(arguments *parsed, cs_goal goal);
exit_code report_output(const arguments *parsed, const cs_catalog *catalog, const cs_report *report,
                        job_times times);

/* Opens a source to be looked at, so nothing of it is downloaded. */
cs_status open_headers(cs_checkpoint **source, const char *path, cs_open_options options,
                       const arguments *parsed);

#endif
