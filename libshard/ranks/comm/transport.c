/* Collectives that the caller provides, as the Python package does over torch.distributed. Each is
 * complete when it returns. */
#include "base/memory.h"
#include "ranks/comm/comm.h"

typedef struct {
    cs_comm base;
    cs_transport transport;
} transport_comm;

static cs_status broadcast(cs_comm *comm, void *data, size_t size, int root) {
    const cs_transport *transport = &((transport_comm *)comm)->transport;
    return transport->size == 1 ? CS_OK : transport->broadcast(transport->user, data, size, root);
}

static cs_status all_gather(cs_comm *comm, void *data, size_t size) {
    const cs_transport *transport = &((transport_comm *)comm)->transport;
    return transport->size == 1 ? CS_OK : transport->all_gather(transport->user, data, size);
}

static cs_status refuse_exchange(cs_comm *comm, const cs_message *sends, size_t send_count,
                                 const cs_message *receives, size_t receive_count) {
    (void)comm, (void)sends, (void)send_count, (void)receives, (void)receive_count;
    return cs_fail(CS_UNSUPPORTED, "a group from cs_group_adopt cannot load; use cs_group_join");
}

static cs_status refuse_split(cs_comm *comm, cs_subgroup **subgroup, int size, int stride) {
    (void)comm, (void)size, (void)stride;
    *subgroup = NULL;
    return cs_fail(CS_UNSUPPORTED, "a group from cs_group_adopt cannot train; use cs_group_join");
}

static cs_status do_nothing(cs_comm *comm) {
    (void)comm;
    return CS_OK;
}

static void close_comm(cs_comm *comm, bool abandon) {
    (void)abandon;
    free(comm);
}

cs_status cs_transport_comm_open(cs_comm **comm, const cs_transport *transport) {
    static const cs_collectives collectives = {
        .broadcast = broadcast,
        .all_gather = all_gather,
        .exchange = refuse_exchange,
        .end_exchange = do_nothing,
        .split = refuse_split,
        .wait = do_nothing,
        .close = close_comm,
    };
    transport_comm *self;
    CS_TRY(CS_NEW(self, 1));
    *self = (transport_comm){{&collectives}, *transport};
    *comm = &self->base;
    return CS_OK;
}
