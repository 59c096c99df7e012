#include "common/console.h"

#include "base/clock.h"
#include "base/memory.h"
#include "common/processes.h"

#include <signal.h>
#include <stdarg.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#define BAR_DELAY 0.2 /* quicker work shows no bar */
#define BAR_WIDTH 24

static struct {
    bool json, quiet, has_terminal;
    double timeout, last_advance; /* by the watchdog's clock */
    const char *activity;
    uint64_t done;
    double started;
    bool bar_visible;
} console;

/* Problems come from worker threads, so the bar is guarded by the lock of stderr. */
static void erase_bar(void) {
    flockfile(stderr);
    if (console.bar_visible)
        fputs("\r\033[K", stderr);
    console.bar_visible = false;
    funlockfile(stderr);
}

/* How many bytes at the start of `text` are safe to show. */
static size_t plain_length(const char *text) {
    for (const char *at = text;;) {
        while (*at >= ' ' && *at <= '~')
            at++;
        size_t length = cs_utf8_length(at);
        if (length == 0 || cs_is_control(cs_utf8_code(at, length)))
            return (size_t)(at - text);
        at += length;
    }
}

static void put_line(FILE *stream, const char *prefix, const char *text) {
    cs_text line = {0};
    cs_text_add(&line, prefix);
    while (*text) {
        size_t plain = plain_length(text);
        cs_text_append(&line, text, plain);
        text += plain;
        if (*text) {
            cs_text_add(&line, "?");
            text += CS_MAX(cs_utf8_length(text), 1);
        }
    }
    erase_bar();
    fprintf(stream, "%s\n", line.failed ? "out of memory" : line.data);
    cs_text_free(&line);
}

static void redraw_line(const char *text) {
    struct winsize window = {0};
    ioctl(STDERR_FILENO, TIOCGWINSZ, &window);
    flockfile(stderr);
    fprintf(stderr, "\r%.*s\033[K", window.ws_col > 0 ? window.ws_col - 1 : 79, text);
    console.bar_visible = true;
    funlockfile(stderr);
}

static void draw_bar(uint64_t total, double elapsed) {
    double share = (double)console.done / (double)total, rate = (double)console.done / elapsed;
    char bar[BAR_WIDTH + 1] = "";
    memset(bar, '-', BAR_WIDTH);
    memset(bar, '#', (size_t)(share * BAR_WIDTH));
    long left = rate > 0 ? (long)((double)(total - console.done) / rate + 0.5) : 0;
    cs_label line =
        cs_label_printf("%s [%s] %3.0f%% of %s  %s/s  %s left", console.activity, bar, 100 * share,
                        cs_size_label(total).text, cs_size_label((uint64_t)rate).text,
                        rate > 0 ? cs_label_printf("%ld:%02ld", left / 60, left % 60).text : "?");
    redraw_line(line.text);
}

static bool on_progress(void *user, const char *activity, uint64_t done, uint64_t total) {
    (void)user;
    double now = cs_now();
    if (activity != console.activity || done < console.done)
        console.started = now;
    if (activity != console.activity || done != console.done || done == total)
        console.last_advance = watchdog_clock();
    console.activity = activity;
    console.done = done;

    /* The watchdog goes first, since it may know the file. */
    if (watchdog_clock() - console.last_advance > console.timeout + WATCHDOG_GRACE_SECONDS)
        watchdog_give_up(activity);
    if (console.has_terminal && !console.quiet && total > 0 && now - console.started > BAR_DELAY)
        draw_bar(total, now - console.started);
    return !should_cancel();
}

static void on_note(void *user, const char *text) {
    (void)user;
    print_note("%s", text);
}

void console_open(common_arguments *parsed) {
    console.json = parsed->json;
    console.quiet = parsed->quiet;
    console.timeout = parsed->context.timeout;
    console.has_terminal = isatty(STDERR_FILENO);
    parsed->context.note = on_note;
    parsed->context.progress = on_progress;
    signal(SIGXFSZ, SIG_IGN); /* the write then fails with a message */
    watchdog_start(console.timeout);
}

void console_mute(void) {
    console.quiet = true;
    console.json = false;
}

exit_code console_close(exit_code code) {
    erase_bar();
    if (fflush(stdout) != 0 || ferror(stdout)) {
        console.json = false;
        code = conclude(cs_fail_errno("cannot write to standard output"));
    }
    if (code != EXIT_DONE)
        end_if_interrupted();
    return code;
}

void print_as(line_kind kind, const char *format, ...) {
    if (console.quiet && kind != RESULT_LINE)
        return;
    char text[2 * CS_MESSAGE_SIZE];
    va_list values;
    va_start(values, format);
    vsnprintf(text, sizeof text, format, values);
    va_end(values);
    bool is_aside = kind == NOTE_LINE || (kind == NEWS_LINE && console.json);
    put_line(is_aside ? stderr : stdout, kind == NOTE_LINE ? "note: " : "", text);
    if (kind == NEWS_LINE)
        fflush(stdout);
}

void show_status(const char *text, bool worth_logging) {
    console.activity = NULL; /* the library's next report starts a new bar and a new deadline */
    if (console.quiet)
        return;
    if (console.has_terminal)
        redraw_line(text);
    else if (worth_logging)
        put_line(stderr, "", text);
}

void put_mesh_shape(cs_json_writer *json, cs_mesh mesh) {
    cs_json_begin_object(json, "mesh");
    cs_json_put_count(json, "pp", mesh.pp > 0 ? (uint64_t)mesh.pp : 1);
    cs_json_put_count(json, "dp", (uint64_t)mesh.dp);
    cs_json_put_count(json, "ep", mesh.ep > 0 ? (uint64_t)mesh.ep : 1);
    cs_json_put_count(json, "tp", (uint64_t)mesh.tp);
    cs_json_end_object(json);
}

/* The writer has made it UTF-8, and any control but a line's end is inside a string. */
static void put_json(const char *text) {
    for (;;) {
        text += fwrite(text, 1, plain_length(text), stdout);
        if (*text == '\0' || ferror(stdout))
            return;
        size_t length = CS_MAX(cs_utf8_length(text), 1);
        if (*text == '\n')
            putchar('\n');
        else
            printf("\\u%04x", cs_utf8_code(text, length));
        text += length;
    }
}

cs_json_writer begin_json(int line_depth) {
    cs_json_writer json = {.line_depth = line_depth};
    cs_json_begin_object(&json, NULL);
    return json;
}

exit_code print_json(cs_json_writer *json) {
    cs_json_end_object(json);
    bool failed = json->text.failed;
    erase_bar();
    put_json(failed ? "{\"error\": \"out of memory\"}\n" : json->text.data);
    cs_text_free(&json->text);
    return failed ? EXIT_FAILED : EXIT_DONE;
}

exit_code exit_code_for(cs_status status) {
    switch (status) {
    case CS_OK: return EXIT_DONE;
    case CS_DAMAGED:
    case CS_DOES_NOT_FIT: return EXIT_SAID_NO;
    case CS_INVALID: return EXIT_USAGE;
    default: return EXIT_FAILED;
    }
}

void print_error(void) {
    put_line(stderr, cs_label_printf("%s: ", program_name).text, cs_last_error());
}

exit_code conclude(cs_status status) {
    if (status == CS_OK)
        return EXIT_DONE;
    print_error();
    if (console.json) {
        cs_json_writer json = begin_json(1);
        cs_json_put_string(&json, "error", cs_last_error());
        print_json(&json);
    }
    return exit_code_for(status);
}
