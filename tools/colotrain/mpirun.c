#include "mpirun.h"

#include "base/memory.h"
#include "common/interrupts.h"
#include "common/stopped.h"
#include "common/watchdog.h"
#include "lifeline.h"
#include "stop.h"
#include "storage/path.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define SIGNAL_EXIT_BASE 128
#define MOST_LOG_BYTES 16384
#define LOOKS_IN_A_TIMEOUT 8

/* Open MPI's settings for ranks on one machine. The user's environment overrides them. */
static void set_defaults(void) {
    static const char *const settings[][2] = {
        {"OMPI_MCA_mpi_yield_when_idle", "1"},
        {"OMPI_MCA_plm", "isolated"},                /* needs no ssh */
        {"OMPI_MCA_pml", "ob1"},                     /* probes no network cards */
        {"OMPI_MCA_odls_base_sigkill_timeout", "0"}, /* once one rank fails, the rest are done */
    };
    for (size_t i = 0; i < CS_LENGTH(settings); i++)
        setenv(settings[i][0], settings[i][1], false);
}

/* Returns an errno. mpirun keeps the signals blocked, so that it is deaf to one that is sent to the
 * whole group, and unblocks them for the ranks. */
static int spawn(pid_t *child, const char **command, int log) {
    sigset_t blocked;
    sigemptyset(&blocked);
    const int signals[] = {SIGINT, SIGTERM, SIGHUP, SIGUSR1};
    for (size_t i = 0; i < CS_LENGTH(signals); i++)
        sigaddset(&blocked, signals[i]);
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &blocked);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);

    posix_spawn_file_actions_t files;
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    posix_spawn_file_actions_adddup2(&files, log, STDOUT_FILENO);
    posix_spawn_file_actions_adddup2(&files, log, STDERR_FILENO);
    int error = posix_spawnp(child, command[0], &files, &attributes, (char **)command, environ);
    posix_spawn_file_actions_destroy(&files);
    posix_spawnattr_destroy(&attributes);
    return error;
}

static cs_status start_mpirun(pid_t *child, int ranks, char *const *words, int log) {
    cs_path self;
    CS_TRY(cs_path_resolve(&self, "/proc/self/exe"));
    cs_label count = cs_label_printf("%d", ranks), host = cs_label_printf("localhost:%d", ranks);
    const char *head[] = {"mpirun",
                          "--allow-run-as-root",
                          "--oversubscribe",
                          "--bind-to",
                          "none",
                          "--host",
                          host.text,
                          "-np",
                          count.text,
                          self.text};
    size_t word_count = 0;
    while (words[word_count])
        word_count++;
    const char **command;
    CS_TRY(CS_NEW(command, CS_LENGTH(head) + word_count + 1));
    memcpy(command, head, sizeof head);
    memcpy(command + CS_LENGTH(head), words, word_count * sizeof *words);
    set_defaults();
    int error = spawn(child, command, log);
    free(command);
    if (error == ENOENT)
        return cs_fail(CS_UNSUPPORTED,
                       "%d CPU ranks need mpirun, which is not on PATH; install Open MPI "
                       "(openmpi-bin), or use --mesh 1",
                       ranks);
    errno = error;
    return error ? cs_fail_errno("cannot start mpirun") : CS_OK;
}

typedef struct {
    double timeout, next_look;
    pid_t suspect;
    double suspected_since;
} lookout;

/* The ranks give up on one that is stopped, but only while they are there to wait for it. */
static cs_status check_not_stopped(lookout *self, pid_t mpirun) {
    double now = watchdog_clock();
    if (now <= self->next_look)
        return CS_OK;
    self->next_look = now + self->timeout / LOOKS_IN_A_TIMEOUT;
    stopped_rank found =
        is_stopped(mpirun) ? (stopped_rank){.pid = mpirun} : find_stopped_rank(mpirun);
    if (found.pid != self->suspect)
        self->suspected_since = now;
    self->suspect = found.pid;
    if (!found.pid || now - self->suspected_since < self->timeout + WATCHDOG_GRACE_SECONDS)
        return CS_OK;
    kill(found.pid, SIGKILL);
    return cs_fail(CS_TIMED_OUT, "timed out after %g s waiting for %s; it is stopped",
                   self->timeout,
                   found.pid == mpirun ? "mpirun" : cs_label_printf("rank %d", found.rank).text);
}

static cs_status supervise(int *wait_status, pid_t child, lifeline *line, double timeout) {
    pid_t ended;
    lookout look = {.timeout = timeout};
    for (bool asked = false; (ended = waitpid(child, wait_status, WNOHANG)) == 0;) {
        if (was_interrupted() && !asked) {
            lifeline_ask_to_stop(line);
            asked = true;
        }
        lifeline_serve(line);
        CS_TRY(check_not_stopped(&look, child));
    }
    return ended < 0 ? cs_fail_errno("cannot wait for mpirun") : CS_OK;
}

/* For a failure that no rank has explained. Only here does the user see what mpirun printed. */
static cs_status explain(int wait_status, int log) {
    if (WIFSIGNALED(wait_status))
        return cs_fail(CS_SYSTEM, "mpirun was killed by signal %d", WTERMSIG(wait_status));
    char text[MOST_LOG_BYTES];
    ssize_t length = pread(log, text, sizeof text - 1, 0);
    text[CS_MAX(length, 0)] = '\0';

    static const char obituary[] = "noticed that process rank ";
    const char *found = strstr(text, obituary);
    int code = WEXITSTATUS(wait_status), number = code - SIGNAL_EXIT_BASE;
    if (found && number > 0)
        return cs_fail(CS_SYSTEM, "rank %ld was killed by signal %d%s",
                       strtol(found + strlen(obituary), NULL, 10), number,
                       number == SIGKILL ? ", as happens when memory runs out" : "");
    fputs(text, stderr);
    return cs_fail(CS_SYSTEM, "mpirun failed with exit code %d", code);
}

static exit_code run_mpirun(lifeline *line, int ranks, char *const *words, int log,
                            double timeout) {
    pid_t child;
    int wait_status;
    cs_status status = start_mpirun(&child, ranks, words, log);
    if (status != CS_OK || (status = supervise(&wait_status, child, line, timeout)) != CS_OK)
        return conclude(status);
    exit_code code = lifeline_failure(line);
    if (code != EXIT_DONE || wait_status == 0)
        return code;
    /* The console ends a rank so, with a message, if its storage hangs or its stdout fails. */
    if (WIFEXITED(wait_status) && WEXITSTATUS(wait_status) == EXIT_FAILED)
        return EXIT_FAILED;
    return conclude(explain(wait_status, log));
}

exit_code launch_cpu_ranks(int ranks, char *const *words, double timeout) {
    cs_status status = cs_device_probe(CS_CPU, ranks);
    if (status != CS_OK)
        return conclude(status);
    int log = memfd_create("mpirun", MFD_CLOEXEC);
    if (log < 0)
        return conclude(cs_fail_errno("cannot make a place for mpirun's messages"));
    catch_stop_signals();
    lifeline line;
    status = lifeline_open(&line);
    exit_code code =
        status == CS_OK ? run_mpirun(&line, ranks, words, log, timeout) : conclude(status);
    lifeline_close(&line);
    close(log);
    return code;
}
