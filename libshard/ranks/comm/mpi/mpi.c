/* Collectives in host memory over MPI: each call becomes an operation in a queue. */
#include "convert.h"
#include "ranks/comm/mpi/queue.h"
#include "ranks/comm/mpi/world.h"

#include <stdio.h>
#include <string.h>

typedef struct {
    cs_comm base;
    cs_error_fn *set_error;
    cs_world world;
    cs_channel channel;
    cs_queue queue;
    cs_team everyone; /* heads the list of teams */
} mpi_comm;

#define out_of_memory(set_error) ((set_error)("out of memory"), CS_SYSTEM)

/* Makes the channel's failure this thread's. */
static cs_status report(const mpi_comm *self, cs_status status) {
    if (status != CS_OK)
        self->set_error("%s", self->channel.message);
    return status;
}

static cs_status new_operation(const mpi_comm *self, cs_operation **operation, cs_run_fn *run,
                               size_t count) {
    *operation = calloc(1, sizeof **operation + count * sizeof(*operation)->items[0]);
    if (!*operation)
        return out_of_memory(self->set_error);
    (*operation)->run = run;
    (*operation)->count = count;
    return CS_OK;
}

static cs_status start(mpi_comm *self, cs_operation *operation, size_t bytes) {
    return report(self, cs_queue_push(&self->queue, operation, bytes));
}

static cs_status broadcast(cs_comm *comm, void *data, size_t size, int root) {
    mpi_comm *self = (mpi_comm *)comm;
    cs_operation *operation;
    CS_TRY(new_operation(self, &operation, cs_run_broadcast, 1));
    operation->items[0].message = (cs_message){root, data, size};
    return start(self, operation, size);
}

static cs_status all_gather(cs_comm *comm, void *data, size_t size) {
    mpi_comm *self = (mpi_comm *)comm;
    cs_operation *operation;
    CS_TRY(new_operation(self, &operation, cs_run_gather_to_all, 1));
    operation->team = &self->everyone;
    operation->items[0].array = (cs_divided){data, size, size * (size_t)self->everyone.size};
    return start(self, operation, size);
}

static cs_status exchange(cs_comm *comm, const cs_message *sends, size_t send_count,
                          const cs_message *receives, size_t receive_count) {
    mpi_comm *self = (mpi_comm *)comm;
    cs_operation *operation;
    CS_TRY(new_operation(self, &operation, cs_run_exchange, receive_count + send_count));
    operation->receive_count = receive_count;
    size_t bytes = 0;
    for (size_t i = 0; i < operation->count; i++) {
        operation->items[i].message = i < receive_count ? receives[i] : sends[i - receive_count];
        bytes += operation->items[i].message.size;
    }
    return start(self, operation, bytes);
}

static cs_status end_exchange(cs_comm *comm) {
    (void)comm;
    return CS_OK;
}

static cs_status form_team(cs_comm *comm, cs_team **team, int size, int stride) {
    mpi_comm *self = (mpi_comm *)comm;
    cs_channel *channel = &self->channel;
    if (!channel->scratch)
        CS_TRY(channel->device->kernels->alloc(channel->device, &channel->scratch,
                                               CS_COMM_SCRATCH_SIZE));
    *team = malloc(sizeof **team);
    if (!*team)
        return out_of_memory(self->set_error);
    int member = cs_team_member(channel->rank, size, stride);
    **team = (cs_team){.first = channel->rank - member * stride,
                       .stride = stride,
                       .size = size,
                       .member = member,
                       .next = self->everyone.next};
    self->everyone.next = *team;
    return CS_OK;
}

