#include "base/text.h"

#include "base/memory.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <utf8proc.h>

static bool reserve(cs_text *text, size_t extra) {
    size_t needed = text->length + extra + 1;
    if (!text->failed && needed > text->capacity) {
        size_t capacity = CS_MAX(needed, 2 * text->capacity);
        char *data = realloc(text->data, capacity);
        text->failed = !data;
        if (data) {
            text->data = data;
            text->capacity = capacity;
        }
    }
    return !text->failed;
}

void cs_text_append(cs_text *text, const void *data, size_t length) {
    if (!reserve(text, length))
        return;
    if (length > 0)
        memcpy(text->data + text->length, data, length);
    text->length += length;
    text->data[text->length] = '\0';
}

void cs_text_add(cs_text *text, const char *string) {
    cs_text_append(text, string, strlen(string));
}

void cs_text_printf(cs_text *text, const char *format, ...) {
    va_list arguments, again;
    va_start(arguments, format);
    va_copy(again, arguments);
    size_t length = (size_t)vsnprintf(NULL, 0, format, arguments);
    if (reserve(text, length)) {
        vsnprintf(text->data + text->length, length + 1, format, again);
        text->length += length;
    }
    va_end(again);
    va_end(arguments);
}

void cs_text_add_shell_path(cs_text *text, const char *path) {
    const char *quote = path[strspn(path, CS_WORD_CHARACTERS "-+=.,/:@")] ? "'" : "";
    cs_text_printf(text, "%s%s", quote, *path == '-' ? "./" : "");
    for (; *path; path++) {
        if (*path == '\'')
            cs_text_add(text, "'\\'");
        cs_text_append(text, path, 1);
    }
    cs_text_add(text, quote);
}

cs_status cs_text_status(const cs_text *text) {
    return text->failed ? cs_out_of_memory() : CS_OK;
}

cs_status cs_text_allocate(cs_text *text, size_t length) {
    *text = (cs_text){.length = length, .capacity = length + 1};
    return CS_NEW(text->data, text->capacity);
}

void cs_text_free(cs_text *text) {
    free(text->data);
    *text = (cs_text){0};
}

cs_status cs_names_add(cs_names *names, const char *name) {
    CS_TRY(CS_GROW(names->items, names->count));
    CS_TRY(cs_copy_string(&names->items[names->count], name));
    names->count++;
    return CS_OK;
}

size_t cs_names_find(const cs_names *names, const char *name) {
    size_t index = 0;
    while (index < names->count && strcmp(names->items[index], name) != 0)
        index++;
    return index;
}

bool cs_names_contain(const cs_names *names, const char *name) {
    return cs_names_find(names, name) < names->count;
}

static int compare_items(const void *a, const void *b) {
    return cs_compare_names(*(char *const *)a, *(char *const *)b);
}

void cs_names_sort(cs_names *names) {
    if (names->count > 1)
        qsort(names->items, names->count, sizeof *names->items, compare_items);
}

/* If the name is not there, `*place` is where it belongs. */
static bool search(size_t *place, const cs_names *names, const char *name) {
    *place = 0;
    for (size_t end = names->count; *place < end;) {
        size_t middle = (*place + end) / 2;
        int order = cs_compare_names(names->items[middle], name);
        if (order == 0)
            return true;
        if (order < 0)
            *place = middle + 1;
        else
            end = middle;
    }
    return false;
}

bool cs_sorted_names_contain(const cs_names *names, const char *name) {
    return search(&(size_t){0}, names, name);
}

cs_status cs_sorted_names_insert(cs_names *names, const char *name) {
    size_t place;
    if (search(&place, names, name))
        return CS_OK;
    CS_TRY(cs_names_add(names, name));
    char **items = names->items, *added = items[names->count - 1];
    memmove(items + place + 1, items + place, (names->count - 1 - place) * sizeof *items);
    items[place] = added;
    return CS_OK;
}

void cs_names_free(cs_names *names) {
    for (size_t i = 0; i < names->count; i++)
        free(names->items[i]);
    free(names->items);
    *names = (cs_names){0};
}

bool cs_is_among(const char *word, const char *const *words) {
    while (word && *words && strcmp(word, *words) != 0)
        words++;
    return word && *words;
}

bool cs_starts_with(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

bool cs_starts_with_any(const char *text, const char *const *prefixes) {
    while (*prefixes && !cs_starts_with(text, *prefixes))
        prefixes++;
    return *prefixes != NULL;
}

const char *cs_leaf_name(const char *name) {
    const char *dot = strrchr(name, '.');
    return dot ? dot + 1 : name;
}

bool cs_ends_with(const char *text, const char *suffix) {
    size_t length = strlen(text), tail = strlen(suffix);
    return length >= tail && strcmp(text + length - tail, suffix) == 0;
}

bool cs_ends_with_any(const char *text, const char *const *suffixes) {
    while (*suffixes && !cs_ends_with(text, *suffixes))
        suffixes++;
    return *suffixes != NULL;
}

static size_t count_digits(const char *text) {
    size_t count = 0;
    while (isdigit((unsigned char)text[count]))
        count++;
    return count;
}

/* Only the first difference matters. If it lies in a number, the name with more digits from there
 * on has the larger number; between numbers of one length, the differing digit decides. */
int cs_compare_names(const char *a, const char *b) {
    size_t same = 0;
    while (a[same] == b[same] && a[same] != '\0')
        same++;
    size_t a_digits = count_digits(a + same), b_digits = count_digits(b + same);
    bool are_numbers =
        (a_digits > 0 && b_digits > 0) || (same > 0 && isdigit((unsigned char)a[same - 1]));
    if (are_numbers && a_digits != b_digits)
        return a_digits < b_digits ? -1 : 1;
    return (unsigned char)a[same] - (unsigned char)b[same];
}

cs_label cs_label_printf(const char *format, ...) {
    cs_label label;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(label.text, sizeof label.text, format, arguments);
    va_end(arguments);
    return label;
}

cs_label cs_size_label(uint64_t bytes) {
    static const char *const units[] = {"kB", "MB", "GB", "TB", "PB"};
    if (bytes < 1000)
        return cs_label_printf("%" PRIu64 " B", bytes);
    double value = (double)bytes / 1000;
    size_t unit = 0;
    for (; value >= 999.95 && unit + 1 < CS_LENGTH(units); unit++)
        value /= 1000;
    return cs_label_printf("%.1f %s", value, units[unit]);
}

cs_label cs_count_label(uint64_t count) {
    if (count < 1000)
        return cs_label_printf("%" PRIu64, count);
    return cs_label_printf("%s,%03" PRIu64, cs_count_label(count / 1000).text, count % 1000);
}

cs_label cs_shape_label(const cs_shape *shape) {
    cs_label list = {""};
    for (int d = 0; d < shape->ndim; d++)
        list = cs_label_printf("%s%s%" PRId64, list.text, d ? ", " : "", shape->dims[d]);
    return cs_label_printf("[%s]", list.text);
}

/* ---- UTF-8 ---- */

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
