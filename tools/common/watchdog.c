#include "common/watchdog.h"

#include "base/clock.h"
#include "base/memory.h"
#include "common/stopped.h"
#include "ranks/comm/group.h"
#include "storage/stall.h"

#include <poll.h>
#include <signal.h>
#include <stdatomic.h>
#include <unistd.h>

#define TICK_SECONDS 0.25
#define LAST_WORDS_SECONDS 5
/* Starting MPI or a GPU shows no progress, and can take longer than a short --timeout. */
#define LEAST_MEETING_SECONDS 30.0

static struct {
    double timeout;
    clockid_t main_thread; /* its processor time */
    _Atomic double now;
    _Atomic double meeting_since, meeting_limit;
    _Atomic(const char *) meeting; /* "join" or "leave", while the main thread is at it */
} watch;

double watchdog_clock(void) {
    return watch.now;
}

static _Noreturn void end_process(void) {
    alarm(LAST_WORDS_SECONDS); /* the output may be on the storage that hangs */
    cs_launch launch;
    if (cs_launch_detect(&launch) == CS_OK && launch.size > 1)
        cs_prefix_error("rank %d", launch.rank);
    conclude(CS_TIMED_OUT);
    fflush(stdout);
    _exit(EXIT_FAILED);
}

_Noreturn void watchdog_give_up(const char *activity) {
    cs_set_error("%s: no progress for %g s; check the storage, or raise --timeout", activity,
                 watch.timeout);
    end_process();
}

static void check_meeting(const char *meeting, double waited) {
    if (waited < watch.timeout)
        return;
    stopped_rank late = find_stopped_rank(getppid());
    if (late.pid)
        cs_set_error("timed out after %g s waiting for rank %d to %s; it is stopped", watch.timeout,
                     late.rank, meeting);
    else if (waited >= watch.meeting_limit)
        cs_set_error("timed out after %.0f s waiting for the other ranks to %s", waited, meeting);
    else
        return;
    end_process();
}

/* A pager may take as long as it likes. */
static bool waits_for_reader(void) {
    struct pollfd outputs[] = {{STDOUT_FILENO, POLLOUT, 0}, {STDERR_FILENO, POLLOUT, 0}};
    return poll(outputs, CS_LENGTH(outputs), 0) < (int)CS_LENGTH(outputs);
}

/* The main thread either works, or polls against a deadline. Whatever else it waits for, on
 * whichever thread, its processor time stands still. */
static bool main_thread_has_run(struct timespec *last) {
    struct timespec before = *last;
    return clock_gettime(watch.main_thread, last) != 0 || last->tv_sec != before.tv_sec ||
           last->tv_nsec != before.tv_nsec;
}

static void *keep_watch(void *unused) {
    struct timespec used = {0}, tick = cs_timespec(TICK_SECONDS);
    for (double last_run = watch.now;;) {
        nanosleep(&tick, NULL);
        double now = watch.now + TICK_SECONDS;
        watch.now = now;
        if (cs_stall_check(TICK_SECONDS, watch.timeout) != CS_OK)
            watchdog_give_up(cs_last_error());
        const char *meeting = watch.meeting;
        if (meeting)
            check_meeting(meeting, now - watch.meeting_since);
        if (meeting || main_thread_has_run(&used) || waits_for_reader())
            last_run = now;
        if (now - last_run > watch.timeout + WATCHDOG_GRACE_SECONDS)
            watchdog_give_up("waiting for the system");
    }
    return unused;
}

/* The thread leaves every signal to the others. Without it, the work can still be done. */
void watchdog_start(double timeout) {
    watch.timeout = timeout;
    pthread_getcpuclockid(pthread_self(), &watch.main_thread);
    cs_stall_watch();
    sigset_t all, before;
    sigfillset(&all);
    sigdelset(&all, SIGALRM);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    if (pthread_create(&thread, NULL, keep_watch, NULL) == 0)
        pthread_detach(thread);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static void set_meeting(const char *meeting, double limit) {
    watch.meeting_limit = limit;
    watch.meeting_since = watch.now;
    watch.meeting = meeting;
}

cs_status join_ranks(cs_group **group, cs_device_kind kind, const cs_context *context) {
    /* The rendezvous of GPU ranks begins once the GPU has started, and has a deadline of its own,
     * at which it names the late ranks. */
    set_meeting("join", LEAST_MEETING_SECONDS + (kind == CS_CUDA ? watch.timeout : 0));
    cs_status status = cs_group_join(group, kind, context);
    set_meeting(NULL, 0);
    return status;
}

/* Leaving cannot fail, so a rank that is lost by now has to be found first. */
exit_code leave_ranks(cs_group *group, exit_code code) {
    fflush(stdout); /* before a launcher sees any rank end */
    if (!cs_group_is_broken(group) && cs_group_agree(group, CS_OK) != CS_OK) {
        print_error();
        code = EXIT_FAILED;
    }
    set_meeting("leave", LEAST_MEETING_SECONDS);
    cs_group_leave(group);
    set_meeting(NULL, 0);
    return code;
}
