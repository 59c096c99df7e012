/* Copying side files from rank 0 to hosts that share no file system with it. */
#ifndef CS_COMM_RELAY_H
#define CS_COMM_RELAY_H

#include "base/text.h"
#include "ranks/comm/group.h"

/* Collective. Copies `names` from rank 0's `folder` to that of each other rank that gives one,
 * as private as they are there, and syncs them. */
cs_status cs_relay_files(cs_group *group, const cs_names *names, const char *folder);

#endif
