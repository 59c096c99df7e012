#include "common/launcher.h"

#include "base/clock.h"
#include "base/memory.h"
#include "common/interrupts.h"
#include "common/stopped.h"
#include "common/watchdog.h"

#include <inttypes.h>
#include <netinet/in.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

/* How long the ranks get to end by themselves, after one has failed or been told to. */
#define GRACE_SECONDS 5.0

/* Names a free port of loopback and a random key in the environment, for the ranks to inherit. The
 * socket keeps the system from giving the port to anyone else. Rank 0 can still listen on it, since
 * both allow its reuse and this one does not listen. */
static cs_status reserve_rendezvous(int *reservation) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t size = sizeof address;
    int fd = *reservation = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd < 0 || setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) != 0 ||
        bind(fd, (struct sockaddr *)&address, size) != 0 ||
        getsockname(fd, (struct sockaddr *)&address, &size) != 0)
        return cs_fail_errno("cannot find a port of 127.0.0.1 for the ranks to meet at");
    uint64_t key[2];
    if (getentropy(key, sizeof key) != 0)
        return cs_fail_errno("cannot draw a key for the ranks to meet with");
    setenv("NCCL_COMM_ID", cs_label_printf("127.0.0.1:%d", ntohs(address.sin_port)).text, true);
    setenv("COLOSHARD_JOB_KEY", cs_label_printf("%016" PRIx64 "%016" PRIx64, key[0], key[1]).text,
           true);
    return CS_OK;
}

/* Returns 0 in the child, which dies with its parent. */
static pid_t start_child(void) {
    fflush(NULL);
    pid_t child = fork();
    if (child == 0)
        prctl(PR_SET_PDEATHSIG, SIGKILL);
    return child;
}

static exit_code exit_code_of(int wait_status) {
    return WIFEXITED(wait_status) && WEXITSTATUS(wait_status) <= EXIT_FAILED
               ? (exit_code)WEXITSTATUS(wait_status)
               : EXIT_FAILED;
}

cs_status probe_gpus(int ranks) {
    struct {
        cs_status status;
        char message[CS_MESSAGE_SIZE];
    } *answer =
        mmap(NULL, sizeof *answer, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (answer == MAP_FAILED)
        return cs_out_of_memory();
    pid_t child = start_child();
    if (child == 0) {
        answer->status = cs_device_probe(CS_CUDA, ranks);
        snprintf(answer->message, sizeof answer->message, "%s", cs_last_error());
        _exit(EXIT_DONE);
    }
    int wait_status;
    cs_status status;
    if (child < 0 || waitpid(child, &wait_status, 0) < 0)
        status = cs_fail_errno("cannot start a process");
    else if (WIFSIGNALED(wait_status))
        status = cs_fail(CS_SYSTEM, "looking for GPUs ended in signal %d", WTERMSIG(wait_status));
    else
        status = cs_fail(answer->status, "%s", answer->message);
    munmap(answer, sizeof *answer);
    return status;
}

static void set_number(const char *name, int value) {
    setenv(name, cs_label_printf("%d", value).text, true);
}

static void signal_all(const pid_t *children, int ranks, int number) {
    for (int rank = 0; rank < ranks; rank++)
        if (children[rank] > 0)
            kill(children[rank], number);
}

/* Collects the children that have ended, and tells whether any is left. */
static bool reap(pid_t *children, int ranks, exit_code *code) {
    bool any_left = false;
    for (int rank = 0; rank < ranks; rank++) {
        int wait_status;
        if (children[rank] > 0 && waitpid(children[rank], &wait_status, WNOHANG) > 0) {
            children[rank] = 0;
            if (WIFSIGNALED(wait_status) && *code == EXIT_DONE && !was_interrupted())
                conclude(cs_fail(CS_SYSTEM, "rank %d was killed by signal %d", rank,
                                 WTERMSIG(wait_status)));
            if (*code == EXIT_DONE)
                *code = exit_code_of(wait_status);
        }
        any_left |= children[rank] > 0;
    }
    return any_left;
}

/* The first rank that is stopped, or -1. */
static int find_stopped(const pid_t *children, int ranks) {
    for (int rank = 0; rank < ranks; rank++)
        if (children[rank] > 0 && is_stopped(children[rank]))
            return rank;
    return -1;
}

/* NCCL cannot tell which rank it waited for in vain, so a stopped one is named here. */
static void mind_stopped(double *all_ran, const pid_t *children, const gpu_job *job,
                         exit_code *code) {
    double now = watchdog_clock();
    if (now - *all_ran < 1 && *code == EXIT_DONE)
        return;
    int rank = find_stopped(children, job->ranks);
    if (rank < 0) {
        *all_ran = now;
    } else if (*code != EXIT_DONE || now - *all_ran > job->timeout + WATCHDOG_GRACE_SECONDS) {
        kill(children[rank], SIGKILL);
        cs_set_error("gave up on rank %d; it is stopped", rank);
        print_error();
        *code = *code == EXIT_DONE ? EXIT_FAILED : *code;
    }
}

static exit_code supervise(pid_t *children, const gpu_job *job, exit_code code) {
    double deadline = 0, all_ran = watchdog_clock();
    bool asked_to_stop = false;
    job->catch_signals();
    while (reap(children, job->ranks, &code)) {
        mind_stopped(&all_ran, children, job, &code);
        if (job->stop_signal && was_interrupted() && !asked_to_stop) {
            asked_to_stop = true;
            signal_all(children, job->ranks, job->stop_signal);
        }
        if (deadline == 0 && (code != EXIT_DONE || (was_interrupted() && !job->stop_signal))) {
            deadline = cs_now() + GRACE_SECONDS;
            signal_all(children, job->ranks, SIGTERM);
        }
        if (deadline > 0 && cs_now() > deadline)
            signal_all(children, job->ranks, SIGKILL);
        nanosleep(&(struct timespec){.tv_nsec = 10000000}, NULL);
    }
    return code;
}

static exit_code run_ranks(const gpu_job *job) {
    int ranks = job->ranks;
    pid_t *children;
    cs_status status = CS_NEW(children, ranks);
    if (status != CS_OK)
        return conclude(status);
    set_number("WORLD_SIZE", ranks);

    exit_code code = EXIT_DONE;
    for (int rank = 0; rank < ranks && code == EXIT_DONE; rank++) {
        children[rank] = start_child();
        if (children[rank] == 0) {
            watchdog_start(job->timeout);
            set_number("RANK", rank);
            set_number("LOCAL_RANK", rank);
            _exit((int)console_close(job->rank_main(job->data)));
        }
        if (children[rank] < 0)
            code = conclude(cs_fail_errno("cannot start rank %d", rank));
    }
    code = supervise(children, job, code);
    free(children);
    return code;
}

exit_code launch_gpu_ranks(const gpu_job *job) {
    int reservation = -1;
    cs_status status = probe_gpus(job->ranks);
    if (status == CS_OK)
        status = reserve_rendezvous(&reservation);
    exit_code code = status == CS_OK ? run_ranks(job) : conclude(status);
    if (reservation >= 0)
        close(reservation);
    return code;
}
