#include "ranks/comm/mpi/world.h"

#include <string.h>

static cs_status start_mpi(cs_world *world, cs_channel *channel) {
    int started, ended, level;
    MPI_Initialized(&started);
    MPI_Finalized(&ended);
    if (ended)
        return cs_channel_fail(channel, CS_INVALID,
                               "MPI has been shut down; a process can join only once");
    int code = started ? MPI_Query_thread(&level)
                       : MPI_Init_thread(NULL, NULL, MPI_THREAD_SERIALIZED, &level);
    CS_TRY(cs_channel_check(channel, code, "start"));
    *world = (cs_world){.started_mpi = !started, .allows_threads = level >= MPI_THREAD_SERIALIZED};
    if (started)
        return CS_OK;
    code = MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    return cs_channel_check(channel, code, "start");
}

cs_status cs_world_join(cs_world *world, cs_channel *channel, const cs_launch *launch) {
    if (strcmp(launch->launcher, "torchrun") == 0)
        return cs_channel_fail(
            channel, CS_UNSUPPORTED,
            "CPU ranks talk through MPI, which cannot join processes that torchrun "
            "started (RANK and WORLD_SIZE are set); start them with mpirun, or use GPUs");
    CS_TRY(start_mpi(world, channel));
    MPI_Comm_rank(MPI_COMM_WORLD, &channel->rank);
    MPI_Comm_size(MPI_COMM_WORLD, &channel->size);
    if (channel->rank != launch->rank || channel->size != launch->size)
        return cs_channel_fail(
            channel, CS_UNSUPPORTED,
            "%s started this process as rank %d of %d, but MPI sees rank %d of %d; use "
            "the mpirun of the MPI that coloshard was built with, or srun --mpi=pmix",
            launch->launcher, launch->rank, launch->size, channel->rank, channel->size);
    cs_transfer meeting = {.peer = CS_ALL_PEERS};
    int code = MPI_Comm_idup(MPI_COMM_WORLD, &channel->world, &meeting.request);
    CS_TRY(cs_channel_check(channel, code, "join the ranks"));
    CS_TRY(cs_transfer_finish(channel, &meeting));
    channel->has_joined = true;
    code = MPI_Comm_set_errhandler(channel->world, MPI_ERRORS_RETURN);
    return cs_channel_check(channel, code, "join the ranks");
}

/* MPI_Finalize waits for all ranks without a deadline, so it is called only once all are here. */
cs_status cs_world_leave(const cs_world *world, cs_channel *channel) {
    cs_transfer barrier = {.peer = CS_ALL_PEERS};
    int code = MPI_Ibarrier(channel->world, &barrier.request);
    CS_TRY(cs_channel_check(channel, code, "start a barrier"));
    CS_TRY(cs_transfer_finish(channel, &barrier));
    MPI_Comm_free(&channel->world);
    if (world->started_mpi)
        MPI_Finalize();
    return CS_OK;
}
