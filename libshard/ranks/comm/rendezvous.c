/* Rank 0 listens, and each other rank asks it for the id again and again, with one request and one
 * reply on each connection. Until all ranks have asked, the reply says which are missing. So rank 0
 * holds no connection open however large the job is, and every rank can name the late ones.
 *
 * The id is made only when all have come. NCCL's own listener, which a silent connection can block
 * and which has no deadline, is then open for moments, and rank 0 knows which of its network
 * interfaces the other hosts can reach. */
#include "ranks/comm/rendezvous.h"

#include "base/clock.h"
#include "base/memory.h"
#include "base/text.h"
#include "cpu/paths.h"
#include "ranks/comm/tcp.h"

#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#define REQUEST_MAGIC "coloshard ask 1"
#define REPLY_MAGIC "coloshard say 1"
#define LOOPBACK "lo"
/* Connections that have not sent a whole request yet. One more ends the oldest. */
#define MOST_PENDING 128
#define MOST_NAMED 8

/* The ranks of a job share a byte order, as NCCL requires too. */
typedef struct {
    char magic[16];
    char key[CS_JOB_KEY_SIZE];
    int32_t size, rank;
    int32_t process;   /* random; tells a rank that asks again from another of the same number */
    int32_t is_remote; /* it reached rank 0 from another host */
} request;

enum { NOT_YET, GRANTED, OTHER_JOB, RANK_TAKEN };

typedef struct {
    char magic[16];
    int32_t result;
    cs_label missing; /* with NOT_YET */
    cs_comm_id id;    /* with GRANTED */
} reply;

static cs_label address_label(const cs_rendezvous_address *address) {
    return cs_label_printf(strchr(address->host, ':') ? "[%s]:%d" : "%s:%d", address->host,
                           address->port);
}

static cs_status fail_for_missing(const cs_rendezvous_address *address, const cs_label *missing,
                                  double timeout) {
    return cs_fail(CS_TIMED_OUT,
                   "timed out after %g s waiting for %.*s to join at %s; check that every rank has "
                   "started and can reach that port, or raise {timeout}",
                   timeout, (int)sizeof missing->text, missing->text, address_label(address).text);
}

/* ---- Rank 0 ---- */

typedef enum { ABSENT, ARRIVED, SERVED } progress;

typedef struct {
    progress progress;
    int32_t process;
} member;

typedef struct {
    int connection; /* -1 if there is none */
    size_t received;
    request request;
} pending;

typedef struct {
    const cs_rendezvous_address *address;
    int size, listener;
    member *members;
    /* What all ranks are to reach: ARRIVED until there is an id, and then SERVED. */
    progress goal;
    int lagging; /* ranks short of the goal */
    bool spans_hosts;
    cs_comm_id id;
    pending pending[MOST_PENDING]; /* a ring */
    size_t accepted;
} server;

/* "rank 3", or "ranks 1, 2, 5 and 40 more". */
static cs_label name_lagging(const server *self) {
    cs_label names = cs_label_printf(self->lagging == 1 ? "rank" : "ranks");
    int named = 0;
    for (int rank = 1; rank < self->size && named < MOST_NAMED; rank++)
        if (self->members[rank].progress < self->goal)
            names = cs_label_printf("%s%s %d", names.text, named++ ? "," : "", rank);
    return named == self->lagging
               ? names
               : cs_label_printf("%s and %d more", names.text, self->lagging - named);
}

/* The time that it takes tells nothing about how much of a guessed key is right. */
static bool is_of_this_job(const server *self, const request *query) {
    int difference = 0;
    for (size_t i = 0; i < CS_JOB_KEY_SIZE; i++)
        difference |= query->key[i] ^ self->address->key[i];
    return difference == 0 && query->size == self->size && query->rank > 0 &&
           query->rank < self->size;
}

static void advance(server *self, member *client) {
    self->lagging -= client->progress < self->goal;
    client->progress = self->goal;
}

static void answer(server *self, int connection, const request *query) {
    reply response = {REPLY_MAGIC, .result = OTHER_JOB};
    member *client = is_of_this_job(self, query) ? &self->members[query->rank] : NULL;
    if (client && client->progress != ABSENT && client->process != query->process) {
        response.result = RANK_TAKEN;
    } else if (client && self->goal == ARRIVED) {
        client->process = query->process;
        advance(self, client);
        if (query->is_remote && !self->spans_hosts)
            cs_tcp_interface(self->id.interface, connection);
        self->spans_hosts |= query->is_remote != 0;
        response.result = NOT_YET;
        snprintf(response.missing.text, sizeof response.missing.text, "%s",
                 self->lagging > 0 ? name_lagging(self).text : "rank 0");
    } else if (client) {
        response.result = GRANTED;
        response.id = self->id;
    }
    if (cs_tcp_send(connection, &response, sizeof response) && response.result == GRANTED)
        advance(self, client);
}

