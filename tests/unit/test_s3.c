/* Addresses are only worked out here. Nothing is sent. */
#include "support.h"

#include "storage/s3/request.h"

static cs_path url_of(const char *path, const char *region, const char *endpoint,
                      const char *style) {
    static cs_s3_settings settings;
    settings.region = cs_label_printf("%s", region);
    settings.addressing_style = cs_label_printf("%s", style);
    assert_ok(cs_path_printf(&settings.endpoint, "%s", endpoint));
    CS_SCOPED(cs_s3_signed) request = {0};
    assert_ok(
        cs_s3_sign(&request, NULL, &settings, &(cs_s3_request){"GET", .path = path}, NULL, 0));
    return request.url;
}

Test(s3, addresses_are_those_of_the_aws_command_line) {
    const char *const cases[][5] = {
        {"s3://b-1/a b+%/é", "eu-west-1", "", "",
         "https://b-1.s3.eu-west-1.amazonaws.com/a%20b%2B%25/%C3%A9"},
        {"s3://b.c/k", "us-east-1", "", "", "https://s3.us-east-1.amazonaws.com/b.c/k"},
        {"s3://b/k", "cn-north-1", "", "path", "https://s3.cn-north-1.amazonaws.com.cn/b/k"},
        {"s3://b/k", "auto", "http://store.test:9000/s3", "", "http://store.test:9000/s3/b/k"},
        {"s3://b/k", "auto", "https://store.test", "virtual", "https://b.store.test/k"},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        cs_path url = url_of(cases[i][0], cases[i][1], cases[i][2], cases[i][3]);
        cr_assert_str_eq(url.text, cases[i][4]);
    }
}

Test(s3, a_place_has_one_resolved_path) {
    cs_path path;
    assert_ok(cs_s3_resolve(&path, "s3://b//x/./y/../z/"));
    cr_assert_str_eq(path.text, "s3://b/x/z");
    assert_ok(cs_s3_resolve(&path, "s3://b/../.."));
    cr_assert_str_eq(path.text, "s3://b");
    for (const char *const *bad = CS_WORDS("s3:", "s3:/b/k", "s3://", "s3://../k", "s3://u@h/k",
                                           "s3://h:1/k", "s3://b?/k");
         *bad; bad++)
        cr_assert_eq(cs_s3_resolve(&path, *bad), CS_INVALID, "%s", *bad);
}
