/* Collectives in GPU memory over NCCL. All teams' operations go on one stream, which keeps them in
 * one order on every rank, and events tie that stream to the device's. */
#include "convert.h"
#include "ranks/comm/nccl/teams.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define TICKETS 64
#define TICKETS_AHEAD 4
/* Older headers name it for C++ alone. */
#define NCCL_BF16 ((ncclDataType_t)9)

typedef struct {
    cs_comm base;
    cs_teams teams;
    cs_device *device;
    cs_device *queue; /* the stream of the operations */
    cs_event *device_work, *all_operations;
    /* A ring. An old ticket finds a later point of the same stream in its place. */
    cs_event *tickets[TICKETS];
    cs_ticket newest;
    size_t messages_seen[]; /* by peer, while an exchange goes through a list */
} nccl_comm;

static cs_status abort_on_failure(nccl_comm *self, cs_status status) {
    if (status != CS_OK)
        cs_teams_abort(&self->teams);
    return status;
}

static cs_status check_whole(const nccl_comm *self) {
    if (self->teams.everyone.nccl)
        return CS_OK;
    self->teams.set_error("contact with the other ranks was lost in an earlier failure");
    return CS_SYSTEM;
}

static cs_status record(nccl_comm *self, cs_device *queue, cs_event *event) {
    CS_TRY(check_whole(self));
    return abort_on_failure(self, queue->kernels->record(queue, event));
}

/* Every operation is one group of calls, so that they progress together, and behind the device's
 * work so far. */
static cs_status begin(nccl_comm *self) {
    cs_device *queue = self->queue;
    CS_TRY(record(self, self->device, self->device_work));
    CS_TRY(abort_on_failure(self, queue->kernels->follow(queue, self->device_work)));
    ncclGroupStart(); /* only counts the depth; a group's failures come out at its end */
    return CS_OK;
}

/* `queued` is the result of the group's last call. */
static cs_status end(nccl_comm *self, const cs_team *team, ncclResult_t queued,
                     const char *action) {
    ncclResult_t ended = ncclGroupEnd();
    return cs_teams_check(&self->teams, team, cs_nccl_accepted(queued) ? ended : queued, action);
}

static cs_status wait_for_all(cs_comm *comm) {
    nccl_comm *self = (nccl_comm *)comm;
    CS_TRY(record(self, self->queue, self->all_operations));
    return cs_teams_await(&self->teams, (cudaEvent_t)self->all_operations);
}

static cs_status broadcast(cs_comm *comm, void *data, size_t size, int root) {
    nccl_comm *self = (nccl_comm *)comm;
    const cs_team *team = &self->teams.everyone;
    CS_TRY(begin(self));
    ncclResult_t queued = ncclSuccess;
    if (size > 0)
        queued = ncclBroadcast(data, data, size, ncclUint8, root, team->nccl, self->queue->stream);
    return end(self, team, queued, "broadcast");
}

/* Issues each peer's message number `turn`, and takes those off `*left`. */
static ncclResult_t issue_turn(size_t *left, nccl_comm *self, const cs_message *messages,
                               size_t count, bool sends, size_t turn) {
    ncclComm_t nccl = self->teams.exchange.nccl;
    memset(self->messages_seen, 0, (size_t)self->teams.everyone.size * sizeof *self->messages_seen);
    ncclResult_t queued = ncclSuccess;
    for (size_t i = 0; cs_nccl_accepted(queued) && i < count; i++) {
        cs_message it = messages[i];
        if (self->messages_seen[it.peer]++ != turn)
            continue;
        queued = sends ? ncclSend(it.data, it.size, ncclUint8, it.peer, nccl, self->queue->stream)
                       : ncclRecv(it.data, it.size, ncclUint8, it.peer, nccl, self->queue->stream);
        --*left;
    }
    return queued;
}

/* A group has at most one message to each peer, and one from each. Given more, NCCL before 2.29.2
 * may batch them differently on each rank, and hang. */
static cs_status exchange(cs_comm *comm, const cs_message *sends, size_t send_count,
                          const cs_message *receives, size_t receive_count) {
    nccl_comm *self = (nccl_comm *)comm;
    const cs_team *team = &self->teams.exchange;
    if (!team->nccl) {
        CS_TRY(wait_for_all(comm));
        CS_TRY(cs_teams_begin_exchange(&self->teams));
    }
    for (size_t turn = 0, left = send_count + receive_count; left > 0; turn++) {
        CS_TRY(begin(self));
        ncclResult_t queued = issue_turn(&left, self, sends, send_count, true, turn);
        if (cs_nccl_accepted(queued))
            queued = issue_turn(&left, self, receives, receive_count, false, turn);
        CS_TRY(end(self, team, queued, "exchange data"));
    }
    return CS_OK;
}

static cs_status end_exchange(cs_comm *comm) {
    CS_TRY(wait_for_all(comm));
    return cs_teams_end_exchange(&((nccl_comm *)comm)->teams);
}

/* Elements of `width` bytes travel as raw data. */
static cs_status gather(nccl_comm *self, const cs_team *team, const cs_shared_array *arrays,
                        size_t count, size_t width) {
    CS_TRY(begin(self));
    ncclResult_t queued = ncclSuccess;
    for (size_t i = 0; cs_nccl_accepted(queued) && i < count; i++) {
        char *data = arrays[i].data;
        size_t size = arrays[i].share * width;
        if (size > 0)
            queued = ncclAllGather(data + (size_t)team->member * size, data, size, ncclUint8,
                                   team->nccl, self->queue->stream);
    }
    return end(self, team, queued, "gather");
}

static cs_status all_gather(cs_comm *comm, void *data, size_t size) {
    nccl_comm *self = (nccl_comm *)comm;
    return gather(self, &self->teams.everyone, &(cs_shared_array){data, size}, 1, 1);
}

