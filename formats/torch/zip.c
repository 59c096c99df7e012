#include "torch/zip.h"

#include "base/input_limits.h"
#include "base/memory.h"

#include <string.h>

/* The fixed sizes of the records. */
enum { LOCAL = 30, ENTRY = 46, END = 22, LOCATOR = 20, END64 = 56 };

#define MAX_COMMENT 65535

static uint64_t field(const char *record, size_t offset, size_t size) {
    uint64_t number = 0;
    memcpy(&number, record + offset, size);
    return number;
}

static cs_status damaged(const char *part) {
    return cs_fail(CS_DAMAGED, "the zip archive's %s is damaged; copy or download it again", part);
}

static bool is_within(const cs_zip *zip, uint64_t offset, uint64_t size) {
    return offset <= zip->size && size <= zip->size - offset;
}

static cs_status read_record(char *record, const cs_zip *zip, uint64_t offset, size_t size,
                             const char *signature, const char *part) {
    if (!is_within(zip, offset, size))
        return damaged(part);
    CS_TRY(cs_file_read(zip->file, zip->begin + offset, record, size));
    return memcmp(record, signature, 4) == 0 ? CS_OK : damaged(part);
}

typedef struct {
    uint64_t count, size, offset;
} directory;

/* Looks for the end record in the archive's last `length` bytes. */
static cs_status search_tail(directory *found, const cs_zip *zip, size_t length) {
    CS_SCOPED(cs_text) buffer = {0};
    CS_TRY(cs_text_allocate(&buffer, length));
    char *tail = buffer.data;
    CS_TRY(cs_file_read(zip->file, zip->begin + zip->size - length, tail, length));
    for (size_t comment = 0; comment + END <= length; comment++) {
        const char *end = tail + length - comment - END;
        if (memcmp(end, "PK\x05\x06", 4) != 0 || field(end, 20, 2) != comment)
            continue;
        *found = (directory){field(end, 10, 2), field(end, 12, 4), field(end, 16, 4)};
        if (end - tail < LOCATOR || memcmp(end - LOCATOR, "PK\x06\x07", 4) != 0)
            return CS_OK;
        char end64[END64];
        CS_TRY(read_record(end64, zip, field(end - LOCATOR, 8, 8), END64, "PK\x06\x06", "end"));
        *found = (directory){field(end64, 32, 8), field(end64, 40, 8), field(end64, 48, 8)};
        return CS_OK;
    }
    return cs_fail(CS_DAMAGED,
                   "truncated: the zip archive has no directory at its end; copy or download it "
                   "again");
}

/* The ZIP64 field holds, in order, those of the numbers that overflowed. */
static void widen(uint64_t numbers[3], const char *extra, size_t length) {
    for (size_t at = 0, next; at + 4 <= length; at = next) {
        next = at + 4 + field(extra, at + 2, 2);
        if (field(extra, at, 2) != 1 || next > length)
            continue;
        at += 4;
        for (int i = 0; i < 3 && at + 8 <= next; i++) {
            if (numbers[i] == UINT32_MAX) {
                numbers[i] = field(extra, at, 8);
                at += 8;
            }
        }
    }
}

static cs_status read_entries(cs_zip *zip, const char *entry, directory found) {
    CS_TRY(CS_NEW(zip->members, found.count));
    for (size_t left = found.size; zip->count < found.count;) {
        if (left < ENTRY || memcmp(entry, "PK\x01\x02", 4) != 0)
            return damaged("directory");
        size_t name = field(entry, 28, 2), extra = field(entry, 30, 2);
        size_t length = ENTRY + name + extra + field(entry, 32, 2);
        if (length > left)
            return damaged("directory");
        uint64_t numbers[3] = {field(entry, 24, 4), field(entry, 20, 4), field(entry, 42, 4)};
        widen(numbers, entry + ENTRY + name, extra);
        bool is_encrypted = field(entry, 8, 2) & 1, is_compressed = field(entry, 10, 2) != 0;
        cs_zip_member *member = &zip->members[zip->count++];
        *member = (cs_zip_member){.name = strndup(entry + ENTRY, name),
                                  .header = numbers[2],
                                  .size = numbers[0],
                                  .crc = (uint32_t)field(entry, 16, 4),
                                  .is_stored = !is_encrypted && !is_compressed};
        if (!member->name)
            return cs_out_of_memory();
        entry += length;
        left -= length;
    }
    return CS_OK;
}

cs_status cs_zip_open(cs_zip *zip, cs_file *file, uint64_t begin, uint64_t size) {
    *zip = (cs_zip){.file = file, .begin = begin, .size = size};
    directory found;
    if (search_tail(&found, zip, CS_MIN(size, LOCATOR + END)) != CS_OK) /* it may have a comment */
        CS_TRY(search_tail(&found, zip, CS_MIN(size, LOCATOR + END + MAX_COMMENT)));
    if (is_within(zip, found.offset, found.size) && found.size > CS_MAX_HEADER)
        return cs_fail(CS_DAMAGED, CS_PAST_LIMIT("bytes of zip directory", CS_MAX_HEADER));
    if (!is_within(zip, found.offset, found.size) || found.count > found.size / ENTRY)
        return damaged("end");
    CS_SCOPED(cs_text) entries = {0};
    CS_TRY(cs_text_allocate(&entries, found.size));
    CS_TRY(cs_file_read(file, begin + found.offset, entries.data, found.size));
    return read_entries(zip, entries.data, found);
}

void cs_zip_free(cs_zip *zip) {
    for (size_t i = 0; i < zip->count; i++)
        free(zip->members[i].name);
    free(zip->members);
    *zip = (cs_zip){0};
}

cs_status cs_zip_locate(uint64_t *offset, const cs_zip *zip, const cs_zip_member *member) {
    if (!member->is_stored)
        return cs_fail(CS_UNSUPPORTED,
                       "%s is deflated or encrypted, which torch.save never does; pack the archive "
                       "again with `zip -0`",
                       member->name);
    char local[LOCAL];
    CS_TRY(read_record(local, zip, member->header, LOCAL, CS_ZIP_SIGNATURE, member->name));
    uint64_t data = member->header + LOCAL + field(local, 26, 2) + field(local, 28, 2);
    *offset = zip->begin + data;
    return is_within(zip, data, member->size) ? CS_OK : damaged(member->name);
}
