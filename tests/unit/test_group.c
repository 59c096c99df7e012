/* A process's way into a group on the CPU. */
#include "base/memory.h"
#include "base/text.h"
#include "ranks/comm/group.h"
#include "ranks/comm/rendezvous.h"
#include "support.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* Leaves only `settings` in the environment: "NAME=VALUE NAME=VALUE". No module can be found. */
static void set_environment(const char *settings) {
    const char *no_modules = scratch_folder();
    clearenv();
    setenv("COLOSHARD_MODULES", no_modules, true);
    char name[64], value[64];
    for (int length; sscanf(settings, " %63[^=]=%63s%n", name, value, &length) == 2;) {
        setenv(name, value, true);
        settings += length;
    }
}

#define TORCHRUN " WORLD_SIZE=8 RANK=5 LOCAL_RANK=1"
#define OPEN_MPI " OMPI_COMM_WORLD_SIZE=6 OMPI_COMM_WORLD_RANK=4 OMPI_COMM_WORLD_LOCAL_RANK=0"
#define SRUN " SLURM_STEP_NUM_TASKS=12 SLURM_PROCID=7 SLURM_LOCALID=3"
/* In `srun -n 4 --pty bash`. No process group has the shell's number. */
#define SRUN_SHELL "SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=0 SLURM_PTY_PORT=40000 SLURM_TASK_PID=-1"

Test(launch, the_innermost_launcher_decides) {
    static const struct {
        const char *settings;
        cs_launch place;
    } cases[] = {
        {"", {NULL, 0, 1, 0}},
        {"SLURM_NTASKS=4 SLURM_PROCID=0", {NULL, 0, 1, 0}}, /* a batch script, outside srun */
        {SRUN, {"srun", 7, 12, 3}},
        {"SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0", {NULL, 0, 1, 0}},
        {"SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0 WORLD_SIZE=1", {NULL, 0, 1, 0}},
        {SRUN_SHELL, {NULL, 0, 1, 0}},
        {SRUN_SHELL " PMI_SIZE=4 PMI_RANK=0", {NULL, 0, 1, 0}},
        {SRUN_SHELL " PMI_SIZE=4 PMI_RANK=2 MPI_LOCALRANKID=2", {"mpirun", 2, 4, 2}},
        {SRUN_SHELL TORCHRUN, {"torchrun", 5, 8, 1}},
        {SRUN " SLURM_PTY_PORT=40000", {"srun", 7, 12, 3}},
        {SRUN " WORLD_SIZE=12", {"srun", 7, 12, 3}},
        {SRUN " PMI_SIZE=12 PMI_RANK=7", {"mpirun", 7, 12, 3}},
        {SRUN OPEN_MPI, {"mpirun", 4, 6, 0}},
        {SRUN OPEN_MPI TORCHRUN, {"torchrun", 5, 8, 1}},
        {"WORLD_SIZE=4 RANK=3", {"torchrun", 3, 4, 3}},
    };
    for (size_t i = 0; i < CS_LENGTH(cases); i++) {
        set_environment(cases[i].settings);
        cs_launch got, wanted = cases[i].place;
        assert_ok(cs_launch_detect(&got));
        bool same_launcher = got.launcher && wanted.launcher
                                 ? strcmp(got.launcher, wanted.launcher) == 0
                                 : got.launcher == wanted.launcher;
        cr_assert(same_launcher && got.rank == wanted.rank && got.size == wanted.size &&
                      got.local_rank == wanted.local_rank,
                  "%s", cases[i].settings);
    }
}

Test(launch, a_program_that_srun_gives_a_terminal_is_still_a_rank) {
    set_environment(SRUN_SHELL);
    setenv("SLURM_TASK_PID", cs_label_printf("%d", getpgrp()).text, true);
    cs_launch got;
    assert_ok(cs_launch_detect(&got));
    cr_assert_eq(got.size, 4);
}

Test(launch, a_malformed_variable_is_named) {
    static const char *const cases[][2] = {
        {"WORLD_SIZE=4 RANK=4", "RANK is \"4\", not a whole number from 0 to 3"},
        {"WORLD_SIZE=0 RANK=0", "WORLD_SIZE is \"0\""},
        {"WORLD_SIZE=4x RANK=0", "WORLD_SIZE is \"4x\""},
        {"WORLD_SIZE=4294967298 RANK=0", "WORLD_SIZE is \"4294967298\""},
        {"WORLD_SIZE=4 RANK=0 LOCAL_RANK=-1", "LOCAL_RANK is \"-1\""},
        {"WORLD_SIZE=4", "RANK is not"},
    };
    for (size_t i = 0; i < CS_LENGTH(cases); i++) {
        set_environment(cases[i][0]);
        assert_fails(cs_launch_detect(&(cs_launch){0}), CS_INVALID, cases[i][1]);
    }
}

static cs_status locate(cs_rendezvous_address *address, const char *settings) {
    set_environment(settings);
    cs_launch launch;
    assert_ok(cs_launch_detect(&launch));
    return cs_rendezvous_locate(address, &launch);
}

#define STEP SRUN " SLURM_JOB_ID=81 SLURM_STEP_ID=0"
#define ON_MANY_NODES " SLURM_STEP_NUM_NODES=3 SLURM_STEP_NODELIST=rack[2-3]-n[07,09],login"

