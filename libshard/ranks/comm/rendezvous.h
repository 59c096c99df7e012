/* The rendezvous of GPU ranks. They have no channel until NCCL has made one, and NCCL needs them
 * all to hold one id first. Rank 0 makes that id, and hands it to the ranks of its job. */
#ifndef CS_COMM_RENDEZVOUS_H
#define CS_COMM_RENDEZVOUS_H

#include "ranks/comm/comm.h"

#define CS_JOB_KEY_SIZE 512

/* Where the ranks meet. Each works out the same from its own environment. */
typedef struct {
    char host[256]; /* rank 0's; empty if only mpirun knows it, so that the ranks meet over MPI */
    int port;
    bool is_local;             /* all ranks are known to be on this host */
    char key[CS_JOB_KEY_SIZE]; /* tells this job's ranks from all others; padded with zeros */
} cs_rendezvous_address;

/* Reads the environment, and opens nothing. The job has several ranks. */
cs_status cs_rendezvous_locate(cs_rendezvous_address *address, const cs_launch *launch);

/* Collective. Gives every rank the id that `module` makes on rank 0, once all ranks have come.
 * CS_TIMED_OUT, naming those that have not, after `timeout` seconds. */
cs_status cs_rendezvous(cs_comm_id *id, const cs_comm_module *module, const cs_launch *launch,
                        double timeout);

#endif
