#include "base/json_read.h"
#include "base/json_write.h"
#include "base/memory.h"
#include "storage/file.h"
#include "support.h"

#include <math.h>
#include <string.h>

/* A literal and its length, NULs included. */
#define BYTES(literal) literal, sizeof(literal) - 1

static cs_status parse_bytes(cJSON **object, const char *data, size_t size) {
    cs_text text = {0};
    cs_text_append(&text, data, size);
    cs_status status = cs_json_parse_object(object, &text);
    cs_text_free(&text);
    return status;
}

static cJSON *parse(const char *text) {
    cJSON *object;
    assert_ok(parse_bytes(&object, text, strlen(text)));
    return object;
}

static void assert_member(const cJSON *object, const char *key, const char *expected) {
    const char *value = cs_json_string(cs_json_get(object, key));
    cr_assert(value && strcmp(value, expected) == 0, "%s is %s", key, value ? value : "absent");
}

Test(json_read, refuses_malformed_text_with_the_cause) {
    static const struct {
        const char *text;
        size_t size;
        const char *cause;
    } cases[] = {
        {BYTES(""), "ends too soon"},
        {BYTES("{\"a\": [1, 2"), "ends too soon"},
        {BYTES("{\n\"a\": [1,\n]}"), "line 3: unexpected text"},
        {BYTES("{\n// note\n}"), "line 2: unexpected text"},
        {BYTES("{}\n{}"), "line 2: more text after the end"},
        {BYTES("[1]"), "expected a JSON object"},
        {BYTES("{\"a\": 1, \"b\": 2, \"a\": 1}"), "\"a\" is given twice"},
        {BYTES("{\"x\": [{\"b\": 1, \"\\u0062\": 2}]}"), "\"b\" is given twice"},
        {BYTES("{\"a\\u0000b\": 1}"), "NUL"},
        {BYTES("{\"path\": \"C:\\users\"}"), "four hexadecimal digits"},
        {BYTES("{}\0junk"), "NUL"},
        {BYTES("{\"Latin-1\": \"\xe9\"}"), "not UTF-8"},
        {BYTES("{\"overlong\": \"\xc0\xaf\"}"), "not UTF-8"},
        {BYTES("{\"surrogate\": \"\xed\xa0\x80\"}"), "not UTF-8"},
        {BYTES("{\"past Unicode\": \"\xf4\x90\x80\x80\"}"), "not UTF-8"},
        {BYTES("{\"cut\": \"\xe2\x82"), "not UTF-8"},
    };
    for (size_t i = 0; i < CS_LENGTH(cases); i++) {
        cJSON *object;
        assert_fails(parse_bytes(&object, cases[i].text, cases[i].size), CS_DAMAGED,
                     cases[i].cause);
        cr_assert_null(object, "%s", cases[i].text);
    }
}

Test(json_read, refuses_nesting_that_would_exhaust_the_stack) {
    static char text[1000000] = "{\"a\":";
    memset(text + 5, '[', sizeof text - 5);
    cJSON *object;
    assert_fails(parse_bytes(&object, text, sizeof text), CS_DAMAGED, "128 levels of nesting");
}

Test(json_read, takes_pythons_nan_and_infinity_as_null_outside_strings) {
    cJSON *object = parse("{\"slash\": \"\\\\\", \"a\": NaN, \"quote\": \"\\\" NaN\","
                          " \"b\": Infinity, \"c\": -Infinity, \"NaN\": \"\\\\u0000\"}");
    cr_assert(cJSON_IsNull(cs_json_get(object, "a")));
    cr_assert(cJSON_IsNull(cs_json_get(object, "b")));
    cr_assert(cJSON_IsNull(cs_json_get(object, "c")));
    assert_member(object, "quote", "\" NaN");
    assert_member(object, "NaN", "\\u0000");
    cJSON_Delete(object);
}

Test(json_read, reads_a_file_however_an_editor_saved_it) {
    static const struct {
        const char *data;
        size_t size;
    } files[] = {
        {BYTES("{\n\"k\":\"é\"}")},
        {BYTES("\xef\xbb\xbf{\r\n\"k\":\"é\"}")},
        {BYTES("{\r\"k\":\"é\"}")},
    };
    cs_path path = scratch_path("config.json");
    for (size_t i = 0; i < CS_LENGTH(files); i++) {
        write_file(path.text, files[i].data, files[i].size);
        cJSON *object;
        assert_ok(cs_json_load_object(&object, path.text));
        assert_member(object, "k", "é");
        cs_text text;
        assert_ok(cs_file_load(&text, path.text, 1000));
        assert_ok(cs_text_normalize(&text));
        cr_assert_str_eq(text.data, files[0].data, "file %zu", i);
        cJSON_Delete(object);
        cs_text_free(&text);
    }
}

Test(json_read, refuses_utf16_with_the_command_that_converts_it) {
    static const struct {
        const char *data;
        size_t size;
    } files[] = {
        {BYTES("\xff\xfe{\0\r\0\n\0\"\0k\0\"\0:\0\"\0\xe9\0\"\0}\0")},
        {BYTES("{\0\n\0\"\0k\0\"\0:\0\"\0\xe9\0\"\0}\0")},
        {BYTES("\xfe\xff\0{\0\n\0\"\0k\0\"\0:\0\"\0\xe9\0\"\0}")},
        {BYTES("\0{\0\n\0\"\0k\0\"\0:\0\"\0\xe9\0\"\0}")},
    };
    cs_path path = scratch_path("config.json");
    for (size_t i = 0; i < CS_LENGTH(files); i++) {
        write_file(path.text, files[i].data, files[i].size);
        cJSON *object;
        assert_fails(cs_json_load_object(&object, path.text), CS_DAMAGED,
                     i < 2 ? "iconv -f UTF-16LE -t UTF-8" : "iconv -f UTF-16BE -t UTF-8");
    }
}

