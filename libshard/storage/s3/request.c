#include "storage/s3/request.h"

#include "base/clock.h"
#include "base/memory.h"
#include "storage/storage.h"

#include <assert.h>
#include <inttypes.h>
#include <locale.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#define STALL_SECONDS 60.0
#define FIRST_PAUSE 0.05
#define LONGEST_PAUSE 20.0
#define TRIES_WITHOUT_CONTACT 3 /* so that a mistyped endpoint does not take long to fail */
#define MAX_ANSWER (16 * CS_MIB)

/* ---- What the process keeps between requests ---- */

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* guards what follows */
static const cs_s3_library *library;
static void *idle_sessions[64];
static size_t idle_count;
static pid_t sessions_owner; /* a forked child must not use its parent's connections */
static struct {
    cs_label bucket, region;
} moved[8]; /* buckets that turned out to be in another region than the settings say */
static size_t moved_count;
static atomic_bool has_answered;

static cs_status borrow_session(void **session) {
    pthread_mutex_lock(&lock);
    cs_status status = CS_OK;
    if (!library)
        status =
            cs_module_find((const void **)&library, "s3", CS_S3_LIBRARY_SYMBOL, CS_MODULE_PRIVATE);
    if (sessions_owner != getpid())
        idle_count = 0;
    sessions_owner = getpid();
    if (status == CS_OK)
        *session = idle_count > 0 ? idle_sessions[--idle_count] : library->http->open();
    pthread_mutex_unlock(&lock);
    CS_TRY(status);
    return *session ? CS_OK : cs_out_of_memory();
}

static void return_session(void *session) {
    pthread_mutex_lock(&lock);
    if (idle_count < CS_LENGTH(idle_sessions))
        idle_sessions[idle_count++] = session;
    else
        library->http->close(session);
    pthread_mutex_unlock(&lock);
}

/* Notes that the path's bucket is in `region`; or unless `is_news`, recalls where it is. */
static void match_region(cs_label *region, const char *path, bool is_news) {
    const char *name = path + strlen(CS_S3_SCHEME);
    cs_label bucket = cs_label_printf("%.*s", (int)strcspn(name, "/"), name);
    pthread_mutex_lock(&lock);
    size_t i = 0;
    while (i < CS_LENGTH(moved) && strcmp(moved[i].bucket.text, bucket.text) != 0)
        i++;
    if (is_news) {
        i = i < CS_LENGTH(moved) ? i : moved_count++ % CS_LENGTH(moved);
        moved[i].bucket = bucket;
        moved[i].region = *region;
    } else if (i < CS_LENGTH(moved)) {
        *region = moved[i].region;
    }
    pthread_mutex_unlock(&lock);
}

/* ---- One try ---- */

typedef struct {
    const cs_s3_request *request;
    cs_s3_reply *reply;
    cs_s3_settings settings;
    uint64_t received; /* of `into`, over all tries */
    struct {
        uint64_t sent, range_start;
        time_t date, modified;
        double last_heard, retry_after;
        cs_label region, root, error;
        bool may_retry, has_no_contact;
        cs_status verdict; /* of a callback that ended it */
        char reason[CS_MESSAGE_SIZE];
    } try;
} exchange;

static const char *after(const char *line, const char *start) {
    size_t length = strlen(start);
    return strncasecmp(line, start, length) == 0 ? line + length + strspn(line + length, " ")
                                                 : NULL;
}

static time_t parse_date(const char *text) {
    struct tm utc = {0};
    locale_t english = newlocale(LC_TIME_MASK, "C", (locale_t)0);
    bool is_date = english && strptime_l(text, "%a, %d %b %Y %H:%M:%S", &utc, english);
    if (english)
        freelocale(english);
    return is_date ? timegm(&utc) : 0;
}

