/* The operations that move data unchanged. */
#include "ranks/comm/mpi/operation.h"

#define MAX_DIRECT_RANKS 32
#define MAX_PENDING 128

cs_status cs_run_broadcast(cs_channel *channel, const cs_operation *operation) {
    CS_TRY(cs_channel_post(channel, CS_BROADCAST, operation->items[0].message));
    return cs_channel_drain(channel);
}

cs_status cs_run_exchange(cs_channel *channel, const cs_operation *operation) {
    for (size_t i = 0; i < operation->count; i++)
        CS_TRY(cs_channel_post(channel, i < operation->receive_count ? CS_RECEIVE : CS_SEND,
                               operation->items[i].message));
    return cs_channel_drain(channel);
}

/* Each step's send meets the same step's receive, so a rank may drain after any step. */
cs_status cs_run_gather(cs_channel *channel, const cs_operation *operation) {
    const cs_team *team = operation->team;
    for (size_t i = 0; i < operation->count; i++) {
        const cs_divided *array = &operation->items[i].array;
        for (int distance = 1; distance < team->size; distance++) {
            int to = cs_member_at(team, distance), from = cs_member_at(team, -distance);
            CS_TRY(cs_channel_post(channel, CS_SEND,
                                   cs_part_of_share(team, to, array, team->member, 0, SIZE_MAX)));
            CS_TRY(cs_channel_post(channel, CS_RECEIVE,
                                   cs_part_of_share(team, from, array, from, 0, SIZE_MAX)));
            if (channel->pending_count >= MAX_PENDING)
                CS_TRY(cs_channel_drain(channel));
        }
    }
    return cs_channel_drain(channel);
}

/* MPI's own gather takes fewer steps among many ranks, but not any size. */
cs_status cs_run_gather_to_all(cs_channel *channel, const cs_operation *operation) {
    const cs_divided *array = &operation->items[0].array;
    if (channel->size <= MAX_DIRECT_RANKS || array->size > CS_MAX_TRANSFER)
        return cs_run_gather(channel, operation);
    cs_transfer gather = {.peer = CS_ALL_PEERS};
    int code = MPI_Iallgather(MPI_IN_PLACE, 0, MPI_BYTE, array->data, (int)array->share, MPI_BYTE,
                              channel->world, &gather.request);
    CS_TRY(cs_channel_check(channel, code, "start a gather"));
    return cs_transfer_finish(channel, &gather);
}
