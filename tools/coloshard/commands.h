/* The commands, and what they share. */
#ifndef COLOSHARD_COMMANDS_H
#define COLOSHARD_COMMANDS_H

#include "arguments.h"
#include "common/console.h"

exit_code run_inspect(arguments *parsed);
exit_code run_plan(arguments *parsed);
exit_code run_distribute(arguments *parsed);
exit_code run_convert(arguments *parsed);
exit_code run_merge(arguments *parsed);
exit_code run_verify(arguments *parsed);
exit_code run_diff(arguments *parsed);
exit_code run_doctor(arguments *parsed);

/* Opens a source to be looked at, so nothing of it is downloaded. */
cs_status open_headers(cs_checkpoint **source, const char *path, cs_open_options options,
                       const arguments *parsed);

uint64_t total_bytes(const cs_summary *summary);
cs_label roles_label(const bool has_role[CS_ROLE_COUNT]); /* "working, master" */
cs_label layout_label(const cs_summary *summary);         /* "dp=2,tp=4, by the gpt2 rules" */

/* Adds nothing for a catalog that is not sharded. */
void put_mesh(cs_json_writer *json, const cs_summary *summary);
void put_roles(cs_json_writer *json, const bool has_role[CS_ROLE_COUNT]);
/* Begins an object with the tensor's name, working dtype and shape. */
void begin_tensor(cs_json_writer *json, const cs_tensor_info *tensor);

#endif
