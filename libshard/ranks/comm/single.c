/* A lone process: every collective is done already, but for the messages that it sends itself.
 * Those are copies on the device's own queue, so its later work follows them without an event. */
#include "base/memory.h"
#include "ranks/comm/comm.h"

typedef struct {
    cs_comm base;
    cs_device *device;
} single_comm;

static cs_status broadcast(cs_comm *comm, void *data, size_t size, int root) {
    (void)comm, (void)data, (void)size, (void)root;
    return CS_OK;
}

static cs_status all_gather(cs_comm *comm, void *data, size_t size) {
    (void)comm, (void)data, (void)size;
    return CS_OK;
}

static cs_status exchange(cs_comm *comm, const cs_message *sends, size_t send_count,
                          const cs_message *receives, size_t receive_count) {
    cs_device *device = ((single_comm *)comm)->device;
    if (send_count != receive_count)
        return cs_fail(CS_INVALID, "rank 0 sends itself %zu messages but expects %zu", send_count,
                       receive_count);
    for (size_t i = 0; i < send_count; i++) {
        if (sends[i].size != receives[i].size)
            return cs_fail(CS_INVALID, "rank 0 sends itself %zu bytes but expects %zu",
                           sends[i].size, receives[i].size);
        CS_TRY(device->kernels->copy(device, receives[i].data, sends[i].data, sends[i].size));
    }
    return CS_OK;
}

static cs_status end_exchange(cs_comm *comm) {
    (void)comm;
    return CS_OK;
}

/* So the operations of subgroups are never called, and the table leaves them out. */
static cs_status split(cs_comm *comm, cs_subgroup **subgroup, int size, int stride) {
    (void)comm, (void)stride;
    *subgroup = NULL;
    return cs_fail(CS_INVALID, "a lone process cannot form a subgroup of %d ranks", size);
}

static cs_status record_event(cs_comm *comm, cs_comm_event *event) {
    (void)comm;
    *event = 0;
    return CS_OK;
}

static cs_status wait_event(cs_comm *comm, cs_comm_event event) {
    (void)comm, (void)event;
    return CS_OK;
}

static cs_status wait_for_all(cs_comm *comm) {
    cs_device *device = ((single_comm *)comm)->device;
    return device->kernels->finish(device);
}

static void close_comm(cs_comm *comm, bool abandon) {
    (void)abandon;
    free(comm);
}

cs_status cs_single_comm_open(cs_comm **comm, cs_device *device) {
    static const cs_collectives collectives = {
        .broadcast = broadcast,
        .all_gather = all_gather,
        .exchange = exchange,
        .end_exchange = end_exchange,
        .split = split,
        .record_event = record_event,
        .wait_event = wait_event,
        .wait = wait_for_all,
        .close = close_comm,
    };
    single_comm *self;
    CS_TRY(CS_NEW(self, 1));
    *self = (single_comm){{&collectives}, device};
    *comm = &self->base;
    return CS_OK;
}