static void on_header(void *user, const char *data, size_t size) {
    exchange *self = user;
    cs_s3_reply *reply = self->reply;
    cs_label line = cs_label_printf("%.*s", (int)size, data);
    line.text[strcspn(line.text, "\r\n")] = '\0';
    self->try.last_heard = cs_now();
    const char *value;
    if ((value = after(line.text, "HTTP/")))
        reply->code = strtol(value + strcspn(value, " "), NULL, 10);
    else if ((value = after(line.text, "etag:")))
        reply->etag = cs_label_printf("%s", value);
    else if ((value = after(line.text, CS_S3_JOB_HEADER)))
        reply->job = cs_label_printf("%s", value);
    else if ((value = after(line.text, "content-length:")))
        reply->size = strtoull(value, NULL, 10);
    else if ((value = after(line.text, "content-range:")))
        self->try.range_start = strtoull(value + strcspn(value, "0123456789"), NULL, 10);
    else if ((value = after(line.text, "date:")))
        self->try.date = parse_date(value);
    else if ((value = after(line.text, "last-modified:")))
        self->try.modified = parse_date(value);
    else if ((value = after(line.text, "retry-after:")))
        self->try.retry_after = (double)strtol(value, NULL, 10);
    else if ((value = after(line.text, "x-amz-bucket-region:")))
        self->try.region = cs_label_printf("%s", value);
}

/* Keeps the message, which libcurl's own is about to replace. */
static bool goes_on(exchange *self, cs_status status) {
    if (status != CS_OK) {
        self->try.verdict = status;
        snprintf(self->try.reason, sizeof self->try.reason, "%s", cs_last_error());
    }
    return status == CS_OK;
}

static bool is_success(const cs_s3_reply *reply) {
    return reply->code >= 200 && reply->code < 300;
}

static cs_status take_range(exchange *self, const char *data, size_t size) {
    const cs_s3_request *request = self->request;
    if (self->try.range_start != request->offset + self->received ||
        size > request->size - self->received)
        return cs_fail(CS_SYSTEM, "the server sent another range than was asked for");
    memcpy((char *)request->into + self->received, data, size);
    self->received += size;
    self->try.range_start += size;
    return CS_OK;
}

static bool on_body(void *user, const char *data, size_t size) {
    exchange *self = user;
    cs_text *body = &self->reply->body;
    self->try.last_heard = cs_now();
    if (self->request->into && is_success(self->reply))
        return goes_on(self, take_range(self, data, size));
    if (body->length + size > MAX_ANSWER)
        return goes_on(self, cs_fail(CS_SYSTEM, "the server's answer is too long"));
    cs_text_append(body, data, size);
    return goes_on(self, cs_text_status(body));
}

static bool on_upload(void *user, char *data, size_t *size) {
    exchange *self = user;
    const cs_s3_body *body = &self->request->body;
    uint64_t offset = self->try.sent;
    *size = CS_MIN(*size, body->size - offset);
    self->try.sent += *size;
    self->try.last_heard = cs_now();
    if (body->read)
        return goes_on(self, body->read(body->user, offset, data, *size));
    if (*size > 0)
        memcpy(data, body->data + offset, *size);
    return true;
}

static bool on_tick(void *user) {
    exchange *self = user;
    return cs_now() - self->try.last_heard < STALL_SECONDS ||
           goes_on(self, cs_fail(CS_TIMED_OUT, "the server was silent for %g s", STALL_SECONDS));
}

/* Only the code of an error is kept. Its text may quote the request, with its session token. */
static cs_status note_outline(void *user, const char *path, const char *text) {
    exchange *self = user;
    if (!*path)
        self->try.root = cs_label_printf("%s", text);
    else if (strcmp(path, "Code") == 0 && strcmp(self->try.root.text, "Error") == 0)
        self->try.error = cs_label_printf("%.*s", (int)strspn(text, CS_WORD_CHARACTERS), text);
    return CS_OK;
}

