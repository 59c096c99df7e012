/* A process's place in its job, from the variables that launchers set. */
#include "base/memory.h"

#include <string.h>
#include <unistd.h>

typedef struct {
    const char *name;
    const char *size, *rank, *local_rank[2];
} launcher;

/* Inner launchers first: torchrun and mpirun are often started by srun, and inherit its variables.
 * The PMI row serves MPICH and its relatives, and srun when it starts ranks for them. */
static const launcher launchers[] = {
    {"torchrun", "WORLD_SIZE", "RANK", {"LOCAL_RANK"}},
    {"mpirun", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", {"OMPI_COMM_WORLD_LOCAL_RANK"}},
    {"mpirun", "PMI_SIZE", "PMI_RANK", {"MPI_LOCALRANKID", "SLURM_LOCALID"}},
    {"srun", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID", {"SLURM_LOCALID"}},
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