Test(json_read, names_a_file_that_it_refuses) {
    cs_path path = scratch_path("config.json");
    cJSON *object;
    write_file(path.text, BYTES("\xff\xfe{\0}"));
    assert_fails(cs_json_load_object(&object, path.text), CS_DAMAGED,
                 "config.json: the text is in UTF-16");
    write_file(path.text, BYTES(""));
    assert_fails(cs_json_load_object(&object, path.text), CS_DAMAGED,
                 "config.json: the file is empty");
}

Test(json_read, counts_and_checksums_are_exact_or_refused) {
    cJSON *object = parse("{\"count\": 9007199254740991, \"hex\": \"00c0ffee\", \"neither\":"
                          " [9007199254740993, -1, 1.5, 1e999, true, null, \"7\", \"0c0ffee\","
                          " \"000c0ffee\", \"0xc0ffee\"]}");
    int64_t count = 0;
    uint32_t hex = 0;
    cr_assert(cs_json_count(cs_json_get(object, "count"), &count) && count == 9007199254740991);
    cr_assert(cs_json_hex(cs_json_get(object, "hex"), &hex) && hex == 0xc0ffee);
    cr_assert_not(cs_json_count(cs_json_get(object, "Count"), &count), "keys are case-sensitive");
    const cJSON *neither = cs_json_get(object, "neither");
    cr_assert_eq(cJSON_GetArraySize(neither), 10);
    for (int i = 0; i < 10; i++) {
        const cJSON *item = cJSON_GetArrayItem(neither, i);
        cr_assert_not(cs_json_count(item, &count) || cs_json_hex(item, &hex), "item %d", i);
    }
    cJSON_Delete(object);
}

static cs_status parse_shape(cs_shape *shape, const char *list) {
    cJSON *object = parse(cs_label_printf("{\"shape\": %s}", list).text);
    cs_status status = cs_json_shape(cs_json_get(object, "shape"), shape);
    cJSON_Delete(object);
    return status;
}

Test(json_read, shapes_cannot_overflow) {
    cs_shape shape;
    assert_ok(parse_shape(&shape, "[3, 0, 5000000000]"));
    cr_assert_str_eq(cs_shape_label(&shape).text, "[3, 0, 5000000000]");
    assert_ok(parse_shape(&shape, "[]"));
    cr_assert_eq(shape.ndim, 0);
    assert_fails(parse_shape(&shape, "[4294967296, 4294967296]"), CS_DAMAGED, "too large");
    assert_fails(parse_shape(&shape, "[0, 4294967296, 4294967296]"), CS_DAMAGED, "too large");
    assert_fails(parse_shape(&shape, "[2, -1]"), CS_DAMAGED, "not a size");
    assert_fails(parse_shape(&shape, "7"), CS_DAMAGED, "not a list");
    assert_fails(parse_shape(&shape, "[1,1,1,1,1,1,1,1,1]"), CS_UNSUPPORTED, "8 dimensions");
}

static void assert_written(cs_json_writer *json, const char *expected) {
    assert_ok(cs_text_status(&json->text));
    cr_assert(strcmp(json->text.data, expected) == 0, "wrote %s", json->text.data);
    cs_text_free(&json->text);
}

Test(json_write, escapes_strings_and_replaces_invalid_utf8) {
    cs_json_writer json = {0};
    cs_json_begin_object(&json, NULL);
    cs_json_put_string(&json, "a\"b", "\\ \n \x1f é \xff \xe2\x82");
    cs_json_end_object(&json);
    assert_written(&json, "{\"a\\\"b\":\"\\\\ \\u000a \\u001f é \\ufffd \\ufffd\\ufffd\"}");
}

Test(json_write, numbers_are_exact) {
    cs_json_writer json = {0};
    cs_json_begin_array(&json, NULL);
    cs_json_put_count(&json, NULL, UINT64_MAX);
    cs_json_put_real(&json, NULL, 0.1 + 0.2);
    cs_json_put_real(&json, NULL, NAN);
    cs_json_put_real(&json, NULL, -INFINITY);
    cs_json_put_hex(&json, NULL, 0xc0ffee);
    cs_json_end_array(&json);
    assert_written(&json, "[18446744073709551615,0.30000000000000004,null,null,\"00c0ffee\"]");
}

Test(json_write, breaks_lines_down_to_the_depth_asked_for) {
    const char *const expected[] = {
        "{\"shape\":[2,3],\"none\":[],\"tied\":true,\"family\":null}",
        "{\n  \"shape\": [2, 3],\n  \"none\": [],\n  \"tied\": true,\n  \"family\": null\n}\n",
        ("{\n  \"shape\": [\n    2,\n    3\n  ],\n  \"none\": [],\n  \"tied\": true,\n"
         "  \"family\": null\n}\n"),
    };
    for (int depth = 0; depth < 3; depth++) {
        cs_json_writer json = {.line_depth = depth};
        cs_json_begin_object(&json, NULL);
        cs_json_put_counts(&json, "shape", (const int64_t[]){2, 3}, 2);
        cs_json_put_counts(&json, "none", NULL, 0);
        cs_json_put_bool(&json, "tied", true);
        cs_json_put_string(&json, "family", NULL);
        cs_json_end_object(&json);
        assert_written(&json, expected[depth]);
    }
}
