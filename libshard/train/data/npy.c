#include "train/data/npy.h"

#include "base/memory.h"

#include <endian.h>
#include <string.h>

#define MAX_HEADER CS_MIB
#define MAX_TOKENS ((int64_t)1 << 56)

/* The header is a Python literal: {'descr': '<u2', 'fortran_order': False, 'shape': (3, 4), } */
static cs_status find_value(const char **value, const char *header, const char *key) {
    const char *found = strstr(header, key);
    const char *colon = found ? strchr(found, ':') : NULL;
    if (!colon)
        return cs_fail(CS_DAMAGED, "its header has no '%s'", key);
    *value = colon + 1 + strspn(colon + 1, " ");
    return CS_OK;
}

static const char *kind_name(char kind) {
    switch (kind) {
    case 'f': return "floats";
    case 'c': return "complex numbers";
    case 'b': return "booleans";
    case 'O': return "pickled Python objects";
    case 'S':
    case 'U': return "strings";
    default: return "other values";
    }
}

static cs_status parse_dtype(cs_token_layout *layout, const char *value) {
    if (*value != '\'' && *value != '"')
        return cs_fail(CS_UNSUPPORTED, "its dtype is structured; token ids must be plain integers");
    const char *name = value + 1, *end = name + strcspn(name, "'\"");
    const char *kind = name + strspn(name, "<>|=");
    if (end - kind != 2 || !strchr("iu", kind[0]) || !strchr("1248", kind[1]))
        return cs_fail(CS_UNSUPPORTED, "its dtype '%.*s' holds %s; token ids must be integers",
                       (int)CS_MIN(end - name, 32), name, kind_name(*kind));
    layout->big_endian = *name == '>';
    layout->is_signed = kind[0] == 'i';
    layout->width = (size_t)(kind[1] - '0');
    return CS_OK;
}

/* `long_axes` counts those of more than one element. */
static cs_status parse_shape(int64_t *count, int *long_axes, const char *value) {
    if (cs_starts_with(value, "()"))
        return cs_fail(CS_UNSUPPORTED, "a scalar, not an array of tokens");
    if (*value++ != '(')
        return cs_fail(CS_DAMAGED, "its shape is not a tuple");
    *count = 1;
    *long_axes = 0;
    do {
        char *end;
        int64_t size = strtoll(value, &end, 10);
        if (end == value || size < 0 || size > MAX_TOKENS / CS_MAX(*count, 1))
            return cs_fail(CS_DAMAGED, "its shape holds something that is not a size");
        *count *= size;
        *long_axes += size > 1;
        value = end + strspn(end, "L, ");
    } while (*value != ')');
    return CS_OK;
}

static cs_status parse_header(cs_token_layout *layout, const char *header) {
    const char *value;
    int long_axes;
    CS_TRY(find_value(&value, header, "descr"));
    CS_TRY(parse_dtype(layout, value));
    CS_TRY(find_value(&value, header, "shape"));
    CS_TRY(parse_shape(&layout->count, &long_axes, value));
    CS_TRY(find_value(&value, header, "fortran_order"));
    if (!cs_starts_with(value, "False") && long_axes > 1)
        return cs_fail(CS_UNSUPPORTED,
                       "the array is in Fortran order; save numpy.ascontiguousarray of it");
    return CS_OK;
}

cs_status cs_npy_read_layout(cs_token_layout *layout, cs_file *file) {
    struct {
        char magic[6];
        uint8_t major, minor;
        uint32_t length; /* only two bytes in version 1 */
    } start = {0};
    CS_TRY(cs_file_read(file, 0, &start, CS_MIN(file->size, sizeof start)));
    if (memcmp(start.magic, CS_NPY_MAGIC, sizeof start.magic) != 0)
        return cs_fail(CS_DAMAGED, "%s: not a NumPy file; raw 16-bit tokens go in a .bin",
                       file->path);
    if (file->size >= sizeof start && (start.major < 1 || start.major > 3))
        return cs_fail(CS_UNSUPPORTED, "%s: .npy version %d; versions 1 to 3 can be read",
                       file->path, start.major);
    size_t offset = start.major == 1 ? sizeof start - 2 : sizeof start;
    size_t length = start.major == 1 ? le32toh(start.length) & 0xffff : le32toh(start.length);
    *layout = (cs_token_layout){.offset = offset + length};
    if (layout->offset > file->size)
        return cs_fail(CS_DAMAGED, "%s: truncated inside its header", file->path);
    if (length > MAX_HEADER)
        return cs_fail(CS_DAMAGED, "%s: its header is too large to be real", file->path);

    char *header;
    CS_TRY(CS_NEW(header, length + 1));
    cs_status status = cs_file_read(file, offset, header, length);
    if (status == CS_OK) {
        status = parse_header(layout, header);
        status = cs_blame(status, "%s", file->path);
    }
    free(header);
    return status;
}