static cs_status start_on_shares(mpi_comm *self, cs_run_fn *run, const cs_team *team,
                                 const cs_shared_array *arrays, size_t count, cs_dtype dtype) {
    cs_operation *operation;
    CS_TRY(new_operation(self, &operation, run, count));
    operation->team = team;
    operation->dtype = dtype;
    size_t bytes = 0;
    for (size_t i = 0; i < count; i++) {
        size_t share = arrays[i].share * cs_float_size(dtype);
        operation->items[i].array = (cs_divided){arrays[i].data, share, share * (size_t)team->size};
        bytes += share;
    }
    return start(self, operation, bytes);
}

static cs_status gather_shares(cs_comm *comm, cs_team *team, const cs_shared_array *arrays,
                               size_t count, cs_dtype dtype) {
    return start_on_shares((mpi_comm *)comm, cs_run_gather, team, arrays, count, dtype);
}

static cs_status reduce_shares(cs_comm *comm, cs_team *team, const cs_shared_array *arrays,
                               size_t count) {
    return start_on_shares((mpi_comm *)comm, cs_run_reduce, team, arrays, count, CS_F32);
}

static cs_status all_reduce(cs_comm *comm, cs_team *team, void *data, size_t count,
                            cs_dtype dtype) {
    mpi_comm *self = (mpi_comm *)comm;
    cs_operation *operation;
    CS_TRY(new_operation(self, &operation, cs_run_all_reduce, 1));
    operation->team = team;
    operation->dtype = dtype;
    size_t width = cs_float_size(dtype), share = CS_CEIL_DIV(count, (size_t)team->size);
    operation->items[0].array = (cs_divided){data, share * width, count * width};
    return start(self, operation, count * width);
}

static cs_status take_ticket(cs_comm *comm, cs_ticket *ticket) {
    *ticket = ((mpi_comm *)comm)->queue.started;
    return CS_OK;
}

static cs_status follow(cs_comm *comm, cs_ticket ticket) {
    mpi_comm *self = (mpi_comm *)comm;
    return report(self, cs_queue_wait(&self->queue, ticket));
}

static cs_status wait_for_all(cs_comm *comm) {
    return follow(comm, ((mpi_comm *)comm)->queue.started);
}

static void close_comm(cs_comm *comm, bool abandon) {
    mpi_comm *self = (mpi_comm *)comm;
    bool is_whole = !abandon && cs_queue_wait(&self->queue, self->queue.started) == CS_OK;
    cs_queue_close(&self->queue);
    if (is_whole)
        cs_world_leave(&self->world, &self->channel);
    for (cs_team *team = self->everyone.next, *next; team; team = next) {
        next = team->next;
        free(team);
    }
    self->channel.device->kernels->free(self->channel.device, self->channel.scratch);
    free(self->channel.pending);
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

static cs_status open_comm(cs_comm **comm, cs_device *device, const cs_launch *launch,
                           const cs_comm_id *id, double timeout, cs_error_fn *set_error) {
    (void)id;
    mpi_comm *self = malloc(sizeof *self);
    if (!self)
        return out_of_memory(set_error);
    *self = (mpi_comm){
        .base = {&collectives},
        .set_error = set_error,
        .channel = {.timeout = timeout, .caller = CS_CALLER_WAITS, .device = device},
        .everyone = {.stride = 1, .size = launch->size, .member = launch->rank},
    };
    cs_queue_init(&self->queue, &self->channel);
    cs_status status = cs_world_join(&self->world, &self->channel, launch);
    if (status == CS_OK && self->world.allows_threads)
        status = cs_queue_start_worker(&self->queue);
    if (report(self, status) == CS_OK)
        *comm = &self->base;
    else
        close_comm(&self->base, true);
    return status;
}

/* MPI answers this before it is started. After the name and version come details of its build. */
static void describe(char *text, size_t capacity) {
    char version[MPI_MAX_LIBRARY_VERSION_STRING] = "";
    int length;
    MPI_Get_library_version(version, &length);
    snprintf(text, capacity, "%.*s", (int)strcspn(version, ",\n"), version);
}

CS_MODULE_EXPORT const cs_comm_module cs_comm_backend = {.open = open_comm, .describe = describe};
