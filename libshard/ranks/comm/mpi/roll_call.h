/* Who is holding up a job. A rank may wait for one that is itself waiting, so at its deadline it
 * tells all ranks that it is there, and each that waits does the same. The rest are missing. */
#ifndef CS_MPI_ROLL_CALL_H
#define CS_MPI_ROLL_CALL_H

#include "ranks/comm/mpi/channel.h"

/* For a rank that has been waiting for a while. */
void cs_roll_call_answer(cs_channel *channel);
/* Gives CS_TIMED_OUT, naming the missing ranks, or else the `peer` that was being waited for. */
cs_status cs_roll_call(cs_channel *channel, int peer);

#endif
