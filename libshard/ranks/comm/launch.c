/* What the launchers' variables tell: a process's place in its job, and where GPU ranks meet. */
#include "base/crc32c.h"
#include "base/memory.h"
#include "ranks/comm/rendezvous.h"
#include "ranks/comm/tcp.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

typedef struct {
    const char *name;
    const char *size, *rank, *local_rank[2];
    const char *local_size, *host_count; /* a launcher sets one or the other */
    const char *names[2];                /* of the job; the same on all its ranks */
    const char *secret;                  /* likewise, and random */
} launcher;

/* Inner launchers first: torchrun and mpirun are often started by srun, and inherit its variables.
 * The PMI row serves MPICH and its relatives, and srun when it starts ranks for them. */
static const launcher launchers[] = {
    {"torchrun", "WORLD_SIZE", "RANK", .local_rank = {"LOCAL_RANK"},
     .local_size = "LOCAL_WORLD_SIZE", .names = {"TORCHELASTIC_RUN_ID"}},
    {"mpirun", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK",
     .local_rank = {"OMPI_COMM_WORLD_LOCAL_RANK"}, .local_size = "OMPI_COMM_WORLD_LOCAL_SIZE",
     .names = {"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"},
     .secret = "OMPI_MCA_orte_precondition_transports"},
    {"mpirun", "PMI_SIZE", "PMI_RANK", .local_rank = {"MPI_LOCALRANKID", "SLURM_LOCALID"},
     .local_size = "MPI_LOCALNRANKS", .names = {"PMI_JOBID", "PMIX_NAMESPACE"}},
    {"srun", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID", .local_rank = {"SLURM_LOCALID"},
     .host_count = "SLURM_STEP_NUM_NODES", .names = {"SLURM_JOB_ID", "SLURM_STEP_ID"}},
};

static cs_status read_number(int *number, const char *variable, int least, int most) {
    const char *text = getenv(variable);
    if (!text)
        return cs_fail(CS_INVALID, "the launcher's variable %s is not set", variable);
    char *end;
    long value = strtol(text, &end, 10);
    if (end == text || *end != '\0' || value < least || value > most)
        return cs_fail(CS_INVALID,
                       "the launcher's variable %s is \"%s\", not a whole number from %d to %d",
                       variable, text, least, most);
    *number = (int)value;
    return CS_OK;
}

static cs_status read_place(cs_launch *launch, const launcher *from) {
    launch->launcher = from->name;
    CS_TRY(read_number(&launch->size, from->size, 1, CS_MAX_RANKS));
    CS_TRY(read_number(&launch->rank, from->rank, 0, launch->size - 1));
    for (size_t i = 0; i < CS_LENGTH(from->local_rank); i++)
        if (from->local_rank[i] && getenv(from->local_rank[i]))
            return read_number(&launch->local_rank, from->local_rank[i], 0, CS_MAX_RANKS - 1);
    launch->local_rank = launch->rank;
    return CS_OK;
}

static bool variable_is(const char *name, const char *value) {
    const char *text = getenv(name);
    return text && value && strcmp(text, value) == 0;
}

/* `srun --pty bash` gives a terminal to task 0, whose variables every command that is typed there
 * inherits. An interactive shell puts each such command into a process group of its own, whereas a
 * program that srun starts as task 0, directly or through a script, is in the task's. */
static bool is_typed_into_srun(void) {
    const char *task = getenv("SLURM_TASK_PID");
    return getenv("SLURM_PTY_PORT") && variable_is("SLURM_PROCID", "0") &&
           (!task || strtol(task, NULL, 10) != getpgrp());
}

/* Whether the launcher is an srun that has only given this process a place to run. The process is
 * then alone, and may start ranks of its own. */
static bool is_alone_under_srun(const launcher *from) {
    bool is_srun = strcmp(from->name, "srun") == 0 ||
                   (strcmp(from->size, "PMI_SIZE") == 0 && !getenv("MPI_LOCALRANKID") &&
                    variable_is("SLURM_STEP_NUM_TASKS", getenv("PMI_SIZE")));
    return is_srun && (variable_is(from->size, "1") || is_typed_into_srun());
}

cs_status cs_launch_detect(cs_launch *launch) {
    *launch = (cs_launch){.size = 1};
    /* Job scripts often export WORLD_SIZE and leave the rank to srun. With no rank from anyone,
     * going on would make every process rank 0. */
    const launcher *without_rank = NULL;
    for (size_t i = 0; i < CS_LENGTH(launchers); i++) {
        if (!getenv(launchers[i].size))
            continue;
        if (getenv(launchers[i].rank))
            return is_alone_under_srun(&launchers[i]) ? CS_OK : read_place(launch, &launchers[i]);
        without_rank = &launchers[i];
    }
    if (without_rank)
        return cs_fail(CS_INVALID, "%s is set but %s is not; set both, or neither",
                       without_rank->size, without_rank->rank);
    return CS_OK;
}

/* ---- Where GPU ranks meet, and how they know each other ---- */

/* Below torchrun's usual ports, and below those that Linux hands to outgoing connections. */
#define FIRST_PORT 20000
#define PORT_COUNT 9000

/* What the launchers tell of a job. */
typedef struct {
    bool is_local;
    const launcher *named_by; /* NULL if none gives the job a name */
} job;

/* Empty if it is not set, or if `name` is NULL. */
static const char *variable(const char *name) {
    const char *value = name ? getenv(name) : NULL;
    return value ? value : "";
}

