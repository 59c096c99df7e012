/* Everything that reaches the user: results on stdout; progress, notes and errors on stderr. */
#ifndef TOOLS_CONSOLE_H
#define TOOLS_CONSOLE_H

#include "base/json_write.h"
#include "common/options.h"

typedef enum { EXIT_DONE, EXIT_SAID_NO, EXIT_USAGE, EXIT_FAILED } exit_code;

/* Each program defines it. */
extern const char program_name[];

/* Connects the arguments' context to the terminal, and starts the watchdog. */
void console_open(common_arguments *parsed);
/* For the ranks that leave the talking to rank 0. */
void console_mute(void);
/* Flushes the results. After a caught signal, ends the process by that signal. */
exit_code console_close(exit_code code);

/* Prints a line. Control characters, as a file's names may hold, come out as '?'. Results go to
 * stdout, and notes to stderr. News comes at once, in the course of long work: on stdout, or on
 * stderr with --json. --quiet leaves only the results. */
typedef enum { RESULT_LINE, NOTE_LINE, NEWS_LINE } line_kind;
void print_as(line_kind kind, const char *format, ...) CS_PRINTF(2, 3);
#define print_line(...) print_as(RESULT_LINE, __VA_ARGS__)
#define print_note(...) print_as(NOTE_LINE, __VA_ARGS__)
#define print_news(...) print_as(NEWS_LINE, __VA_ARGS__)
/* Redraws the line of progress on a terminal. Elsewhere, prints it if it is worth logging.
 * Muted ranks call it too, since it tells the watch on --timeout that the work goes on. */
void show_status(const char *text, bool worth_logging);

void put_mesh_shape(cs_json_writer *json, cs_mesh mesh);
/* A document is one object. print_json ends it, prints it, and frees it. */
cs_json_writer begin_json(int line_depth);
exit_code print_json(cs_json_writer *json);

exit_code exit_code_for(cs_status status);
/* Prints cs_last_error(), on stderr only. */
void print_error(void);
/* Prints cs_last_error() unless `status` is CS_OK, and gives the exit code that goes with it. */
exit_code conclude(cs_status status);
/* CS_TRY, for a function that gives an exit code. */
#define TRY_OR_CONCLUDE(call)                                                                      \
    do {                                                                                           \
        cs_status concluded = (call);                                                              \
        if (concluded != CS_OK)                                                                    \
            return conclude(concluded);                                                            \
    } while (0)

#endif
