#include "base/encoding.h"

#include <string.h>
#include <utf8proc.h>

size_t cs_utf8_length(const char *text) {
    utf8proc_ssize_t length = utf8proc_iterate((const uint8_t *)text, -1, &(int32_t){0});
    return length > 0 ? (size_t)length : 0;
}

uint32_t cs_utf8_code(const char *text, size_t length) {
    int32_t code;
    utf8proc_iterate((const uint8_t *)text, (utf8proc_ssize_t)length, &code);
    return (uint32_t)code;
}

bool cs_is_control(uint32_t code) {
    bool is_mark = code == 0x61c || code == 0x200e || code == 0x200f; /* of direction */
    return code < 0x20 || (code >= 0x7f && code < 0xa0) || is_mark ||
           (code >= 0x2028 && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069);
}

size_t cs_utf8_valid_length(cs_str text) {
    const uint8_t *start = (const uint8_t *)text.data, *at = start, *end = start + text.length;
    for (utf8proc_ssize_t step; at < end; at += step)
        if ((step = *at < 0x80 ? 1 : utf8proc_iterate(at, end - at, &(int32_t){0})) < 0)
            break;
    return (size_t)(at - start);
}

/* Without a byte order mark, ASCII in UTF-16 would pass for UTF-8 in which every other character
 * is a NUL, and a model would be trained on that. */
cs_status cs_refuse_utf16(cs_str start) {
    const char *bytes = start.length >= 2 ? start.data : "  ";
    bool is_little = memcmp(bytes, "\xff\xfe", 2) == 0 || (bytes[0] && !bytes[1]);
    bool is_big = memcmp(bytes, "\xfe\xff", 2) == 0 || (!bytes[0] && bytes[1]);
    if (!is_little && !is_big)
        return CS_OK;
    return cs_fail(CS_DAMAGED,
                   "the text is in UTF-16, not UTF-8; convert it with "
                   "`iconv -f UTF-16%s -t UTF-8 FILE > NEW_FILE`",
                   is_little ? "LE" : "BE");
}

/* utf8proc's own conversion of line ends would also change U+0085, and with it a text's tokens. */
size_t cs_unify_line_ends(char *text, size_t length) {
    char *out = memchr(text, '\r', length);
    if (!out)
        return length;
    for (const char *in = out, *end = text + length; in < end; in++) {
        if (*in != '\r')
            *out++ = *in;
        else if (in + 1 == end || in[1] != '\n')
            *out++ = '\n';
    }
    return (size_t)(out - text);
}

cs_status cs_text_normalize(cs_text *text) {
    CS_TRY(cs_refuse_utf16(cs_str_of(text)));
    if (cs_starts_with(text->data, CS_UTF8_BOM)) {
        text->length -= strlen(CS_UTF8_BOM);
        memmove(text->data, text->data + strlen(CS_UTF8_BOM), text->length);
    }
    text->length = cs_unify_line_ends(text->data, text->length);
    text->data[text->length] = '\0';
    return CS_OK;
}
