/* UTF-8, which utf8proc decodes, and what editors add to it: a byte order mark, and CRs. */
#ifndef CS_BASE_ENCODING_H
#define CS_BASE_ENCODING_H

#include "base/text.h"

#define CS_UTF8_BOM "\xef\xbb\xbf"

/* The length of the valid UTF-8 character at `text`, or 0. `text` must end in a NUL. */
size_t cs_utf8_length(const char *text);
/* The character of that length. */
uint32_t cs_utf8_code(const char *text, size_t length);
/* Whether a terminal would act on the character, or reorder or break the line for it. */
bool cs_is_control(uint32_t code);
/* How many of these bytes come before the first invalid or incomplete character. */
size_t cs_utf8_valid_length(cs_str text);

/* Given the start of a file, fails if it is in UTF-16, and says how to convert it. */
cs_status cs_refuse_utf16(cs_str start);
/* Turns CRLF and CR into LF, in place, and returns the new length. */
size_t cs_unify_line_ends(char *text, size_t length);
/* Does both to a whole file's text, and drops its byte order mark. */
cs_status cs_text_normalize(cs_text *text);

#endif