static void close_connection(pending *slot) {
    if (slot->connection >= 0)
        close(slot->connection);
    slot->connection = -1;
}

/* Whatever is not a request gets no reply. */
static void read_request(server *self, pending *slot) {
    ssize_t got = recv(slot->connection, (char *)&slot->request + slot->received,
                       sizeof slot->request - slot->received, 0);
    if (got < 0 && errno == EAGAIN)
        return;
    slot->received += (size_t)CS_MAX(got, 0);
    if (got > 0 && slot->received < sizeof slot->request)
        return;
    if (got > 0 && memcmp(slot->request.magic, REQUEST_MAGIC, sizeof REQUEST_MAGIC) == 0)
        answer(self, slot->connection, &slot->request);
    close_connection(slot);
}

/* The slot is freed first, so that strangers cannot use up this process's descriptors. */
static void accept_connection(server *self) {
    pending *slot = &self->pending[self->accepted++ % MOST_PENDING];
    close_connection(slot);
    *slot =
        (pending){.connection = accept4(self->listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC)};
}

static cs_status serve_until(server *self, progress goal, double timeout) {
    self->goal = goal;
    self->lagging = self->size - 1;
    for (double deadline = cs_now() + timeout; self->lagging > 0;) {
        if (cs_now() > deadline) {
            cs_label missing = name_lagging(self);
            return fail_for_missing(self->address, &missing, timeout);
        }
        struct pollfd watched[MOST_PENDING + 1] = {[MOST_PENDING] = {self->listener, POLLIN, 0}};
        for (size_t i = 0; i < MOST_PENDING; i++)
            watched[i] = (struct pollfd){self->pending[i].connection, POLLIN, 0};
        poll(watched, CS_LENGTH(watched), 250);
        for (size_t i = 0; i < MOST_PENDING; i++)
            if (watched[i].revents)
                read_request(self, &self->pending[i]);
        if (watched[MOST_PENDING].revents)
            accept_connection(self);
    }
    return CS_OK;
}

static cs_status serve(server *self, const cs_comm_module *module, double timeout) {
    self->listener = cs_tcp_listen(self->address->port, !self->address->is_local);
    if (self->listener < 0)
        return cs_fail(CS_SYSTEM,
                       "cannot listen for the other ranks at %s: %s; give every rank "
                       "NCCL_COMM_ID=HOST:PORT, naming rank 0's host and a free port on it",
                       address_label(self->address).text, strerror(errno));
    CS_TRY(CS_NEW(self->members, self->size));
    CS_TRY(serve_until(self, ARRIVED, timeout));
    if (!self->spans_hosts)
        strcpy(self->id.interface, LOOPBACK);
    CS_TRY(module->make_id(&self->id, cs_set_error));
    return serve_until(self, SERVED, timeout);
}

static cs_status run_server(cs_comm_id *id, const cs_comm_module *module,
                            const cs_rendezvous_address *address, int size, double timeout) {
    server *self;
    CS_TRY(CS_NEW(self, 1));
    self->address = address;
    self->size = size;
    for (size_t i = 0; i < MOST_PENDING; i++)
        self->pending[i].connection = -1;
    cs_status status = serve(self, module, timeout);
    *id = self->id;
    if (self->listener >= 0)
        close(self->listener);
    for (size_t i = 0; i < MOST_PENDING; i++)
        close_connection(&self->pending[i]);
    free(self->members);
    free(self);
    return status;
}

/* ---- The other ranks ---- */

/* A rank on rank 0's host keeps the interface that rank 0 chose. Any other takes its own. */
static bool send_request(reply *response, int connection, request *query, double deadline) {
    query->is_remote = !cs_tcp_peer_is_local(connection);
    reply received;
    if (!cs_tcp_send(connection, query, sizeof *query) ||
        !cs_tcp_receive(connection, &received, sizeof received, deadline) ||
        memcmp(received.magic, REPLY_MAGIC, sizeof REPLY_MAGIC) != 0)
        return false;
    *response = received;
    response->id.interface[sizeof response->id.interface - 1] = '\0';
    if (query->is_remote)
        cs_tcp_interface(response->id.interface, connection);
    return true;
}

