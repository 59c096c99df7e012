/* The settings that NCCL takes only from the environment. They are there while it makes an id or a
 * communicator, and then the host program gets its own environment back. */
#ifndef CS_NCCL_ENVIRONMENT_H
#define CS_NCCL_ENVIRONMENT_H

#include <stdbool.h>

/* What has to be undone. */
typedef struct {
    char *comm_id;
    bool sets_interface, sets_algorithms;
} cs_nccl_environment;

/* `interface` is the default for NCCL's sockets; with "", NCCL chooses. Returns false if memory
 * runs out. Restore it even then, but not before a non-blocking call has settled: NCCL reads its
 * variables on the thread that does the work. */
bool cs_nccl_environment_set(cs_nccl_environment *changes, const char *interface);
void cs_nccl_environment_restore(cs_nccl_environment *changes);

#endif