Test(rendezvous, the_first_variable_that_names_a_place_decides) {
    static const struct {
        const char *settings, *host;
        bool is_local;
    } cases[] = {
        {TORCHRUN " NCCL_COMM_ID=a:5 MASTER_ADDR=b", "a", false},
        {TORCHRUN " NCCL_COMM_ID=[fd00::1]:5", "fd00::1", false},
        {TORCHRUN " NCCL_COMM_ID=localhost:5", "127.0.0.1", true},
        {TORCHRUN " MASTER_ADDR=fd00::1", "fd00::1", false},
        {TORCHRUN " MASTER_ADDR=b LOCAL_WORLD_SIZE=4", "b", false},
        {TORCHRUN " MASTER_ADDR=b LOCAL_WORLD_SIZE=8", "127.0.0.1", true},
        {STEP ON_MANY_NODES, "rack2-n07", false},
        {STEP ON_MANY_NODES " MASTER_ADDR=b", "b", false},
        {STEP " SLURM_STEP_NUM_NODES=1 SLURM_STEP_NODELIST=n1", "127.0.0.1", true},
        {OPEN_MPI " OMPI_COMM_WORLD_LOCAL_SIZE=6 PMIX_NAMESPACE=9", "127.0.0.1", true},
        /* The step's tasks are mpirun's daemons. */
        {STEP ON_MANY_NODES OPEN_MPI " OMPI_COMM_WORLD_LOCAL_SIZE=2 PMIX_NAMESPACE=9", "", false},
        {"PMI_SIZE=2 PMI_RANK=1 MPI_LOCALNRANKS=2", "", true},
    };
    for (size_t i = 0; i < CS_LENGTH(cases); i++) {
        cs_rendezvous_address got;
        assert_ok(locate(&got, cases[i].settings));
        cr_assert(strcmp(got.host, cases[i].host) == 0 && got.is_local == cases[i].is_local, "%s",
                  cases[i].settings);
    }
}

Test(rendezvous, each_step_has_its_own_port_and_key) {
    cs_rendezvous_address first, peer, next;
    assert_ok(locate(&first, STEP ON_MANY_NODES));
    assert_ok(locate(&peer, STEP ON_MANY_NODES " SLURM_PROCID=0 SLURM_LOCALID=0"));
    assert_ok(locate(&next, STEP ON_MANY_NODES " SLURM_STEP_ID=1"));
    cr_assert(first.port >= 20000 && first.port <= 29000);
    cr_assert(first.port == peer.port && strcmp(first.key, peer.key) == 0);
    cr_assert(first.port != next.port && strcmp(first.key, next.key) != 0);
}

Test(rendezvous, a_missing_or_malformed_place_is_refused) {
    static const char *const cases[][2] = {
        {TORCHRUN, "no place to meet"},
        {TORCHRUN " NCCL_COMM_ID=a", "HOST:PORT"},
        {TORCHRUN " NCCL_COMM_ID=:5", "HOST:PORT"},
        {TORCHRUN " NCCL_COMM_ID=a:5x", "HOST:PORT"},
        {TORCHRUN " NCCL_COMM_ID=a:65536", "HOST:PORT"},
    };
    for (size_t i = 0; i < CS_LENGTH(cases); i++)
        assert_fails(locate(&(cs_rendezvous_address){0}, cases[i][0]), CS_INVALID, cases[i][1]);
}

Test(group, a_missing_back_end_is_an_error) {
    set_environment(OPEN_MPI);
    cs_group *group;
    assert_ok(cs_device_probe(CS_CPU, 1));
    assert_fails(cs_device_probe(CS_CPU, 2), CS_UNSUPPORTED, "no mpi back end");
    assert_fails(cs_device_probe(CS_CUDA, 1), CS_UNSUPPORTED, "no cuda back end");
    assert_fails(cs_group_join(&group, CS_CPU, NULL), CS_UNSUPPORTED, "rank 4: this build has no");
    assert_fails(cs_group_join(&group, CS_CUDA, NULL), CS_UNSUPPORTED, "no cuda back end");
    cr_assert_null(group);
}

static cs_group *join_alone(void) {
    set_environment("");
    cs_group *group;
    assert_ok(cs_group_join(&group, CS_CPU, NULL));
    return group;
}

Test(group, a_lone_rank_keeps_its_values_and_its_failure) {
    static uint64_t values[CS_GROUP_SCRATCH_SIZE / 3], original[CS_LENGTH(values)];
    random_fill(&(uint64_t){1}, values, sizeof values);
    memcpy(original, values, sizeof values);
    cs_group *group = join_alone();
    assert_ok(cs_group_sum(group, values, CS_LENGTH(values)));
    assert_ok(cs_group_broadcast(group, values, sizeof values, 0));
    cr_assert(memcmp(values, original, sizeof values) == 0);

    assert_ok(cs_group_agree(group, CS_OK));
    cr_assert_eq(cs_group_agree(group, cs_fail(CS_DAMAGED, "a bad block")), CS_DAMAGED);
    cr_assert_str_eq(cs_last_error(), "a bad block");
    cr_assert_not(cs_group_is_broken(group));
    cs_group_leave(group);
}

Test(group, a_failed_exchange_breaks_it_for_good) {
    cs_group *group = join_alone();
    char text[] = "abcde", received[] = ".....";
    cs_message sends[] = {{0, text, 2}, {0, text + 2, 3}};
    cs_message receives[] = {{0, received + 3, 2}, {0, received, 3}};
    assert_ok(cs_group_start_exchange(group, sends, 2, receives, 2));
    cr_assert_str_eq(received, "cdeab");

    assert_fails(cs_group_start_exchange(group, sends, 1, receives + 1, 1), CS_INVALID,
                 "expects 3");
    cr_assert(cs_group_is_broken(group));
    cs_set_error("something else");
    assert_fails(cs_group_agree(group, CS_OK), CS_INVALID, "expects 3");
    assert_fails(cs_group_start_exchange(group, sends, 2, receives, 2), CS_INVALID, "expects 3");
    assert_fails(cs_group_agree(group, cs_fail(CS_SYSTEM, "disk full")), CS_SYSTEM, "disk full");
    cs_group_leave(group);
}
