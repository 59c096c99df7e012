#include "train/data/token_file.h"

#include "base/crc32c.h"
#include "base/memory.h"
#include "train/data/meter.h"

#include <endian.h>
#include <inttypes.h>
#include <string.h>

enum { LLMC_HEADER_SIZE = 1024, READ_SIZE = 64 * 1024, SCAN_TOKENS = 64 * 1024 };

/* llm.c's header is 256 int32s, of which the first three are magic, version and token count. */
static const struct {
    uint32_t magic, version;
    size_t width;
} llmc_headers[] = {{20240520, 1, 2}, {20240801, 7, 4}};

/* A negative value comes out in two's complement, and so above any vocabulary. */
static inline uint64_t decode(const uint8_t *bytes, size_t width, const cs_token_layout *layout) {
    uint64_t value = 0;
    memcpy(&value, bytes, width);
    value = layout->big_endian ? be64toh(value) >> (64 - 8 * width) : le64toh(value);
    uint64_t sign = (uint64_t)layout->is_signed << (8 * width - 1);
    return (value ^ sign) - sign;
}

/* A file without a header does not say how wide its ids are, and wide ids pass for 16-bit ones,
 * of which most are zeros. They show in their upper bits, which are tiny in every id: no vocabulary
 * has 2^20 tokens. A 16-bit file would need one of its first few ids in every second place. */
static bool holds_wide_ids(const uint8_t *bytes, size_t size, const cs_token_layout *layout) {
    enum { LEAST_EVIDENCE = 8, UPPER_LIMIT = 16 };
    uint64_t upper = 0, lower = 0, evidence = 0;
    for (size_t at = 0; at + layout->width <= size; at += layout->width) {
        int64_t id = (int64_t)decode(bytes + at, layout->width, layout);
        if (id <= 0 && id >= INT8_MIN) /* padding, or a label such as -100 */
            continue;
        upper = CS_MAX(upper, (uint64_t)id >> 16);
        lower = CS_MAX(lower, (uint64_t)id & UINT16_MAX);
        evidence++;
    }
    return evidence >= LEAST_EVIDENCE && upper < UPPER_LIMIT && lower > UPPER_LIMIT * upper;
}

/* Judges by the start of the file, after any zeros, which look alike in every width. */
static cs_status find_width(cs_token_layout *layout, cs_file *file) {
    static const cs_token_layout wide[] = {{.width = 8, .is_signed = true},
                                           {.width = 4, .is_signed = true},
                                           {.width = 8, .is_signed = true, .big_endian = true},
                                           {.width = 4, .is_signed = true, .big_endian = true}};
    uint8_t bytes[READ_SIZE];
    size_t size, zeros;
    uint64_t offset = 0;
    do {
        size = CS_MIN(file->size - offset, sizeof bytes);
        CS_TRY(cs_file_read(file, offset, bytes, size));
        for (zeros = 0; zeros < size && bytes[zeros] == 0;)
            zeros++;
        zeros -= zeros % sizeof(uint64_t);
        offset += zeros;
    } while (zeros > 0);
    *layout = (cs_token_layout){.width = 2};
    for (size_t i = 0; i < CS_LENGTH(wide) && layout->width == 2; i++)
        if (holds_wide_ids(bytes, size, &wide[i]))
            *layout = wide[i];
    return CS_OK;
}

static cs_status read_raw_layout(cs_token_layout *layout, cs_file *file,
                                 const cs_context *context) {
    CS_TRY(find_width(layout, file));
    layout->count = (int64_t)(file->size / layout->width);
    if (file->size % layout->width != 0)
        return cs_fail(CS_DAMAGED,
                       "%s: an odd size of %s bytes; the file is truncated, or not %zu-bit tokens",
                       file->path, cs_count_label(file->size).text, 8 * layout->width);
    if (layout->width > 2)
        cs_note(context, "%s: holds %zu-bit tokens", file->path, 8 * layout->width);
    return CS_OK;
}

static cs_status read_bin_layout(cs_token_layout *layout, cs_file *file,
                                 const cs_context *context) {
    uint32_t header[3] = {0};
    CS_TRY(cs_file_read(file, 0, header, CS_MIN(file->size, sizeof header)));
    for (size_t i = 0; i < CS_LENGTH(llmc_headers); i++) {
        if (le32toh(header[0]) != llmc_headers[i].magic)
            continue;
        if (file->size < LLMC_HEADER_SIZE)
            return cs_fail(CS_DAMAGED, "%s: truncated inside its llm.c header", file->path);
        if (le32toh(header[1]) != llmc_headers[i].version)
            return cs_fail(CS_UNSUPPORTED,
                           "%s: an llm.c header of version %" PRIu32 ", where %" PRIu32 " is known",
                           file->path, le32toh(header[1]), llmc_headers[i].version);
        *layout = (cs_token_layout){.offset = LLMC_HEADER_SIZE,
                                    .count = le32toh(header[2]),
                                    .width = llmc_headers[i].width};
        return CS_OK;
    }
    return read_raw_layout(layout, file, context);
}

#define MAX_NPY_HEADER CS_MIB
#define MAX_TOKENS ((int64_t)1 << 56)

/* NumPy's header is a Python dict: {'descr': '<u2', 'fortran_order': False, 'shape': (3, 4), } */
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

