/* From a path to a URL, and the headers that sign a request to it. */
#include "storage/s3/request.h"

#include "base/memory.h"

#include <stdio.h>
#include <string.h>
#include <time.h>

#define MAX_KEY 1024

const char *cs_s3_key(const char *path) {
    const char *end = strchrnul(path + strlen(CS_S3_SCHEME), '/');
    return end + (*end != '\0');
}

cs_status cs_s3_resolve(cs_path *resolved, const char *path) {
    const char *at = cs_starts_with(path, CS_S3_SCHEME) ? path + strlen(CS_S3_SCHEME) : "";
    size_t length = strspn(at, CS_WORD_CHARACTERS ".-");
    if (length == 0 || *at == '.' || (at[length] != '/' && at[length] != '\0'))
        return cs_fail(CS_INVALID,
                       "%s: not of the form s3://bucket/key; in Python, give it as a str, since "
                       "pathlib drops a slash",
                       path);
    cs_path clean, above;
    CS_TRY(cs_path_printf(&clean, "%.*s", (int)(at + length - path), path));
    for (at += length; *(at += strspn(at, "/")); at += length) {
        length = strcspn(at, "/");
        above = clean;
        if (length == 2 && cs_starts_with(at, ".."))
            CS_TRY(cs_path_parent(&clean, above.text));
        else if (length != 1 || *at != '.')
            CS_TRY(cs_path_printf(&clean, "%s/%.*s", above.text, (int)length, at));
    }
    if (strlen(cs_s3_key(clean.text)) > MAX_KEY)
        return cs_fail(CS_INVALID, "%.200s...: a key has at most %d bytes", path, MAX_KEY);
    *resolved = clean;
    return CS_OK;
}

/* The bucket goes in the host's name at AWS, unless its certificate would not cover that name. */
static cs_status make_url(cs_path *url, const cs_s3_settings *settings,
                          const cs_s3_request *request) {
    const char *bucket = request->path + strlen(CS_S3_SCHEME), *region = settings->region.text;
    const char *style = settings->addressing_style.text;
    int length = (int)strcspn(bucket, "/");
    cs_path endpoint = settings->endpoint;
    bool is_aws = !endpoint.text[0];
    if (is_aws)
        CS_TRY(cs_path_printf(&endpoint, "https://s3.%s.amazonaws.com%s", region,
                              cs_starts_with(region, "cn-") ? ".cn" : ""));
    bool is_label = (int)strspn(bucket, "abcdefghijklmnopqrstuvwxyz0123456789-") == length;
    bool is_in_host = is_label && (is_aws ? strcmp(style, "path") != 0 : !strcmp(style, "virtual"));
    const char *host = strstr(endpoint.text, "//") + 2;
    CS_TRY(is_in_host ? cs_path_printf(url, "%.*s%.*s.%s", (int)(host - endpoint.text),
                                       endpoint.text, length, bucket, host)
                      : cs_path_printf(url, "%s/%.*s", endpoint.text, length, bucket));
    if (is_in_host || !request->is_for_bucket)
        CS_TRY(cs_url_append(url, "/", "/"));
    return request->is_for_bucket ? CS_OK : cs_url_append(url, cs_s3_key(request->path), "/");
}

static cs_label hex(cs_sha256 digest) {
    cs_label digits;
    for (size_t i = 0; i < sizeof digest.bytes; i++)
        snprintf(digits.text + 2 * i, 3, "%02x", digest.bytes[i]);
    return digits;
}

static cs_status hash_body(cs_label *digits, const cs_s3_library *library, const cs_s3_body *body) {
    void *hash = library->hash_begin();
    if (!hash)
        return cs_out_of_memory();
    if (!body->read)
        library->hash_add(hash, body->data, body->size);
    cs_status status = CS_OK;
    char buffer[32 * CS_KIB];
    for (uint64_t done = 0; body->read && status == CS_OK && done < body->size;
         done += sizeof buffer) {
        size_t step = CS_MIN(body->size - done, sizeof buffer);
        if ((status = body->read(body->user, done, buffer, step)) == CS_OK)
            library->hash_add(hash, buffer, step);
    }
    *digits = hex(library->hash_end(hash));
    return status;
}

static cs_status add_header(cs_names *headers, const char *name, const char *value, size_t length) {
    CS_SCOPED(cs_text) line = {0};
    cs_text_printf(&line, "%s:%.*s", name, (int)length, value);
    CS_TRY(cs_text_status(&line));
    return cs_names_add(headers, line.data);
}