static bool number_is(const char *name, int number) {
    return strtol(variable(name), NULL, 10) == number;
}

/* An outer launcher counts only if it has started as many processes as there are ranks, since its
 * processes may be the inner one's daemons. */
static job find_job(int ranks) {
    job found = {0};
    bool knows_hosts = false;
    for (const launcher *each = launchers; each < launchers + CS_LENGTH(launchers); each++) {
        if (!number_is(each->size, ranks) ||
            (!*variable(each->local_size) && !*variable(each->host_count)))
            continue;
        if (!knows_hosts)
            found.is_local = number_is(each->local_size, ranks) || number_is(each->host_count, 1);
        knows_hosts = true;
        if (!found.named_by && (*variable(each->names[0]) || *variable(each->names[1])))
            found.named_by = each;
    }
    return found;
}

static cs_status make_key(char key[CS_JOB_KEY_SIZE], const launcher *named_by) {
    const launcher *from = named_by ? named_by : &(const launcher){0};
    int length = snprintf(key, CS_JOB_KEY_SIZE, "%s\n%s\n%s\n%s\n%s", variable("COLOSHARD_JOB_KEY"),
                          variable("MASTER_PORT"), variable(from->names[0]),
                          variable(from->names[1]), variable(from->secret));
    if (length < CS_JOB_KEY_SIZE)
        return CS_OK;
    return cs_fail(CS_INVALID,
                   "COLOSHARD_JOB_KEY and the launcher's name for the job take %d bytes, and the "
                   "limit is %d; shorten one of them",
                   length, CS_JOB_KEY_SIZE - 1);
}

/* Spreads jobs over the ports, by a hash of the names that tell them apart. */
static int port_for(const char *name, const char *second_name) {
    char text[CS_JOB_KEY_SIZE];
    snprintf(text, sizeof text, "%s.%s", name, second_name);
    return FIRST_PORT + (int)(cs_crc32c(text, strlen(text)) % PORT_COUNT);
}

/* An IPv6 address may stand in brackets. */
static void set_host(cs_rendezvous_address *address, const char *text, size_t length) {
    bool has_brackets = length >= 2 && text[0] == '[' && text[length - 1] == ']';
    snprintf(address->host, sizeof address->host, "%.*s", (int)length - 2 * has_brackets,
             text + has_brackets);
}

static cs_status from_comm_id(cs_rendezvous_address *address, const char *text) {
    const char *colon = strrchr(text, ':');
    char *end = NULL;
    long port = colon ? strtol(colon + 1, &end, 10) : 0;
    if (port < 1 || port > UINT16_MAX || *end || colon == text)
        return cs_fail(CS_INVALID,
                       "NCCL_COMM_ID is \"%s\"; write it as HOST:PORT, naming rank 0's host and a "
                       "free port on it, or unset it",
                       text);
    set_host(address, text, (size_t)(colon - text));
    address->port = (int)port;
    return CS_OK;
}

/* torchrun's own store listens on MASTER_PORT, and the next job's often on the port after it. */
static void from_master(cs_rendezvous_address *address, const char *host) {
    set_host(address, host, strlen(host));
    address->port = port_for(variable("MASTER_PORT"), "");
    if (number_is("MASTER_PORT", address->port))
        address->port++;
}

/* The first name in a Slurm host list: "rack[2-3]-n[07,09],login" gives "rack2-n07". */
static void first_host(char *host, size_t capacity, const char *list) {
    size_t length = 0;
    bool in_brackets = false, past_first = false;
    for (; *list && (in_brackets || *list != ',') && length + 1 < capacity; list++) {
        if (*list == '[' || *list == ']') {
            in_brackets = *list == '[';
            past_first = false;
        } else if (in_brackets && (*list == '-' || *list == ',')) {
            past_first = true;
        } else if (!past_first) {
            host[length++] = *list;
        }
    }
    host[length] = '\0';
}

/* Of the launchers, only Slurm lists the hosts. */
static void from_launcher(cs_rendezvous_address *address, job found) {
    const launcher *from = found.named_by;
    address->port = port_for(variable(from->names[0]), variable(from->names[1]));
    if (found.is_local)
        snprintf(address->host, sizeof address->host, "localhost");
    else if (from->host_count)
        first_host(address->host, sizeof address->host, variable("SLURM_STEP_NODELIST"));
}

cs_status cs_rendezvous_locate(cs_rendezvous_address *address, const cs_launch *launch) {
    memset(address, 0, sizeof *address);
    job found = find_job(launch->size);
    CS_TRY(make_key(address->key, found.named_by));
    if (*variable("NCCL_COMM_ID"))
        CS_TRY(from_comm_id(address, variable("NCCL_COMM_ID")));
    else if (*variable("MASTER_ADDR"))
        from_master(address, variable("MASTER_ADDR"));
    else if (found.named_by)
        from_launcher(address, found);

    if (!address->host[0] && strcmp(launch->launcher, "mpirun") != 0)
        return cs_fail(CS_INVALID,
                       "the GPU ranks have no place to meet; give every rank "
                       "NCCL_COMM_ID=HOST:PORT, naming rank 0's host and a free port on it");
    address->is_local = found.is_local || cs_tcp_names_loopback(address->host);
    if (address->is_local && address->host[0])
        snprintf(address->host, sizeof address->host, "127.0.0.1");
    return CS_OK;
}
