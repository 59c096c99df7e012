#include "train/data/text_reader.h"

#include "base/encoding.h"
#include "base/memory.h"

#include <inttypes.h>
#include <string.h>

enum { BLOCK = 64 * 1024, CONVERTED_BLOCK = 2 * BLOCK, LONGEST_CHARACTER = 4 };

cs_status cs_text_reader_open(cs_text_reader *reader, cs_file *file) {
    *reader = (cs_text_reader){.file = file, .line = 1};
    CS_TRY(CS_NEW(reader->raw, BLOCK + 1));
    cs_text start = {.data = reader->raw, .length = CS_MIN(file->size, 2)};
    CS_TRY(cs_file_read(file, 0, start.data, start.length));
    const char *encoding = cs_utf16_encoding(&start);
    if (!encoding)
        return CS_OK;
    CS_TRY(CS_NEW(reader->converted, CONVERTED_BLOCK + 1));
    reader->converter = iconv_open("UTF-8", encoding);
    reader->is_utf16 = (intptr_t)reader->converter != -1;
    if (!reader->is_utf16)
        return cs_fail(CS_UNSUPPORTED, "%s: the text is in %s; save it as UTF-8", file->path,
                       encoding);
    return CS_OK;
}

void cs_text_reader_close(cs_text_reader *reader) {
    if (reader->is_utf16)
        iconv_close(reader->converter);
    free(reader->raw);
    free(reader->converted);
}

bool cs_text_reader_at_end(const cs_text_reader *reader) {
    return reader->offset == reader->file->size;
}

/* Appends the valid start of the UTF-8 in `block`, which it overwrites, and returns its length. */
static size_t append_valid(cs_text *text, cs_text_reader *reader, char *block, size_t size) {
    block[size] = '\0';
    size_t in = reader->offset == 0 && cs_starts_with(block, CS_UTF8_BOM) ? strlen(CS_UTF8_BOM) : 0;
    size_t out = 0;
    int64_t line = reader->line;
    bool after_cr = reader->after_cr;
    while (in < size) {
        char first = block[in];
        size_t length = (unsigned char)first < 0x80 ? 1 : cs_utf8_length(block + in);
        if (length == 0)
            break;
        if (first != '\r' && first != '\n') {
            while (length-- > 0)
                block[out++] = block[in++];
        } else {
            in++;
            if (first == '\r' || !after_cr) {
                block[out++] = '\n';
                line++;
            }
        }
        after_cr = first == '\r';
    }
    reader->line = line;
    reader->after_cr = after_cr;
    cs_text_append(text, block, out);
    return in;
}

static size_t append_valid_utf16(cs_text *text, cs_text_reader *reader, size_t size) {
    char *in = reader->raw, *out = reader->converted;
    size_t in_left = size, out_left = CONVERTED_BLOCK;
    iconv(reader->converter, &in, &in_left, &out, &out_left); /* stops at what is not valid */
    append_valid(text, reader, reader->converted, CONVERTED_BLOCK - out_left);
    return size - in_left;
}

cs_status cs_text_reader_append(cs_text *text, cs_text_reader *reader) {
    cs_file *file = reader->file;
    size_t size = CS_MIN(file->size - reader->offset, BLOCK);
    bool is_last = reader->offset + size == file->size;
    CS_TRY(cs_file_read(file, reader->offset, reader->raw, size));
    size_t used = reader->is_utf16 ? append_valid_utf16(text, reader, size)
                                   : append_valid(text, reader, reader->raw, size);
    reader->offset += used;
    /* A character that the block cuts in two is read again with the next. */
    if (used == size || (!is_last && size - used < LONGEST_CHARACTER))
        return cs_text_status(text);
    return cs_fail(CS_DAMAGED,
                   "%s: line %" PRId64 ": invalid %s at byte offset %" PRIu64
                   "; save the file as UTF-8",
                   file->path, reader->line, reader->is_utf16 ? "UTF-16" : "UTF-8", reader->offset);
}