/* Refuses any array but one of integers in C order. */
static cs_status read_npy_layout(cs_token_layout *layout, cs_file *file) {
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
    if (length > MAX_NPY_HEADER)
        return cs_fail(CS_DAMAGED, "%s: its header is too large to be real", file->path);

    CS_SCOPED(cs_text) header = {0};
    CS_TRY(cs_text_allocate(&header, length));
    CS_TRY(cs_file_read(file, offset, header.data, length));
    return cs_blame(parse_header(layout, header.data), "%s", file->path);
}

static cs_status check_size(const cs_token_layout *layout, const cs_file *file) {
    uint64_t expected = layout->offset + (uint64_t)layout->count * layout->width;
    if (file->size == expected)
        return CS_OK;
    return cs_fail(CS_DAMAGED, "%s: %s: its header promises %s tokens in %s bytes, but it has %s",
                   file->path, file->size < expected ? "truncated" : "extra bytes at the end",
                   cs_count_label((uint64_t)layout->count).text, cs_count_label(expected).text,
                   cs_count_label(file->size).text);
}

static inline size_t decode_run(int32_t *restrict ids, const uint8_t *bytes, size_t count,
                                size_t width, const cs_token_file *tokens) {
    for (size_t i = 0; i < count; i++) {
        uint64_t value = decode(bytes + i * width, width, &tokens->layout);
        if (value >= (uint64_t)tokens->vocab)
            return i;
        ids[i] = (int32_t)value;
    }
    return count;
}

/* How many tokens come before the first outside the vocabulary. Each width gets its own loop. */
static size_t decode_valid(int32_t *ids, const uint8_t *bytes, size_t count,
                           const cs_token_file *tokens) {
    switch (tokens->layout.width) {
    case 1: return decode_run(ids, bytes, count, 1, tokens);
    case 2: return decode_run(ids, bytes, count, 2, tokens);
    case 4: return decode_run(ids, bytes, count, 4, tokens);
    default: return decode_run(ids, bytes, count, 8, tokens);
    }
}

static uint64_t offset_of(const cs_token_layout *layout, int64_t index) {
    return layout->offset + (uint64_t)index * layout->width;
}

static cs_status refuse_token(const cs_token_file *tokens, int64_t index, const uint8_t *bytes) {
    const cs_token_layout *layout = &tokens->layout;
    uint64_t value = decode(bytes, layout->width, layout);
    cs_label shown = layout->is_signed ? cs_label_printf("%" PRId64, (int64_t)value)
                                       : cs_label_printf("%" PRIu64, value);
    return cs_fail(CS_DAMAGED,
                   "%s: token %" PRId64 " (byte offset %" PRIu64 ") is %s, outside the model's "
                   "vocabulary of %" PRId64 "; was the file made with another tokenizer?",
                   tokens->file->path, index, offset_of(layout, index), shown.text, tokens->vocab);
}

cs_status cs_token_file_read(int32_t *ids, const cs_token_file *tokens, int64_t first,
                             int64_t count) {
    const cs_token_layout *layout = &tokens->layout;
    uint8_t bytes[READ_SIZE];
    for (int64_t done = 0; done < count;) {
        size_t run = CS_MIN((size_t)(count - done), sizeof bytes / layout->width);
        CS_TRY(cs_file_read(tokens->file, offset_of(layout, first + done), bytes,
                            run * layout->width));
        CS_TRY(cs_file_check_unchanged(tokens->file));
        size_t valid = decode_valid(ids + done, bytes, run, tokens);
        done += (int64_t)valid;
        if (valid < run)
            return refuse_token(tokens, first + done, bytes + valid * layout->width);
    }
    return CS_OK;
}

static cs_status scan(cs_token_file *tokens, const cs_context *context) {
    CS_SCOPED(cs_text) buffer = {0};
    CS_TRY(cs_text_allocate(&buffer, SCAN_TOKENS * sizeof(int32_t)));
    int32_t *ids = (int32_t *)buffer.data;
    const cs_token_layout *layout = &tokens->layout;
    cs_meter meter = {.context = context, .activity = "checking data", .total = tokens->file->size};
    for (int64_t first = 0; first < layout->count; first += SCAN_TOKENS) {
        int64_t count = CS_MIN(layout->count - first, SCAN_TOKENS);
        CS_TRY(cs_token_file_read(ids, tokens, first, count));
        tokens->fingerprint = cs_crc_extend(tokens->fingerprint, ids, (size_t)count * sizeof *ids);
        CS_TRY(cs_meter_show(&meter, offset_of(layout, first + count)));
    }
    tokens->fingerprint = cs_crc_finish(tokens->fingerprint, (uint64_t)layout->count * sizeof *ids);
    return CS_OK;
}

cs_status cs_token_file_open(cs_token_file *tokens, cs_file *file, bool is_npy, int64_t vocab,
                             const cs_context *context) {
    *tokens = (cs_token_file){.file = file, .vocab = vocab};
    CS_TRY(is_npy ? read_npy_layout(&tokens->layout, file)
                  : read_bin_layout(&tokens->layout, file, context));
    CS_TRY(check_size(&tokens->layout, file));
    return scan(tokens, context);
}
