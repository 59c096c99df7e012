/* One line of a JSONL file. */
#ifndef CS_DATA_RECORD_H
#define CS_DATA_RECORD_H

#include "base/json_read.h"

/* A blank line has no fields. Any other has `prompt` and `completion`, or else only `text`.
 * The `data` of the other fields is NULL. */
typedef struct {
    cs_str text, prompt, completion;
    bool ignores_text; /* it has all three */
    cJSON *json;       /* owns the fields */
} cs_record;

/* `line` is valid UTF-8, followed by a newline or a NUL. The caller adds the file and the line to
 * a message, and frees the record even after a failure. */
cs_status cs_record_parse(cs_record *record, const char *line, size_t length);
void cs_record_free(cs_record *record);

#endif