static const char *meaning(const exchange *self) {
    const char *error = self->try.error.text;
    long code = self->reply->code;
    if (strcmp(error, "NoSuchBucket") == 0)
        return "there is no such bucket";
    if (strcmp(error, "NoSuchUpload") == 0)
        return "the upload was aborted; is another job writing the same output?";
    if (strcmp(error, "RequestTimeTooSkewed") == 0)
        return "this machine's clock is wrong; set it";
    if (strcmp(error, "ExpiredToken") == 0)
        return "the credentials have expired; renew them";
    if (code == 401 || code == 403)
        return self->settings.credentials.key_id.text[0]
                   ? "access is denied; check the AWS credentials, and what they may do there"
                   : "access is denied, and no AWS credentials were found; set AWS_PROFILE, or "
                     "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY";
    if (code >= 300 && code < 400)
        return "the server points to another address, which is not followed; check AWS_REGION and "
               "AWS_ENDPOINT_URL";
    if (code == 501)
        return "the server lacks a feature that is needed, such as conditional writes";
    return code >= 500 || code < 300 ? "the server failed" : "the server refused the request";
}

static cs_status explain_refusal(exchange *self) {
    const char *error = self->try.error.text;
    long code = self->reply->code;
    cs_label *region = &self->try.region;
    bool has_moved = code < 500 && cs_s3_is_region(region->text) &&
                     strcmp(region->text, self->settings.region.text) != 0;
    if (has_moved)
        match_region(region, self->request->path, true);
    /* The answer to HEAD has no body, so its 400 may be an expired token too. */
    bool has_expired = strcmp(error, "ExpiredToken") == 0 || (code == 400 && !*error && !has_moved);
    if (has_expired)
        cs_s3_settings_forget(true);
    self->try.may_retry =
        has_moved || has_expired || code < 300 || code == 408 || code == 429 ||
        (code >= 500 && code != 501) ||
        cs_is_among(error, CS_WORDS("RequestTimeout", "ConditionalRequestConflict",
                                    "OperationAborted", "XAmzContentSHA256Mismatch"));
    return cs_fail(CS_SYSTEM, "%s (HTTP %ld%s%s)", meaning(self), code, *error ? " " : "", error);
}

static cs_status judge(exchange *self) {
    const cs_s3_request *request = self->request;
    cs_s3_reply *reply = self->reply;
    const cs_text *body = &reply->body;
    if (self->try.date && self->try.modified)
        reply->age = self->try.date - self->try.modified;
    bool is_xml = (request->root || !is_success(reply)) &&
                  library->parse_xml(body->data, body->length, note_outline, self) == CS_OK;
    if ((reply->code == request->expected[0] || reply->code == request->expected[1]) &&
        strcmp(self->try.error.text, "NoSuchBucket") != 0)
        return CS_OK;
    /* Completing and copying answer 200 at once, and may then fail in the body. */
    if (!is_success(reply) || self->try.error.text[0])
        return explain_refusal(self);
    self->try.may_retry = request->into ? self->received < request->size : request->root && !is_xml;
    if (self->try.may_retry)
        return cs_fail(CS_SYSTEM, "the answer ended early, or is not S3's");
    if (request->root && strcmp(self->try.root.text, request->root) != 0)
        return cs_fail(CS_SYSTEM, "the answer is not S3's; check AWS_ENDPOINT_URL");
    return request->visit
               ? library->parse_xml(body->data, body->length, request->visit, request->user)
               : CS_OK;
}

