/* A text file of any size, block by block, as valid UTF-8 with LF line ends. */
#ifndef CS_DATA_TEXT_READER_H
#define CS_DATA_TEXT_READER_H

#include "storage/file.h"

#include <iconv.h>

typedef struct {
    cs_file *file;
    uint64_t offset; /* of the next block */
    int64_t line;    /* likewise, from 1 */
    bool is_utf16, after_cr;
    iconv_t converter;
    char *raw, *converted;
} cs_text_reader;

/* `file` stays the caller's. Close the reader even if this fails. */
cs_status cs_text_reader_open(cs_text_reader *reader, cs_file *file);
void cs_text_reader_close(cs_text_reader *reader);
bool cs_text_reader_at_end(const cs_text_reader *reader);
/* Appends the next block, in whole characters. */
cs_status cs_text_reader_append(cs_text *text, cs_text_reader *reader);

#endif
