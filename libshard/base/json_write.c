#include "base/json_write.h"

#include <inttypes.h>
#include <math.h>

static void append_quoted(cs_text *text, const char *value) {
    cs_text_add(text, "\"");
    const char *plain = value;
    while (*value) {
        unsigned char first = (unsigned char)*value;
        size_t length = first < 0x80 ? 1 : cs_utf8_length(value);
        if (length > 0 && first >= 0x20 && first != '"' && first != '\\') {
            value += length;
            continue;
        }
        cs_text_append(text, plain, (size_t)(value - plain));
        if (first == '"' || first == '\\')
            cs_text_printf(text, "\\%c", first);
        else
            cs_text_printf(text, "\\u%04x", length > 0 ? first : 0xfffdu);
        plain = ++value;
    }
    cs_text_add(text, plain);
    cs_text_add(text, "\"");
}

static void break_line(cs_json_writer *json, int depth) {
    cs_text_add(&json->text, "\n");
    while (depth-- > 0)
        cs_text_add(&json->text, "  ");
}

static void begin_value(cs_json_writer *json, const char *key) {
    bool own_line = json->depth > 0 && json->depth <= json->line_depth;
    if (json->has_members)
        cs_text_add(&json->text, json->line_depth > 0 && !own_line ? ", " : ",");
    if (own_line)
        break_line(json, json->depth);
    if (key) {
        append_quoted(&json->text, key);
        cs_text_add(&json->text, json->line_depth > 0 ? ": " : ":");
    }
    json->has_members = true;
}

static void begin_container(cs_json_writer *json, const char *key, const char *bracket) {
    begin_value(json, key);
    cs_text_add(&json->text, bracket);
    json->depth++;
    json->has_members = false;
}

static void end_container(cs_json_writer *json, const char *bracket) {
    if (json->has_members && json->depth <= json->line_depth)
        break_line(json, json->depth - 1);
    cs_text_add(&json->text, bracket);
    json->has_members = true;
    if (--json->depth == 0 && json->line_depth > 0)
        cs_text_add(&json->text, "\n");
}

void cs_json_begin_object(cs_json_writer *json, const char *key) {
    begin_container(json, key, "{");
}

void cs_json_end_object(cs_json_writer *json) {
    end_container(json, "}");
}

void cs_json_begin_array(cs_json_writer *json, const char *key) {
    begin_container(json, key, "[");
}

void cs_json_end_array(cs_json_writer *json) {
    end_container(json, "]");
}

static void put_literal(cs_json_writer *json, const char *key, const char *literal) {
    begin_value(json, key);
    cs_text_add(&json->text, literal);
}

void cs_json_put_string(cs_json_writer *json, const char *key, const char *value) {
    begin_value(json, key);
    if (value)
        append_quoted(&json->text, value);
    else
        cs_text_add(&json->text, "null");
}

void cs_json_put_count(cs_json_writer *json, const char *key, uint64_t value) {
    char digits[sizeof "18446744073709551615"] = "", *first = digits + sizeof digits - 1;
    do /* without printf, which is slow for the millions that headers have */
        *--first = (char)('0' + value % 10);
    while ((value /= 10) > 0);
    put_literal(json, key, first);
}

void cs_json_put_counts(cs_json_writer *json, const char *key, const int64_t *values, int count) {
    cs_json_begin_array(json, key);
    for (int i = 0; i < count; i++)
        cs_json_put_count(json, NULL, (uint64_t)values[i]);
    cs_json_end_array(json);
}

void cs_json_put_real(cs_json_writer *json, const char *key, double value) {
    put_literal(json, key, isfinite(value) ? cs_label_printf("%.17g", value).text : "null");
}

void cs_json_put_bool(cs_json_writer *json, const char *key, bool value) {
    put_literal(json, key, value ? "true" : "false");
}

void cs_json_put_hex(cs_json_writer *json, const char *key, uint32_t value) {
    put_literal(json, key, cs_label_printf("\"%08" PRIx32 "\"", value).text);
}
