#include "train/tokenizer/unicode.h"

#include "base/memory.h"

enum { DOTTED_CAPITAL_I = 0x130 };

typedef struct {
    cs_char first, last;
} char_range;

/* `tokenizers` normalizes by Unicode 9, so it leaves alone these characters of Unicode 10 to 15,
 * which decompose or combine. U+11A7 is here because utf8proc can drop it after a Hangul syllable.
 */
static const char_range never_normalized[] = {
    {0x7fd, 0x7fd},     {0x898, 0x89f},     {0x8ca, 0x8d3},     {0x9fe, 0x9fe},
    {0xc3c, 0xc3c},     {0xd3b, 0xd3c},     {0xeba, 0xeba},     {0x11a7, 0x11a7},
    {0x1715, 0x1715},   {0x1abf, 0x1ace},   {0x1df6, 0x1dfa},   {0x32ff, 0x32ff},
    {0xa7f2, 0xa7f4},   {0xa82c, 0xa82c},   {0xab69, 0xab69},   {0x10781, 0x10785},
    {0x10787, 0x107b0}, {0x107b2, 0x107ba}, {0x10d24, 0x10d27}, {0x10eab, 0x10eac},
    {0x10efd, 0x10eff}, {0x10f46, 0x10f50}, {0x10f82, 0x10f85}, {0x11070, 0x11070},
    {0x1133b, 0x1133b}, {0x1145e, 0x1145e}, {0x11839, 0x1183a}, {0x11930, 0x11930},
    {0x11938, 0x11938}, {0x1193d, 0x1193e}, {0x11943, 0x11943}, {0x119e0, 0x119e0},
    {0x11a34, 0x11a34}, {0x11a47, 0x11a47}, {0x11a99, 0x11a99}, {0x11d42, 0x11d42},
    {0x11d44, 0x11d45}, {0x11d97, 0x11d97}, {0x11f41, 0x11f42}, {0x16ff0, 0x16ff1},
    {0x1e030, 0x1e06d}, {0x1e08f, 0x1e08f}, {0x1e130, 0x1e136}, {0x1e2ae, 0x1e2ae},
    {0x1e2ec, 0x1e2ef}, {0x1e4ec, 0x1e4ef}, {0x1f16c, 0x1f16c}, {0x1fbf0, 0x1fbf9},
};

