#include "base/status.h"

#include <assert.h>
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

cs_option_namer *cs_current_option_namer;

const char *cs_name_options(char named[CS_MESSAGE_SIZE], const char *text) {
    size_t length = 0;
    for (bool is_quoted = false; *text;) {
        char name[64] = {*text}, field[48];
        int mark = 0; /* the length of the {field} that starts here */
        if (*text != '{' || sscanf(text, "{%47[a-z_]}%n", field, &mark) != 1 || mark == 0)
            is_quoted ^= *text == '`';
        else if (cs_current_option_namer)
            cs_current_option_namer(name, sizeof name, field);
        else
            snprintf(name, sizeof name, is_quoted ? "%s" : "`%s`", field);
        size_t size = mark ? strcspn(name, "%") : 1;
        assert(length + size < CS_MESSAGE_SIZE);
        memcpy(named + length, name, size);
        length += size;
        text += mark ? mark : 1;
    }
    named[length] = '\0';
    return named;
}

/* Composed apart, because `cause` and the arguments may point into the last error. */
CS_PRINTF(2, 0) static void compose(const char *cause, const char *format, va_list arguments) {
    char message[CS_MESSAGE_SIZE];
    vsnprintf(message, sizeof message, CS_NAME_OPTIONS(format), arguments);
    size_t length = strlen(message);
    if (cause)
        snprintf(message + length, sizeof message - length, ": %s", cause);
    cs_set_last_error(message);
}

void cs_set_error(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    compose(NULL, format, arguments);
    va_end(arguments);
}

void cs_set_errno_error(const char *format, ...) {
    char buffer[128];
    const char *cause = strerror_r(errno, buffer, sizeof buffer);
    va_list arguments;
    va_start(arguments, format);
    compose(cause, format, arguments);
    va_end(arguments);
}

void cs_prefix_error(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    compose(cs_last_error(), format, arguments);
    va_end(arguments);
}

bool cs_errno_is_unsupported(void) {
    return errno == EINVAL || errno == ENOSYS || errno == EOPNOTSUPP;
}

cs_status cs_tolerate(cs_problems *problems, cs_status status) {
    if (!problems || status != CS_DAMAGED)
        return status;
    pthread_mutex_lock(&problems->lock);
    problems->count++;
    if (problems->report)
        problems->report(problems->user, cs_last_error());
    pthread_mutex_unlock(&problems->lock);
    return CS_OK;
}