static cs_status transmit(exchange *self, void *session) {
    const cs_s3_request *request = self->request;
    cs_label range =
        cs_label_printf("range:bytes=%" PRIu64 "-%" PRIu64, request->offset + self->received,
                        request->offset + request->size - 1);
    CS_SCOPED(cs_s3_signed) ready = {0};
    CS_TRY(cs_s3_sign(&ready, library, &self->settings, request, request->into ? range.text : NULL,
                      time(NULL)));
    const char *headers[CS_S3_MAX_HEADERS + 8] = {"Expect:"}; /* libcurl's costs a round trip */
    assert(ready.headers.count + 1 < CS_LENGTH(headers));
    for (size_t i = 0; i < ready.headers.count; i++)
        headers[i + 1] = ready.headers.items[i];
    const char *ca_bundle = self->settings.ca_bundle.text, *location;
    cs_http_request http = {
        .url = ready.url.text,
        .method = request->method,
        .ca_file = *ca_bundle ? ca_bundle : NULL,
        .headers = headers,
        .upload = cs_is_among(request->method, CS_WORDS("PUT", "POST")) ? on_upload : NULL,
        .upload_size = request->body.size,
        .header = on_header,
        .body = on_body,
        .tick = on_tick,
        .user = self};
    self->try.last_heard = cs_now();
    cs_http_outcome outcome = library->http->send(session, &http, &location, cs_set_error);
    if (self->reply->code != 0)
        has_answered = true;
    if (self->try.verdict != CS_OK) {
        self->try.may_retry = self->try.verdict == CS_TIMED_OUT;
        return cs_fail(self->try.verdict, "%s", self->try.reason);
    }
    if (outcome == CS_HTTP_ANSWERED || (request->into && self->received == request->size))
        return judge(self);
    self->try.may_retry = outcome != CS_HTTP_WILL_NOT_WORK;
    self->try.has_no_contact = outcome == CS_HTTP_NO_CONTACT && !has_answered;
    return CS_SYSTEM;
}

static cs_status try_once(exchange *self) {
    memset(&self->try, 0, sizeof self->try);
    cs_s3_reply_free(self->reply);
    const cs_s3_guard *guard = &self->request->guard;
    if (guard->check)
        CS_TRY(guard->check(guard->user));
    CS_TRY(cs_s3_settings_get(&self->settings));
    match_region(&self->settings.region, self->request->path, false);
    void *session = NULL;
    CS_TRY(borrow_session(&session));
    cs_status status = transmit(self, session);
    return_session(session);
    return status;
}

/* ---- Retries ---- */

/* The pauses double, and are random in their upper half so that ranks do not come back together. A
 * read resumes at the first byte that it lacks, and a try that brings new bytes does not count. */
static cs_status persevere(exchange *self) {
    double pause = FIRST_PAUSE;
    for (int tries = 1;; tries++) {
        uint64_t before = self->received;
        cs_status status = try_once(self);
        if (status == CS_OK || !self->try.may_retry)
            return status;
        if (self->received > before) {
            tries = 0;
            pause = FIRST_PAUSE;
        }
        if (tries >= self->settings.attempts ||
            (self->try.has_no_contact && tries >= TRIES_WITHOUT_CONTACT))
            return cs_blame(status, "giving up after try %d", tries);
        double share = 0.5 + (double)(cs_staging_new_job() % 512) / 1024;
        struct timespec wait =
            cs_timespec(CS_MIN(CS_MAX(pause * share, self->try.retry_after), LONGEST_PAUSE));
        nanosleep(&wait, NULL);
        pause = CS_MIN(2 * pause, LONGEST_PAUSE);
    }
}

cs_status cs_s3_send(cs_s3_reply *reply, const cs_s3_request *request) {
    CS_WATCH_CALL(cs_is_among(request->method, CS_WORDS("GET", "HEAD")) ? "reading" : "writing",
                  request->path);
    char earlier[CS_MESSAGE_SIZE];
    snprintf(earlier, sizeof earlier, "%s", cs_last_error());
    *reply = (cs_s3_reply){0};
    CS_TRY(cs_blame(persevere(&(exchange){request, reply, .received = 0}), "%s", request->path));
    cs_set_error("%s", earlier);
    return CS_OK;
}

void cs_s3_reply_free(cs_s3_reply *reply) {
    cs_text_free(&reply->body);
    *reply = (cs_s3_reply){0};
}