const cs_char_category cs_recent_chars[] = {
    {0x897, 0x897, "Mn"},     {0xcf3, 0xcf3, "Mc"},     {0xece, 0xece, "Mn"},
    {0x1c89, 0x1c89, "Lu"},   {0x1c8a, 0x1c8a, "Ll"},   {0xa7cb, 0xa7cc, "Lu"},
    {0xa7cd, 0xa7cd, "Ll"},   {0xa7da, 0xa7da, "Lu"},   {0xa7db, 0xa7db, "Ll"},
    {0xa7dc, 0xa7dc, "Lu"},   {0x105c0, 0x105f3, "Lo"}, {0x10d40, 0x10d49, "Nd"},
    {0x10d4a, 0x10d4d, "Lo"}, {0x10d4e, 0x10d4e, "Lm"}, {0x10d4f, 0x10d4f, "Lo"},
    {0x10d50, 0x10d65, "Lu"}, {0x10d69, 0x10d6d, "Mn"}, {0x10d6f, 0x10d6f, "Lm"},
    {0x10d70, 0x10d85, "Ll"}, {0x10ec2, 0x10ec4, "Lo"}, {0x10efc, 0x10eff, "Mn"},
    {0x1123f, 0x11240, "Lo"}, {0x11241, 0x11241, "Mn"}, {0x11380, 0x11389, "Lo"},
    {0x1138b, 0x1138b, "Lo"}, {0x1138e, 0x1138e, "Lo"}, {0x11390, 0x113b5, "Lo"},
    {0x113b7, 0x113b7, "Lo"}, {0x113b8, 0x113ba, "Mc"}, {0x113bb, 0x113c0, "Mn"},
    {0x113c2, 0x113c2, "Mc"}, {0x113c5, 0x113c5, "Mc"}, {0x113c7, 0x113ca, "Mc"},
    {0x113cc, 0x113cd, "Mc"}, {0x113ce, 0x113ce, "Mn"}, {0x113cf, 0x113cf, "Mc"},
    {0x113d0, 0x113d0, "Mn"}, {0x113d1, 0x113d1, "Lo"}, {0x113d2, 0x113d2, "Mn"},
    {0x113d3, 0x113d3, "Lo"}, {0x113e1, 0x113e2, "Mn"}, {0x116d0, 0x116e3, "Nd"},
    {0x11bc0, 0x11be0, "Lo"}, {0x11bf0, 0x11bf9, "Nd"}, {0x11f00, 0x11f01, "Mn"},
    {0x11f02, 0x11f02, "Lo"}, {0x11f03, 0x11f03, "Mc"}, {0x11f04, 0x11f10, "Lo"},
    {0x11f12, 0x11f33, "Lo"}, {0x11f34, 0x11f35, "Mc"}, {0x11f36, 0x11f3a, "Mn"},
    {0x11f3e, 0x11f3f, "Mc"}, {0x11f40, 0x11f40, "Mn"}, {0x11f41, 0x11f41, "Mc"},
    {0x11f42, 0x11f42, "Mn"}, {0x11f50, 0x11f59, "Nd"}, {0x11f5a, 0x11f5a, "Mn"},
    {0x1342f, 0x1342f, "Lo"}, {0x13440, 0x13440, "Mn"}, {0x13441, 0x13446, "Lo"},
    {0x13447, 0x13455, "Mn"}, {0x13460, 0x143fa, "Lo"}, {0x16100, 0x1611d, "Lo"},
    {0x1611e, 0x16129, "Mn"}, {0x1612a, 0x1612c, "Mc"}, {0x1612d, 0x1612f, "Mn"},
    {0x16130, 0x16139, "Nd"}, {0x16d40, 0x16d42, "Lm"}, {0x16d43, 0x16d6a, "Lo"},
    {0x16d6b, 0x16d6c, "Lm"}, {0x16d70, 0x16d79, "Nd"}, {0x18cff, 0x18cff, "Lo"},
    {0x1b132, 0x1b132, "Lo"}, {0x1b155, 0x1b155, "Lo"}, {0x1ccf0, 0x1ccf9, "Nd"},
    {0x1d2c0, 0x1d2d3, "No"}, {0x1df25, 0x1df2a, "Ll"}, {0x1e030, 0x1e06d, "Lm"},
    {0x1e08f, 0x1e08f, "Mn"}, {0x1e4d0, 0x1e4ea, "Lo"}, {0x1e4eb, 0x1e4eb, "Lm"},
    {0x1e4ec, 0x1e4ef, "Mn"}, {0x1e4f0, 0x1e4f9, "Nd"}, {0x1e5d0, 0x1e5ed, "Lo"},
    {0x1e5ee, 0x1e5ef, "Mn"}, {0x1e5f0, 0x1e5f0, "Lo"}, {0x1e5f1, 0x1e5fa, "Nd"},
    {0x2b739, 0x2b739, "Lo"}, {0x2ebf0, 0x2ee5d, "Lo"}, {0x31350, 0x323af, "Lo"},
};
const size_t cs_recent_count = CS_LENGTH(cs_recent_chars);

/* Letters in circles and squares, and the joiners. */
static const char_range word_symbols[] = {
    {0x200c, 0x200d}, {0x24b6, 0x24e9}, {0x1f130, 0x1f149}, {0x1f150, 0x1f169}, {0x1f170, 0x1f189},
};

static bool in_ranges(cs_char code, const char_range *ranges, size_t count) {
    size_t low = 0, high = count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (ranges[middle].last < code)
            low = middle + 1;
        else
            high = middle;
    }
    return low < count && ranges[low].first <= code;
}

static bool in_categories(cs_char code, utf8proc_category_t first, utf8proc_category_t last) {
    utf8proc_category_t category = utf8proc_category(code);
    return category >= first && category <= last;
}

size_t cs_char_write(char *out, cs_char code) {
    return (size_t)utf8proc_encode_char(code, (utf8proc_uint8_t *)out);
}

bool cs_is_space(cs_char code) {
    return (code >= '\t' && code <= '\r') || code == 0x85 ||
           in_categories(code, UTF8PROC_CATEGORY_ZS, UTF8PROC_CATEGORY_ZP);
}

bool cs_is_word_char(cs_char code) {
    for (size_t i = 0; i < cs_recent_count && cs_recent_chars[i].first <= code; i++)
        if (code <= cs_recent_chars[i].last)
            return strcmp(cs_recent_chars[i].category, "No") != 0;
    return in_categories(code, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_NL) ||
           utf8proc_category(code) == UTF8PROC_CATEGORY_PC ||
           in_ranges(code, word_symbols, CS_LENGTH(word_symbols));
}

