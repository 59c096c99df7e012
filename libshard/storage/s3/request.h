/* Requests to S3: addresses, signatures, retries, and what refusals mean. Any thread may send. */
#ifndef CS_S3_REQUEST_H
#define CS_S3_REQUEST_H

#include "storage/s3/library.h"
#include "storage/s3/settings.h"

#define CS_S3_SCHEME "s3://"

/* Paths here are resolved: s3://bucket or s3://bucket/key, with no empty, "." or ".." names. */
cs_status cs_s3_resolve(cs_path *resolved, const char *path);
/* What follows the bucket and its slash. */
const char *cs_s3_key(const char *path);

/* The body of a request: `data`, or what `read` gives, as often as it is asked. */
typedef struct {
    uint64_t size;
    const char *data;
    cs_status (*read)(void *user, uint64_t offset, char *data, size_t size);
    void *user;
} cs_s3_body;

/* What must hold just before each try of a request. Retries may outlast an outage of minutes, so
 * one check before the first would not do. A zeroed one checks nothing. */
typedef struct {
    cs_status (*check)(const void *user);
    const void *user;
} cs_s3_guard;

#define CS_S3_MAX_HEADERS 4

typedef struct {
    const char *method, *path;
    bool is_for_bucket; /* the path's key is only for messages */
    const char *query;  /* encoded and sorted, with "=" after each name; may be NULL */
    const char *headers[CS_S3_MAX_HEADERS]; /* "name:value", in lower case; any may be NULL */
    cs_s3_body body;
    /* Unless NULL, gets exactly the `size` bytes at `offset` of the object. */
    void *into;
    uint64_t offset, size;
    /* Unless NULL, the answer is XML with this root. `visit` sees it once it has come whole. */
    const char *root;
    cs_xml_visitor *visit;
    void *user;
    long expected[2]; /* status codes that are answers, and not failures */
    cs_s3_guard guard;
} cs_s3_request;

typedef struct {
    long code;
    cs_label etag; /* in its quotes */
    cs_label job;  /* the object's CS_S3_JOB_HEADER */
    uint64_t size;
    int64_t age; /* seconds since the object was written, by the server's clock */
    cs_text body;
} cs_s3_reply;

#define CS_S3_JOB_HEADER "x-amz-meta-coloshard-job:"

/* Tries until it has an answer. A success leaves the last error as it is. Free the reply always. */
cs_status cs_s3_send(cs_s3_reply *reply, const cs_s3_request *request);
void cs_s3_reply_free(cs_s3_reply *reply);

/* ---- sign.c ---- */

/* A request as it goes out. */
typedef struct {
    cs_path url;
    cs_names headers;
} cs_s3_signed;

/* By Signature Version 4, at `now`. `range` is one more header, or NULL. Free the result always. */
cs_status cs_s3_sign(cs_s3_signed *result, const cs_s3_library *library,
                     const cs_s3_settings *settings, const cs_s3_request *request,
                     const char *range, time_t now);
void cs_s3_signed_free(cs_s3_signed *self);

#endif
