#include "torch/zip_write.h"

#include "base/memory.h"

#include <isa-l/crc.h>
#include <string.h>

enum {
    VERSION = 45,      /* of the specification that brought ZIP64 */
    JANUARY_1980 = 33, /* the first date, so that the same input gives the same bytes */
    ALIGNMENT = 64,    /* of a member's bytes, which torch.load(mmap=True) relies on */
    LOCAL_SIZE = 30,   /* of a local header, without its name and extra fields */
    END64_REST = 44,   /* the size of the ZIP64 end record after that number itself */
    ZIP64_FIELD = 1,   /* an extra field */
    PADDING = 0x4246,  /* PyTorch's extra field, "FB" */
    FIELD_HEADER = 4,
};

static void put(cs_text *record, uint64_t number, size_t size) {
    cs_text_append(record, &number, size);
}

/* A number that is too large stands as all ones, and is given again in a ZIP64 field. */
static void put_narrow(cs_text *record, uint64_t number, size_t size) {
    put(record, CS_MIN(number, ((uint64_t)1 << 8 * size) - 1), size);
}

/* The fields that a local header and a directory entry have in common. */
static void put_description(cs_text *record, const char *name, uint64_t size, uint32_t crc) {
    put(record, VERSION, 2);
    put(record, 0, 6); /* flags, method and time */
    put(record, JANUARY_1980, 2);
    put(record, crc, 4);
    put_narrow(record, size, 4);
    put_narrow(record, size, 4);
    put(record, strlen(name), 2);
}

static size_t zip64_size(uint64_t size, uint64_t header) {
    size_t numbers = (size >= UINT32_MAX ? 2u : 0u) + (header >= UINT32_MAX);
    return numbers > 0 ? FIELD_HEADER + numbers * sizeof size : 0;
}

static void put_zip64(cs_text *record, uint64_t size, uint64_t header) {
    if (zip64_size(size, header) == 0)
        return;
    put(record, ZIP64_FIELD, 2);
    put(record, zip64_size(size, header) - FIELD_HEADER, 2);
    for (int i = 0; i < 2 && size >= UINT32_MAX; i++)
        put(record, size, 8);
    if (header >= UINT32_MAX)
        put(record, header, 8);
}

static void add_headers(cs_zip_writer *zip, const char *name, uint64_t size, uint32_t crc) {
    static const char zeros[ALIGNMENT];
    cs_text *entry = &zip->directory, *local = &zip->pending;
    cs_text_add(entry, "PK\x01\x02");
    put(entry, VERSION, 2);
    put_description(entry, name, size, crc);
    put(entry, zip64_size(size, zip->size), 2);
    cs_text_append(entry, zeros, 10); /* the comment's length, the disk and the attributes */
    put_narrow(entry, zip->size, 4);
    cs_text_add(entry, name);
    put_zip64(entry, size, zip->size);
    zip->count++;

    size_t extra = zip64_size(size, 0) + FIELD_HEADER;
    zip->size += LOCAL_SIZE + strlen(name) + extra;
    size_t padding = -zip->size % ALIGNMENT;
    zip->size += padding;
    cs_text_add(local, "PK\x03\x04");
    put_description(local, name, size, crc);
    put(local, extra + padding, 2);
    cs_text_add(local, name);
    put_zip64(local, size, 0);
    put(local, PADDING, 2);
    put(local, padding, 2);
    cs_text_append(local, zeros, padding);
}

static cs_status flush(cs_zip_writer *zip) {
    size_t length = zip->pending.length;
    CS_TRY(cs_text_status(&zip->pending));
    zip->pending.length = 0;
    return zip->file ? cs_file_write(zip->file, zip->begin + zip->size - length, zip->pending.data,
                                     length)
                     : CS_OK;
}

void cs_zip_add(cs_zip_writer *zip, const char *name, const void *data, size_t size) {
    add_headers(zip, name, size, crc32_gzip_refl(0, data, size));
    cs_text_append(&zip->pending, data, size);
    zip->size += size;
}

cs_status cs_zip_add_hole(uint64_t *offset, cs_zip_writer *zip, const char *name, uint64_t size,
                          uint32_t crc) {
    add_headers(zip, name, size, crc);
    CS_TRY(flush(zip));
    *offset = zip->begin + zip->size;
    zip->size += size;
    return CS_OK;
}

static void put_end64(cs_zip_writer *zip) {
    cs_text *end = &zip->pending;
    cs_text_add(end, "PK\x06\x06");
    put(end, END64_REST, 8);
    put(end, VERSION, 2);
    put(end, VERSION, 2);
    put(end, 0, 8); /* the disks */
    put(end, zip->count, 8);
    put(end, zip->count, 8);
    put(end, zip->directory.length, 8);
    put(end, zip->size, 8);
    cs_text_add(end, "PK\x06\x07");
    put(end, 0, 4);
    put(end, zip->size + zip->directory.length, 8);
    put(end, 1, 4);
}

cs_status cs_zip_finish(cs_zip_writer *zip) {
    cs_text *end = &zip->pending;
    size_t before = end->length;
    CS_TRY(cs_text_status(&zip->directory));
    cs_text_append(end, zip->directory.data, zip->directory.length);
    if (zip->count >= UINT16_MAX || zip->size + zip->directory.length >= UINT32_MAX)
        put_end64(zip);
    cs_text_add(end, "PK\x05\x06");
    put(end, 0, 4); /* the disks */
    put_narrow(end, zip->count, 2);
    put_narrow(end, zip->count, 2);
    put_narrow(end, zip->directory.length, 4);
    put_narrow(end, zip->size, 4);
    put(end, 0, 2); /* the comment's length */
    zip->size += end->length - before;
    return flush(zip);
}

void cs_zip_writer_free(cs_zip_writer *zip) {
    cs_text_free(&zip->pending);
    cs_text_free(&zip->directory);
}
