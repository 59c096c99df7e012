#include "common/processes.h"

#include "base/memory.h"

#include <signal.h>
#include <stdalign.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

/* The memory that parent and child share. */
static struct shared_memory {
    atomic_uint announcements;
    cs_label activity;
    bool has_returned;
    cs_status status;
    char message[CS_MESSAGE_SIZE];
    alignas(max_align_t) char data[];
} * shared;

void announce(const char *format, ...) {
    va_list values;
    va_start(values, format);
    vsnprintf(shared->activity.text, sizeof shared->activity.text, format, values);
    va_end(values);
    shared->announcements++;
}

pid_t start_child(void) {
    fflush(NULL);
    pid_t child = fork();
    if (child == 0)
        prctl(PR_SET_PDEATHSIG, SIGKILL);
    return child;
}

static _Noreturn void be_child(cs_status (*work)(void *data)) {
    dup2(STDERR_FILENO, STDOUT_FILENO); /* NCCL logs to stdout, where it would spoil the JSON */
    console_mute();
    shared->status = work(shared->data);
    snprintf(shared->message, sizeof shared->message, "%s", cs_last_error());
    shared->has_returned = true;
    fflush(stdout);
    _exit(EXIT_DONE);
}

static cs_status await_child(pid_t child, double timeout) {
    if (child < 0)
        return cs_fail_errno("cannot start a process");
    int wait_status = 0;
    unsigned heard = 0;
    for (double since = watchdog_clock(); waitpid(child, &wait_status, WNOHANG) == 0;) {
        if (shared->announcements != heard) {
            heard = shared->announcements;
            since = watchdog_clock();
        }
        if (watchdog_clock() - since > timeout + WATCHDOG_GRACE_SECONDS) {
            kill(child, SIGKILL); /* and no wait, since a process in a hung driver cannot end */
            return cs_fail(CS_TIMED_OUT, "timed out after %g s while %s", timeout,
                           shared->activity.text);
        }
        nanosleep(&(struct timespec){.tv_nsec = 2000000}, NULL);
    }
    if (shared->has_returned)
        return cs_fail(shared->status, "%s", shared->message);
    if (WIFSIGNALED(wait_status))
        return cs_fail(CS_SYSTEM, "the process died of signal %d (%s) while %s",
                       WTERMSIG(wait_status), strsignal(WTERMSIG(wait_status)),
                       shared->activity.text);
    return cs_fail(CS_SYSTEM, "the process exited with code %d while %s", WEXITSTATUS(wait_status),
                   shared->activity.text);
}

cs_status run_isolated(cs_status (*work)(void *data), void *data, size_t size, double timeout) {
    size_t whole = sizeof *shared + size;
    void *memory = mmap(NULL, whole, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED)
        return cs_out_of_memory();
    struct shared_memory *outer = shared; /* isolated work may isolate more */
    shared = memory;
    memcpy(shared->data, data, size);
    announce("starting");
    pid_t child = start_child();
    if (child == 0)
        be_child(work);
    cs_status status = await_child(child, timeout);
    memcpy(data, shared->data, size);
    munmap(memory, whole);
    shared = outer;
    return status;
}

static cs_status count_gpus(void *ranks) {
    announce("looking for GPUs");
    return cs_device_probe(CS_CUDA, *(int *)ranks);
}

cs_status probe_gpus(int ranks, double timeout) {
    return run_isolated(count_gpus, &ranks, sizeof ranks, timeout);
}
