/* Starting MPI, meeting the other ranks, and parting from them. */
#ifndef CS_MPI_WORLD_H
#define CS_MPI_WORLD_H

#include "ranks/comm/mpi/channel.h"

typedef struct {
    bool started_mpi;    /* and not the calling program */
    bool allows_threads; /* any one thread at a time may call MPI */
} cs_world;

/* Gives the channel its communicator, rank and size. */
cs_status cs_world_join(cs_world *world, cs_channel *channel, const cs_launch *launch);
/* When a rank exits without this, the launcher ends the others. */
cs_status cs_world_leave(const cs_world *world, cs_channel *channel);

#endif
