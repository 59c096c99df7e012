#include "common/processes.h"

#include "base/memory.h"

#include <signal.h>
#include <stdatomic.h>

static atomic_int caught_signal;
static atomic_bool interrupts_cancel = true;

void note_interrupt(int number) {
    caught_signal = number;
}

void handle_interrupts(void (*handler)(int number), int flags) {
    const int signals[] = {SIGINT, SIGTERM, SIGHUP};
    for (size_t i = 0; i < CS_LENGTH(signals); i++) {
        struct sigaction old, action = {.sa_handler = handler, .sa_flags = flags | SA_RESTART};
        if (sigaction(signals[i], NULL, &old) == 0 && old.sa_handler != SIG_IGN)
            sigaction(signals[i], &action, NULL);
    }
}

void catch_interrupts(void) {
    handle_interrupts(note_interrupt, (int)SA_RESETHAND);
}

bool was_interrupted(void) {
    return caught_signal != 0;
}

void let_interrupts_cancel(bool cancel) {
    interrupts_cancel = cancel;
}

bool should_cancel(void) {
    return interrupts_cancel && was_interrupted();
}

void end_if_interrupted(void) {
    int number = caught_signal;
    if (number) {
        signal(number, SIG_DFL);
        raise(number);
    }
}
