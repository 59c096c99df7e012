/* Scalars for TensorBoard. Its event file is a series of TFRecords, each holding an Event of
 * tensorflow/core/util/event.proto.
 *
 * A TensorBoard that is watching the run never reads a byte twice. So a resume does not remove the
 * events of the steps that it takes again, but appends a restart, at which readers drop them. */
#include "history.h"

#include "base/crc32c.h"

#include <errno.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

/* ---- Protocol buffers. Like the checkpoints' code, this takes the machine for little-endian ----
 */

/* A field starts with its number and its wire type. */
enum { VARINT = 0, FIXED64 = 1, BYTES = 2, FIXED32 = 5 };
enum {
    EVENT_WALL_TIME = 1 << 3 | FIXED64,
    EVENT_STEP = 2 << 3 | VARINT,
    EVENT_FILE_VERSION = 3 << 3 | BYTES,
    EVENT_SUMMARY = 5 << 3 | BYTES,
    EVENT_SESSION_LOG = 7 << 3 | BYTES,
    SUMMARY_VALUE = 1 << 3 | BYTES,
    VALUE_TAG = 1 << 3 | BYTES,
    VALUE_SIMPLE = 2 << 3 | FIXED32,
    SESSION_STATUS = 1 << 3 | VARINT,
};
#define SESSION_START 1
#define FILE_VERSION "brain.Event:2" /* from which readers heed restarts */
#define MOST_EVENT_BYTES 1024

static void put_varint(cs_text *message, uint64_t value) {
    do {
        uint8_t byte = (uint8_t)((value & 0x7f) | (value > 0x7f ? 0x80 : 0));
        cs_text_append(message, &byte, 1);
    } while (value >>= 7);
}

static void put_field(cs_text *message, unsigned field, const void *data, size_t size) {
    put_varint(message, field);
    if ((field & 7) == BYTES)
        put_varint(message, size);
    cs_text_append(message, data, size);
}

/* Of an event that append_event wrote: the step follows the wall time. */
static int64_t step_of(const uint8_t *event, size_t size) {
    uint64_t step = 0;
    for (size_t at = 2 + sizeof(double), shift = 0; at < size && shift < 63; at++, shift += 7) {
        step |= (uint64_t)(event[at] & 0x7f) << shift;
        if (event[at] < 0x80)
            break;
    }
    return (int64_t)step;
}

/* ---- TFRecords: a length of 8 bytes and then the data, each followed by its checksum ---- */

static uint32_t masked_crc(const void *data, size_t size) {
    uint32_t crc = cs_crc32c(data, size);
    return (crc >> 15 | crc << 17) + 0xa282ead8;
}

static void put_checked(cs_text *record, const void *data, size_t size) {
    uint32_t crc = masked_crc(data, size);
    cs_text_append(record, data, size);
    cs_text_append(record, &crc, sizeof crc);
}

static bool read_checked(void *data, size_t size, FILE *file) {
    uint32_t crc;
    return fread(data, 1, size, file) == size && fread(&crc, sizeof crc, 1, file) == 1 &&
           crc == masked_crc(data, size);
}

static cs_status append_event(const char *path, int64_t step, unsigned field, cs_str content) {
    struct timespec now;
    timespec_get(&now, TIME_UTC);
    double wall_time = (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
    CS_SCOPED(cs_text) event = {0};
    put_field(&event, EVENT_WALL_TIME, &wall_time, sizeof wall_time);
    put_varint(&event, EVENT_STEP);
    put_varint(&event, (uint64_t)step);
    put_field(&event, field, content.data, content.length);
    CS_TRY(cs_text_status(&event));
    CS_SCOPED(cs_text) record = {0};
    uint64_t length = event.length;
    put_checked(&record, &length, sizeof length);
    put_checked(&record, event.data, event.length);
    return append_to_file(path, &record);
}

/* Readers drop the events that they have of this step and of later ones. */
static cs_status append_restart(const char *path, int64_t step) {
    static const char session_log[] = {SESSION_STATUS, SESSION_START};
    return append_event(path, step, EVENT_SESSION_LOG, (cs_str){session_log, sizeof session_log});
}

/* Cuts off a record that a crash has torn, since readers would get no further. `*last_step` is that
 * of the last whole event, or -1. */
static cs_status drop_torn_end(int64_t *last_step, const char *path) {
    *last_step = -1;
    FILE *file = fopen(path, "r+e");
    if (!file)
        return errno == ENOENT ? CS_OK : cs_fail_errno("cannot write %s", path);
    uint8_t event[MOST_EVENT_BYTES];
    off_t end = 0;
    for (uint64_t size; read_checked(&size, sizeof size, file) && size <= sizeof event &&
                        read_checked(event, size, file);
         end = ftello(file))
        *last_step = step_of(event, size);
    cs_status status = ferror(file) || (ftello(file) > end && ftruncate(fileno(file), end) != 0)
                           ? cs_fail_errno("cannot repair %s", path)
                           : CS_OK;
    fclose(file);
    return status;
}

cs_status events_open(const char *run, int64_t steps_done) {
    run_path folder = in_folder(run, EVENTS_FOLDER), file = in_folder(run, EVENTS_FILE);
    if (mkdir(folder.text, ACCESSPERMS) != 0 && errno != EEXIST)
        return cs_fail_errno("cannot create %s", folder.text);
    int64_t last_step;
    CS_TRY(drop_torn_end(&last_step, file.text));
    if (last_step >= 0)
        return last_step > steps_done ? append_restart(file.text, steps_done + 1) : CS_OK;
    CS_TRY(append_event(file.text, 0, EVENT_FILE_VERSION,
                        (cs_str){FILE_VERSION, strlen(FILE_VERSION)}));
    return append_restart(file.text, 0); /* TensorBoard takes the first for the run's start */
}

cs_status events_add(const char *run, int64_t step, const scalar *scalars) {
    CS_SCOPED(cs_text) summary = {0};
    for (; scalars->tag; scalars++) {
        CS_SCOPED(cs_text) value = {0};
        float number = (float)scalars->value;
        put_field(&value, VALUE_TAG, scalars->tag, strlen(scalars->tag));
        put_field(&value, VALUE_SIMPLE, &number, sizeof number);
        CS_TRY(cs_text_status(&value));
        put_field(&summary, SUMMARY_VALUE, value.data, value.length);
    }
    CS_TRY(cs_text_status(&summary));
    return append_event(in_folder(run, EVENTS_FILE).text, step, EVENT_SUMMARY, cs_str_of(&summary));
}