cs_str cs_trim_left(cs_str text) {
    while (text.length > 0 && cs_is_space(cs_char_at(text.data))) {
        size_t length = cs_char_length(*text.data);
        text = (cs_str){text.data + length, text.length - length};
    }
    return text;
}

cs_str cs_trim_right(cs_str text) {
    while (text.length > 0) {
        const char *last = cs_previous_char(text.data + text.length);
        if (!cs_is_space(cs_char_at(last)))
            break;
        text.length = (size_t)(last - text.data);
    }
    return text;
}

static utf8proc_option_t options_of(cs_normal_form form) {
    bool composed = form == CS_NFC || form == CS_NFKC;
    bool compatible = form == CS_NFKC || form == CS_NFKD;
    return UTF8PROC_STABLE | (composed ? UTF8PROC_COMPOSE : UTF8PROC_DECOMPOSE) |
           (compatible ? UTF8PROC_COMPAT : 0);
}

static cs_status normalize_run(cs_text *out, const char *start, const char *end,
                               cs_normal_form form) {
    utf8proc_uint8_t *result;
    utf8proc_ssize_t length =
        utf8proc_map((const utf8proc_uint8_t *)start, end - start, &result, options_of(form));
    if (length < 0)
        return cs_fail(CS_SYSTEM, "cannot normalize the text: %s", utf8proc_errmsg(length));
    cs_text_append(out, result, (size_t)length);
    free(result);
    return CS_OK;
}

static bool needs_normalizing(const char *at) {
    return (uint8_t)*at >= 0x80 &&
           !in_ranges(cs_char_at(at), never_normalized, CS_LENGTH(never_normalized));
}

cs_status cs_normalize(cs_text *out, cs_str text, cs_normal_form form) {
    const char *at = text.data, *end = at + text.length;
    while (at < end) {
        const char *plain = at;
        while (at < end && !needs_normalizing(at))
            at += cs_char_length(*at);
        bool may_take_accent = at < end && at > plain && (uint8_t)at[-1] < 0x80;
        const char *run = may_take_accent ? at - 1 : at;
        cs_text_append(out, plain, (size_t)(run - plain));
        while (at < end && needs_normalizing(at))
            at += cs_char_length(*at);
        if (run < at)
            CS_TRY(normalize_run(out, run, at, form));
    }
    return CS_OK;
}

/* Only marks, Hangul's vowels and finals, and a few letters beyond the first plane compose with
 * the character before them. */
bool cs_is_stable(cs_char code, cs_normal_form form) {
    if (code < 0x80)
        return true;
    if (code > 0xffff || (code >= 0x1160 && code <= 0x11ff) ||
        in_categories(code, UTF8PROC_CATEGORY_MN, UTF8PROC_CATEGORY_ME))
        return false;
    cs_char parts[4];
    utf8proc_ssize_t count =
        utf8proc_decompose_char(code, parts, CS_LENGTH(parts), options_of(form), NULL);
    if (count < 1 || count > (utf8proc_ssize_t)CS_LENGTH(parts))
        return false;
    return utf8proc_normalize_utf32(parts, count, options_of(form)) == 1 && parts[0] == code;
}

cs_char cs_lower_char(cs_char code) {
    return code == DOTTED_CAPITAL_I ? -1 : utf8proc_tolower(code);
}

void cs_lowercase(cs_text *out, cs_str text) {
    for (size_t at = 0; at < text.length; at += cs_char_length(text.data[at])) {
        char bytes[4];
        cs_char lower = cs_lower_char(cs_char_at(text.data + at));
        if (lower < 0)
            cs_text_add(out, "i\u0307");
        else
            cs_text_append(out, bytes, cs_char_write(bytes, lower));
    }
}

/* Printable Latin-1 stands for itself. The other 68 bytes are numbered from U+0100. */
static cs_char char_of_byte(uint8_t byte) {
    if (byte <= ' ')
        return 0x100 + byte;
    if (byte >= 0x7f && byte <= 0xa0)
        return 0x121 + (byte - 0x7f);
    return byte == 0xad ? 0x143 : byte;
}

void cs_spell_bytes(cs_text *out, cs_str text) {
    char batch[256];
    for (size_t at = 0; at < text.length;) {
        size_t length = 0;
        for (; at < text.length && length + 2 <= sizeof batch; at++) {
            cs_char code = char_of_byte((uint8_t)text.data[at]);
            if (code >= 0x80)
                batch[length++] = (char)(0xc0 | code >> 6);
            batch[length++] = (char)(code < 0x80 ? code : 0x80 | (code & 0x3f));
        }
        cs_text_append(out, batch, length);
    }
}
