#include "ownership.h"

#include "base/json_read.h"
#include "base/memory.h"
#include "curve.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

/* Leaves `*file` NULL if the owner is clear without reading. */
static cs_status open_to_judge(FILE **file, owner *found, const char *path) {
    struct stat facts;
    *file = NULL;
    *found = NOBODY;
    if (stat(path, &facts) != 0)
        return errno == ENOENT || errno == ENOTDIR ? CS_OK : cs_fail_errno("cannot read %s", path);
    if (!S_ISREG(facts.st_mode))
        *found = SOMEONE_ELSE;
    else if (facts.st_size > 0 && !(*file = fopen(path, "re")))
        return cs_fail_errno("cannot read %s", path);
    return CS_OK;
}

static cs_status close_judged(FILE *file, const char *path) {
    cs_status status = ferror(file) ? cs_fail_errno("cannot read %s", path) : CS_OK;
    fclose(file);
    return status;
}

/* A crash can cut a line short anywhere, and a power cut can leave zeros in its place. */
static bool is_blank_or_torn(const cs_text *line) {
    static const char start[] = "{\"step\":";
    return strspn(line->data, " \t\r\n") == line->length || line->data[0] == '\0' ||
           strncmp(line->data, start, CS_MIN(strlen(line->data), strlen(start))) == 0;
}

static bool is_log_line(const cs_text *line, const char *const *keys) {
    cJSON *object;
    if (cs_json_parse_object(&object, line) != CS_OK)
        return is_blank_or_torn(line);
    while (*keys && cs_json_get(object, *keys))
        keys++;
    cJSON_Delete(object);
    return !*keys;
}

cs_status find_log_owner(owner *found, const char *path, const char *const *keys) {
    FILE *file;
    CS_TRY(open_to_judge(&file, found, path));
    if (!file)
        return CS_OK;
    cs_text line = {0};
    for (ssize_t length;
         *found != SOMEONE_ELSE && (length = getline(&line.data, &line.capacity, file)) > 0;) {
        line.length = (size_t)length;
        *found = is_log_line(&line, keys) ? COLOTRAIN : SOMEONE_ELSE;
    }
    free(line.data);
    return close_judged(file, path);
}

cs_status find_picture_owner(owner *found, const char *path) {
    FILE *file;
    CS_TRY(open_to_judge(&file, found, path));
    if (!file)
        return CS_OK;
    char start[512];
    size_t length = fread(start, 1, sizeof start, file);
    *found = memmem(start, length, CURVE_TITLE, strlen(CURVE_TITLE)) ? COLOTRAIN : SOMEONE_ELSE;
    return close_judged(file, path);
}
