#include "common/options.h"

#include "base/memory.h"

#include <ctype.h>
#include <errno.h>
#include <limits.h>
#include <math.h>
#include <string.h>
#include <strings.h>

#define LEAST_MEMORY (16 * CS_MIB)
#define MOST_THREADS 1024

cs_status expected(const char *what, const char *text) {
    return cs_fail(CS_INVALID, "expected %s, not \"%s\"", what, text);
}

const char *take_number(double *number, const char *text) {
    char *end;
    *number = strtod(text, &end);
    return end > text && isfinite(*number) && *number >= 0 ? end : NULL;
}

const char *take_whole(uint64_t *number, const char *text) {
    char *end;
    errno = 0;
    *number = strtoull(text, &end, 10);
    return isdigit((unsigned char)*text) && errno == 0 ? end : NULL;
}

cs_status parse_int_within(int *value, const char *text, int least, int most) {
    uint64_t number;
    const char *rest = take_whole(&number, text);
    if (!rest || *rest || number < (uint64_t)least || number > (uint64_t)most)
        return cs_fail(CS_INVALID, "expected a number from %d to %d, not \"%s\"", least, most,
                       text);
    *value = (int)number;
    return CS_OK;
}

cs_status parse_text(void *field, const char *text) {
    *(const char **)field = text;
    return *text ? CS_OK : cs_fail(CS_INVALID, "the value is empty");
}

cs_status parse_off(void *field, const char *text) {
    (void)text;
    *(bool *)field = false;
    return CS_OK;
}

cs_status parse_list_item(void *field, const char *text) {
    cs_strings *list = field;
    const char **items = (const char **)list->items;
    for (size_t i = 0; i < list->count; i++)
        if (items[i] == text) /* the very word, in a second reading of the command line */
            return CS_OK;
    CS_TRY(CS_GROW(items, list->count));
    items[list->count++] = text;
    list->items = items;
    return CS_OK;
}

static cs_status parse_count_from(int64_t *count, const char *text, int least) {
    int value;
    CS_TRY(parse_int_within(&value, text, least, INT_MAX));
    *count = value;
    return CS_OK;
}

cs_status parse_count(void *field, const char *text) {
    return parse_count_from(field, text, 0);
}

cs_status parse_positive_count(void *field, const char *text) {
    return parse_count_from(field, text, 1);
}

cs_status parse_seed(void *field, const char *text) {
    const char *rest = take_whole(field, text);
    return rest && !*rest ? CS_OK : expected("a whole number from 0 to 2^64 - 1", text);
}

cs_status parse_threads(void *field, const char *text) {
    return parse_int_within(field, text, 1, MOST_THREADS);
}

cs_status parse_seconds(void *field, const char *text) {
    const char *rest = take_number(field, text);
    bool valid = rest && (!*rest || strcmp(rest, "s") == 0) && *(double *)field > 0;
    return valid ? CS_OK : expected("a positive number of seconds", text);
}

cs_status parse_non_negative(void *field, const char *text) {
    const char *rest = take_number(field, text);
    return rest && !*rest ? CS_OK : expected("a number that is not negative", text);
}

cs_status parse_positive(void *field, const char *text) {
    const char *rest = take_number(field, text);
    return rest && !*rest && *(double *)field > 0 ? CS_OK : expected("a positive number", text);
}

cs_status parse_size(void *field, const char *text) {
    static const struct {
        const char *name;
        double bytes;
    } units[] = {{"", 1},         {"B", 1},    {"kB", 1e3},     {"KiB", 0x1p10}, {"MB", 1e6},
                 {"MiB", 0x1p20}, {"GB", 1e9}, {"GiB", 0x1p30}, {"TB", 1e12},    {"TiB", 0x1p40}};
    double number;
    const char *unit = take_number(&number, text);
    for (size_t i = 0; unit && i < CS_LENGTH(units); i++) {
        double bytes = number * units[i].bytes;
        if (strcasecmp(unit + strspn(unit, " "), units[i].name) == 0 && bytes >= 1 &&
            bytes < 0x1p62) {
            *(uint64_t *)field = (uint64_t)bytes;
            return CS_OK;
        }
    }
    return expected("a size such as 500MB, 64MiB, 5GB or 2GiB", text);
}

cs_status parse_memory(void *field, const char *text) {
    CS_TRY(parse_size(field, text));
    return *(uint64_t *)field >= LEAST_MEMORY ? CS_OK : expected("at least 16MiB", text);
}

const char *dtype_word(cs_dtype dtype) {
    return dtype == CS_F32 ? "fp32" : dtype == CS_F16 ? "fp16" : "bf16";
}

cs_status parse_dtype(void *field, const char *text) {
    static const cs_dtype choices[] = {CS_F32, CS_F16, CS_BF16};
    static const char *const in_torch[] = {"float32", "float16", "bfloat16"};
    for (size_t i = 0; i < CS_LENGTH(choices); i++) {
        if (strcasecmp(text, dtype_word(choices[i])) == 0 || strcmp(text, in_torch[i]) == 0) {
            *(cs_dtype *)field = choices[i];
            return CS_OK;
        }
    }
    return expected("fp32, fp16 or bf16", text);
}

cs_status parse_choice(int *index, const char *text, const char *const *words) {
    cs_label list = {""};
    for (int i = 0; words[i]; i++) {
        if (strcmp(text, words[i]) == 0) {
            *index = i;
            return CS_OK;
        }
        list = cs_label_printf("%s%s%s", list.text,
                               i == 0         ? ""
                               : words[i + 1] ? ", "
                                              : " or ",
                               words[i]);
    }
    return expected(list.text, text);
}
