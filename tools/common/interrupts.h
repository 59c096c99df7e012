/* Signals that ask a program to end, and that it survives for long enough to clean up. */
#ifndef TOOLS_INTERRUPTS_H
#define TOOLS_INTERRUPTS_H

#include <stdbool.h>

/* From now on SIGINT, SIGTERM and SIGHUP cancel the work. A second signal kills. */
void catch_interrupts(void);
/* The same signals, for a handler that calls note_interrupt. One that is ignored, as under nohup,
 * stays so. */
void handle_interrupts(void (*handler)(int number), int flags);

bool was_interrupted(void);
/* Whether an interrupt cancels the library's work under way, as it does at first. */
void let_interrupts_cancel(bool cancel);
bool should_cancel(void);

/* These two are safe in a signal handler. */
void note_interrupt(int number);
/* Ends the process by the signal that was caught, if there was one. */
void end_if_interrupted(void);

#endif