static int by_header_name(const void *left, const void *right) {
    const char *a = *(const char *const *)left, *b = *(const char *const *)right;
    size_t a_length = strcspn(a, ":"), b_length = strcspn(b, ":");
    int order = memcmp(a, b, CS_MIN(a_length, b_length));
    return order != 0 ? order : (a_length > b_length) - (a_length < b_length);
}

/* A signature covers the canonical request: the method, path, query, headers and body's hash. */
static cs_status authorize(cs_names *headers, const cs_s3_library *library,
                           const cs_s3_settings *settings, const cs_s3_request *request,
                           const char *path, const char *stamp) {
    const cs_s3_credentials *keys = &settings->credentials;
    cs_label body_hash, request_hash;
    CS_TRY(hash_body(&body_hash, library, &request->body));
    CS_TRY(add_header(headers, "x-amz-content-sha256", body_hash.text, strlen(body_hash.text)));
    CS_TRY(add_header(headers, "x-amz-date", stamp, strlen(stamp)));
    if (keys->token[0])
        CS_TRY(add_header(headers, "x-amz-security-token", keys->token, strlen(keys->token)));
    qsort((void *)headers->items, headers->count, sizeof *headers->items, by_header_name);

    CS_SCOPED(cs_text) canonical = {0}, names = {0}, value = {0};
    cs_text_printf(&canonical, "%s\n%s\n%s\n", request->method, path,
                   request->query ? request->query : "");
    for (size_t i = 0; i < headers->count; i++) {
        const char *line = headers->items[i];
        cs_text_printf(&canonical, "%s\n", line);
        cs_text_printf(&names, "%s%.*s", i > 0 ? ";" : "", (int)strcspn(line, ":"), line);
    }
    CS_TRY(cs_text_status(&names));
    cs_text_printf(&canonical, "\n%s\n%s", names.data, body_hash.text);
    CS_TRY(cs_text_status(&canonical));
    CS_TRY(
        hash_body(&request_hash, library, &(cs_s3_body){canonical.length, .data = canonical.data}));

    cs_label day = cs_label_printf("%.8s", stamp);
    cs_path scope, statement, secret;
    CS_TRY(cs_path_printf(&scope, "%s/%s/s3/aws4_request", day.text, settings->region.text));
    CS_TRY(cs_path_printf(&statement, "AWS4-HMAC-SHA256\n%s\n%s\n%s", stamp, scope.text,
                          request_hash.text));
    CS_TRY(cs_path_printf(&secret, "AWS4%s", keys->secret.text));
    cs_sha256 key = library->hmac(secret.text, strlen(secret.text), day.text);
    for (const char *const *step =
             CS_WORDS(settings->region.text, "s3", "aws4_request", statement.text);
         *step; step++)
        key = library->hmac(key.bytes, sizeof key.bytes, *step);
    cs_text_printf(&value, "AWS4-HMAC-SHA256 Credential=%s/%s, SignedHeaders=%s, Signature=%s",
                   keys->key_id.text, scope.text, names.data, hex(key).text);
    CS_TRY(cs_text_status(&value));
    return add_header(headers, "authorization", value.data, value.length);
}

cs_status cs_s3_sign(cs_s3_signed *result, const cs_s3_library *library,
                     const cs_s3_settings *settings, const cs_s3_request *request,
                     const char *range, time_t now) {
    cs_names *headers = &result->headers;
    *headers = (cs_names){0};
    cs_path url;
    CS_TRY(make_url(&url, settings, request));
    CS_TRY(cs_path_printf(&result->url, "%s%s%s", url.text, request->query ? "?" : "",
                          request->query ? request->query : ""));
    const char *host = strstr(url.text, "//") + 2, *path = strchr(host, '/');
    CS_TRY(add_header(headers, "host", host, (size_t)(path - host)));
    for (size_t i = 0; i < CS_S3_MAX_HEADERS; i++)
        if (request->headers[i])
            CS_TRY(cs_names_add(headers, request->headers[i]));
    if (range)
        CS_TRY(cs_names_add(headers, range));
    char stamp[sizeof "20300131T120000Z"];
    struct tm utc;
    strftime(stamp, sizeof stamp, "%Y%m%dT%H%M%SZ", gmtime_r(&now, &utc));
    return settings->credentials.key_id.text[0]
               ? authorize(headers, library, settings, request, path, stamp)
               : CS_OK;
}

void cs_s3_signed_free(cs_s3_signed *self) {
    cs_names_free(&self->headers);
}
