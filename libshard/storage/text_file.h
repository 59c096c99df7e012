/* Whole files of text or JSON, as any editor may have saved them. Messages name the file. */
#ifndef CS_STORAGE_TEXT_FILE_H
#define CS_STORAGE_TEXT_FILE_H

#include "base/json_read.h"

/* Gives UTF-8 with LF line ends and no byte order mark. Free `text` only after a success. */
cs_status cs_text_load(cs_text *text, const char *path);
/* These parse that text as cs_json_parse_object and cs_json_parse do. */
cs_status cs_json_load_object(cJSON **object, const char *path);
cs_status cs_json_load(cJSON **object, const char *path, unsigned allowed);

#endif