static cs_status gather_shares(cs_comm *comm, cs_team *team, const cs_shared_array *arrays,
                               size_t count, cs_dtype dtype) {
    return gather((nccl_comm *)comm, team, arrays, count, cs_float_size(dtype));
}

static cs_status reduce_shares(cs_comm *comm, cs_team *team, const cs_shared_array *arrays,
                               size_t count) {
    nccl_comm *self = (nccl_comm *)comm;
    CS_TRY(begin(self));
    ncclResult_t queued = ncclSuccess;
    for (size_t i = 0; cs_nccl_accepted(queued) && i < count; i++) {
        float *data = arrays[i].data;
        size_t share = arrays[i].share;
        if (share > 0)
            queued = ncclReduceScatter(data, data + (size_t)team->member * share, share,
                                       ncclFloat32, ncclSum, team->nccl, self->queue->stream);
    }
    return end(self, team, queued, "sum");
}

static cs_status all_reduce(cs_comm *comm, cs_team *team, void *data, size_t count,
                            cs_dtype dtype) {
    nccl_comm *self = (nccl_comm *)comm;
    ncclDataType_t type = dtype == CS_F32 ? ncclFloat32 : dtype == CS_F16 ? ncclFloat16 : NCCL_BF16;
    CS_TRY(begin(self));
    ncclResult_t queued = ncclSuccess;
    if (count > 0)
        queued = ncclAllReduce(data, data, count, type, ncclSum, team->nccl, self->queue->stream);
    return end(self, team, queued, "sum");
}

static cs_status take_ticket(cs_comm *comm, cs_ticket *ticket) {
    nccl_comm *self = (nccl_comm *)comm;
    *ticket = ++self->newest;
    return record(self, self->queue, self->tickets[*ticket % TICKETS]);
}

/* The host stays only a few tickets ahead of the GPU. Behind a dead peer, it would otherwise fill
 * CUDA's queue of launches, and then block in one with no deadline. */
static cs_status follow(cs_comm *comm, cs_ticket ticket) {
    nccl_comm *self = (nccl_comm *)comm;
    if (ticket == 0)
        return CS_OK;
    CS_TRY(check_whole(self));
    cs_device *device = self->device;
    CS_TRY(
        abort_on_failure(self, device->kernels->follow(device, self->tickets[ticket % TICKETS])));
    if (ticket <= TICKETS_AHEAD)
        return CS_OK;
    cs_event *earlier = self->tickets[(ticket - TICKETS_AHEAD) % TICKETS];
    return cs_teams_await(&self->teams, (cudaEvent_t)earlier);
}

static cs_status form_team(cs_comm *comm, cs_team **team, int size, int stride) {
    CS_TRY(wait_for_all(comm));
    return cs_teams_form(&((nccl_comm *)comm)->teams, team, size, stride);
}

CS_PRINTF(1, 2) static void keep_last_error(const char *format, ...) {
    (void)format;
}

/* Destroying an event or a stream never waits for its work. */
static void close_comm(cs_comm *comm, bool abandon) {
    nccl_comm *self = (nccl_comm *)comm;
    self->teams.set_error = keep_last_error;
    cs_teams_close(&self->teams, abandon || wait_for_all(comm) != CS_OK);
    cs_device *device = self->device;
    for (size_t i = 0; i < TICKETS; i++)
        device->kernels->destroy_event(device, self->tickets[i]);
    device->kernels->destroy_event(device, self->all_operations);
    device->kernels->destroy_event(device, self->device_work);
    if (self->queue)
        self->queue->kernels->close(self->queue);
    free(self);
}

static const cs_collectives collectives = {
    .broadcast = broadcast,
    .all_gather = all_gather,
    .exchange = exchange,
    .end_exchange = end_exchange,
    .form_team = form_team,
    .gather_shares = gather_shares,
    .reduce_shares = reduce_shares,
    .all_reduce = all_reduce,
    .take_ticket = take_ticket,
    .follow = follow,
    .wait = wait_for_all,
    .close = close_comm,
};

static cs_status join(nccl_comm *self, const cs_launch *launch, const cs_comm_id *id) {
    cs_device *device = self->device;
    CS_TRY(device->kernels->open_queue(device, &self->queue));
    CS_TRY(device->kernels->create_event(device, &self->device_work));
    CS_TRY(device->kernels->create_event(device, &self->all_operations));
    for (size_t i = 0; i < TICKETS; i++)
        CS_TRY(device->kernels->create_event(device, &self->tickets[i]));
    return cs_teams_join(&self->teams, launch, id);
}

static cs_status open_comm(cs_comm **comm, cs_device *device, const cs_launch *launch,
                           const cs_comm_id *id, double timeout, cs_error_fn *set_error) {
    nccl_comm *self = malloc(sizeof *self + (size_t)launch->size * sizeof *self->messages_seen);
    if (!self) {
        set_error("out of memory");
        return CS_SYSTEM;
    }
    *self = (nccl_comm){
        .base = {&collectives},
        .teams = {.timeout = timeout, .set_error = set_error},
        .device = device,
    };
    cs_status status = join(self, launch, id);
    if (status == CS_OK)
        *comm = &self->base;
    else
        close_comm(&self->base, true);
    return status;
}

static void describe(char *text, size_t capacity) {
    int version = 0;
    ncclGetVersion(&version);
    snprintf(text, capacity, "NCCL %d.%d.%d", version / 10000, version / 100 % 100, version % 100);
}

CS_MODULE_EXPORT const cs_comm_module cs_comm_backend = {
    .make_id = cs_teams_make_id, .open = open_comm, .describe = describe};
