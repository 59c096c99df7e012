#include "stop.h"

#include "base/clock.h"
#include "common/interrupts.h"

#include <signal.h>
#include <stdatomic.h>

/* Signals this close together are one request: timeout(1) signals its child, then the group. */
#define ECHO_SECONDS 0.1

static cs_trainer *_Atomic listener;
static atomic_int requests_under_way;
static _Atomic double first_request; /* when */

/* What the first signal does, on whichever thread. */
static void request_stop(int signal_number) {
    if (!was_interrupted()) {
        first_request = cs_now();
        note_interrupt(signal_number);
    }
    requests_under_way++;
    cs_trainer *trainer = listener;
    if (trainer)
        cs_trainer_request_stop(trainer);
    requests_under_way--;
}

static void stop_or_die(int signal_number) {
    if (was_interrupted() && cs_now() - first_request > ECHO_SECONDS) {
        note_interrupt(signal_number);
        end_if_interrupted();
    }
    request_stop(signal_number);
}

static void install(void (*handler)(int)) {
    handle_interrupts(handler, 0);
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = handler, .sa_flags = SA_RESTART}, NULL);
}

void catch_stop_signals(void) {
    install(stop_or_die);
}

void catch_stop_signals_as_child(void) {
    install(request_stop);
}

void send_stops_to(cs_trainer *trainer) {
    let_interrupts_cancel(false);
    listener = trainer;
    while (requests_under_way > 0) /* another thread may still hold the old trainer */
        sched_yield();
    if (trainer && was_interrupted())
        cs_trainer_request_stop(trainer);
}