static cs_status accept_reply(cs_comm_id *id, const reply *response,
                              const cs_rendezvous_address *address) {
    if (response->result == GRANTED) {
        *id = response->id;
        return CS_OK;
    }
    return cs_fail(CS_INVALID,
                   "%s at %s; give each job its own port in NCCL_COMM_ID=HOST:PORT, and all ranks "
                   "of one job the same world size, MASTER_PORT and COLOSHARD_JOB_KEY",
                   response->result == RANK_TAKEN
                       ? "another process has already joined as this rank"
                       : "another job is meeting",
                   address_label(address).text);
}

/* Short at first, and at most a second, so that a long wait costs rank 0 little. */
static void pause_between_requests(double start, double deadline) {
    double now = cs_now(), seconds = CS_MIN(0.002 + (now - start) / 16, 1);
    struct timespec pause = cs_timespec(CS_MAX(CS_MIN(seconds, deadline - now), 0));
    nanosleep(&pause, NULL);
}

static cs_status run_client(cs_comm_id *id, const cs_rendezvous_address *address,
                            const cs_launch *launch, double timeout) {
    request query = {REQUEST_MAGIC, .size = launch->size, .rank = launch->rank};
    if (getentropy(&query.process, sizeof query.process) != 0)
        return cs_fail_errno("cannot draw a random number for the rendezvous");
    memcpy(query.key, address->key, sizeof query.key);
    reply response = {.result = NOT_YET};
    bool was_answered = false;
    const char *reason = "no answer";
    double start = cs_now(), deadline = start + timeout;
    for (; cs_now() < deadline; pause_between_requests(start, deadline)) {
        int connection = cs_tcp_connect(address->host, address->port, deadline, &reason);
        if (connection < 0 && was_answered && errno == ECONNREFUSED)
            return cs_fail(CS_SYSTEM,
                           "rank 0 left the rendezvous at %s while this rank was waiting for %.*s; "
                           "see rank 0's message",
                           address_label(address).text, (int)sizeof response.missing.text,
                           response.missing.text);
        if (connection < 0)
            continue;
        was_answered |= send_request(&response, connection, &query, deadline);
        close(connection);
        if (response.result != NOT_YET)
            return accept_reply(id, &response, address);
        reason = "what listens there does not answer as rank 0";
    }
    if (was_answered)
        return fail_for_missing(address, &response.missing, timeout);
    return cs_fail(CS_TIMED_OUT,
                   "timed out after %g s waiting for rank 0 at %s (%s); check that it has started "
                   "on that host and that this one can reach the port, or raise {timeout}",
                   timeout, address_label(address).text, reason);
}

/* ---- Under an mpirun that names no host ---- */

static cs_status broadcast_id(cs_comm_id *id, cs_comm *mpi, const cs_comm_module *module,
                              int rank) {
    if (rank == 0)
        CS_TRY(module->make_id(id, cs_set_error));
    CS_TRY(mpi->collectives->broadcast(mpi, id, sizeof *id, 0));
    return mpi->collectives->wait(mpi);
}

/* mpirun's variables do not say where rank 0 is, but MPI reaches it, and only from this job. */
static cs_status meet_over_mpi(cs_comm_id *id, const cs_comm_module *module, bool is_local,
                               const cs_launch *launch, double timeout) {
    const cs_comm_module *mpi_module;
    cs_comm *mpi;
    cs_status status =
        cs_module_find((const void **)&mpi_module, "mpi", "cs_comm_backend", CS_MODULE_GLOBAL);
    if (status == CS_OK)
        status = mpi_module->open(&mpi, cs_cpu_device(), launch, NULL, timeout, cs_set_error);
    if (status != CS_OK)
        return cs_fail(status,
                       "the GPU ranks cannot meet over MPI: %s. To meet without it, give every "
                       "rank NCCL_COMM_ID=HOST:PORT, naming rank 0's host and a free port on it",
                       cs_last_error());
    if (is_local)
        strcpy(id->interface, LOOPBACK);
    status = broadcast_id(id, mpi, module, launch->rank);
    mpi->collectives->close(mpi, status != CS_OK);
    return status;
}

cs_status cs_rendezvous(cs_comm_id *id, const cs_comm_module *module, const cs_launch *launch,
                        double timeout) {
    *id = (cs_comm_id){0};
    cs_rendezvous_address address;
    CS_TRY(cs_rendezvous_locate(&address, launch));
    if (!address.host[0])
        return meet_over_mpi(id, module, address.is_local, launch, timeout);
    return launch->rank == 0 ? run_server(id, module, &address, launch->size, timeout)
                             : run_client(id, &address, launch, timeout);
}
