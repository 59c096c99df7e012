#include "source/hub/client.h"

#include "base/clock.h"
#include "base/context.h"
#include "base/memory.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#define MOST_REDIRECTS 10
#define MOST_TRIES 6 /* in a row that bring nothing new */
#define FIRST_PAUSE 0.25
#define TICK 0.1

typedef struct {
    long code;
    uint64_t offset;                 /* of the next byte of the body */
    double retry_after, limit_reset; /* seconds, or 0 */
    cs_label error_code;
} reply;

typedef struct {
    cs_hub_client *client;
    const cs_hub_request *request;
    uint64_t position;
    reply reply;
    double last_heard, last_reported;
    cs_status verdict; /* of a callback that ended the request */
    char reason[CS_MESSAGE_SIZE];
    bool may_retry;
} transfer;

cs_status cs_hub_connect(cs_hub_client *client) {
    if (client->session)
        return CS_OK;
    if (client->settings.is_offline)
        return cs_fail(CS_SYSTEM, "not in the cache at %s, and HF_HUB_OFFLINE is set",
                       client->settings.cache.text);
    CS_TRY(cs_module_find((const void **)&client->library, "hub", CS_HUB_LIBRARY_SYMBOL,
                          CS_MODULE_PRIVATE));
    client->session = client->library->http->open();
    return client->session ? CS_OK : cs_out_of_memory();
}

void cs_hub_disconnect(cs_hub_client *client) {
    if (client->session)
        client->library->http->close(client->session);
    client->session = NULL;
}

cs_status cs_hub_report(const cs_hub_client *client) {
    return cs_progress(&client->context, client->activity, client->done, client->total);
}

cs_status cs_hub_pause(const cs_hub_client *client, double seconds) {
    for (double end = cs_now() + seconds; cs_now() < end;) {
        CS_TRY(cs_hub_report(client));
        struct timespec step = cs_timespec(CS_MIN(seconds, TICK));
        nanosleep(&step, NULL);
    }
    return CS_OK;
}

static const char *after(const char *line, const char *start) {
    size_t length = strlen(start);
    return strncasecmp(line, start, length) == 0 ? line + length : NULL;
}

/* The value is such as "api";r=0;t=55: no requests remain, for 55 more seconds. Every answer has
 * one, so it tells how long to wait only if none remain. The extra second covers its rounding. */
static double parse_limit_reset(const char *value) {
    long remaining = -1, seconds = -1;
    for (; (value = strchr(value, ';')) && (remaining != 0 || seconds < 0);) {
        value += 1 + strspn(value + 1, " ");
        if (cs_starts_with(value, "r=")) {
            remaining = strtol(value + 2, NULL, 10);
            seconds = -1;
        } else if (cs_starts_with(value, "t=")) {
            seconds = strtol(value + 2, NULL, 10);
        }
    }
    return remaining == 0 && seconds >= 0 ? (double)seconds + 1 : 0;
}

static void on_header(void *user, const char *data, size_t size) {
    transfer *self = user;
    cs_path line;
    snprintf(line.text, sizeof line.text, "%.*s", (int)size, data);
    line.text[strcspn(line.text, "\r\n")] = '\0';
    self->last_heard = cs_now();
    const char *value;
    if ((value = after(line.text, "HTTP/")))
        self->reply = (reply){.code = strtol(value + strcspn(value, " "), NULL, 10)};
    else if ((value = after(line.text, "content-range:")) && self->reply.code == 206)
        self->reply.offset = strtoull(value + strcspn(value, "0123456789"), NULL, 10);
    else if ((value = after(line.text, "retry-after:")))
        self->reply.retry_after = (double)strtol(value, NULL, 10);
    else if ((value = after(line.text, "ratelimit:")) && self->reply.code == 429)
        self->reply.limit_reset = parse_limit_reset(value);
    else if ((value = after(line.text, "x-error-code:")))
        self->reply.error_code = cs_label_printf("%s", value + strspn(value, " "));
    else if (self->request->next_page && after(line.text, "link:") &&
             (value = strstr(line.text, ">; rel=\"next\""))) {
        const char *open = memrchr(line.text, '<', (size_t)(value - line.text));
        if (open)
            cs_path_printf(self->request->next_page, "%.*s", (int)(value - open - 1), open + 1);
    }
}

/* Keeps the message, which libcurl's own is about to replace. */
static bool goes_on(transfer *self, cs_status status) {
    if (status != CS_OK) {
        self->verdict = status;
        snprintf(self->reason, sizeof self->reason, "%s", cs_last_error());
    }
    return status == CS_OK;
}

static bool is_success(const reply *answer) {
    return answer->code == 200 || answer->code == 206;
}

/* A server may ignore the range, and send more than was asked for at either end. */
static bool on_body(void *user, const char *data, size_t size) {
    transfer *self = user;
    const cs_hub_request *request = self->request;
    if (!is_success(&self->reply))
        return true;
    self->last_heard = cs_now();
    uint64_t offset = self->reply.offset, position = self->position;
    if (offset > position)
        return goes_on(self, cs_fail(CS_SYSTEM, "the server sent another part than was asked for"));
    self->reply.offset += size;
    uint64_t end = CS_MIN(offset + size, request->end);
    if (end > position) {
        const char *news = data + (position - offset);
        if (!goes_on(self, request->take(request->user, position, news, end - position)))
            return false;
        self->position = end;
    }
    return offset + size <= request->end;
}

static bool on_tick(void *user) {
    transfer *self = user;
    double now = cs_now();
    double limit = CS_MIN(self->client->settings.stall_seconds, self->client->context.timeout);
    if (now - self->last_heard > limit)
        return goes_on(self, cs_fail(CS_TIMED_OUT, "the server sent nothing for %g s", limit));
    if (now - self->last_reported < TICK)
        return true;
    self->last_reported = now;
    return goes_on(self, cs_hub_report(self->client));
}

/* Scheme, host and port must all be the endpoint's, letter for letter. */
static bool is_endpoint(const cs_hub_settings *settings, const char *url) {
    const char *endpoint = settings->endpoint.text, *host = strstr(endpoint, "//") + 2;
    size_t length = (size_t)(host - endpoint) + strcspn(host, "/");
    return strncmp(url, endpoint, length) == 0 && url[length] == '/';
}

static cs_status explain_refusal(transfer *self) {
    long code = self->reply.code;
    const char *kind = self->reply.error_code.text, *meaning = "the server failed";
    bool has_token = self->client->settings.token.text[0] != '\0';
    self->may_retry = code == 408 || code == 429 || code >= 500;
    if (code == 401 && has_token && self->client->settings.is_token_stored)
        return cs_fail(CS_SYSTEM,
                       "the stored token was not accepted (HTTP 401). That of a browser login "
                       "expires; `hf download %s` renews it and fetches the model, or log in again "
                       "with `hf auth login`",
                       self->client->model);
    if (strcmp(kind, "GatedRepo") == 0)
        meaning = CS_GATED;
    else if (strcmp(kind, "RevisionNotFound") == 0)
        meaning = "the model has no such revision";
    else if (strcmp(kind, "EntryNotFound") == 0)
        meaning = "the model has no such file";
    else if ((code == 401 || code == 404) && !has_token)
        meaning = "not found; a private model needs HF_TOKEN";
    else if (code == 401)
        meaning = "the token was not accepted; check HF_TOKEN";
    else if (code == 404)
        meaning = "not found, or not open to this token";
    else if (code == 403)
        meaning = "access is denied; check what HF_TOKEN may read";
    else if (code == 429)
        meaning = "too many requests; try again later";
    return cs_fail(CS_SYSTEM, "%s (HTTP %ld)", meaning, code);
}

/* One request. If it is redirected, `url` changes and `*is_moved` says so. */
static cs_status ask(transfer *self, cs_path *url, bool *is_moved) {
    cs_hub_client *client = self->client;
    const cs_hub_settings *settings = &client->settings;
    uint64_t end = self->request->end;
    if (!cs_starts_with(url->text, "https://") &&
        !(cs_starts_with(url->text, "http://") && cs_starts_with(settings->endpoint.text, "http:")))
        return cs_fail(CS_SYSTEM, "the server points to an address that is not https");
    cs_label range = cs_label_printf("%" PRIu64 "-%" PRIu64, self->position, end - 1);
    bool gets_token = settings->token.text[0] && is_endpoint(settings, url->text);
    cs_http_request request = {.url = url->text,
                               .token = gets_token ? settings->token.text : NULL,
                               .range = end == CS_UNKNOWN_SIZE ? NULL : range.text,
                               .ca_file = settings->ca_file,
                               .ca_folder = settings->ca_folder,
                               .header = on_header,
                               .body = on_body,
                               .tick = on_tick,
                               .user = self};
    const char *location = NULL;
    self->reply = (reply){0};
    self->verdict = CS_OK;
    self->last_heard = cs_now();
    cs_http_outcome outcome =
        client->library->http->send(client->session, &request, &location, cs_set_error);
    client->has_answered |= self->reply.code != 0;
    if (self->verdict != CS_OK) {
        self->may_retry = self->verdict == CS_TIMED_OUT && client->has_answered;
        return cs_fail(self->verdict, "%s", self->reason);
    }
    if (self->position == end)
        return CS_OK;
    if (outcome != CS_HTTP_ANSWERED) {
        /* Without a network, a mistyped path should not take long to fail. */
        self->may_retry =
            outcome == CS_HTTP_BROKE_OFF || (outcome == CS_HTTP_NO_CONTACT && client->has_answered);
        return CS_SYSTEM;
    }
    *is_moved = location != NULL;
    if (location)
        return cs_path_printf(url, "%s", location);
    if (!is_success(&self->reply))
        return explain_refusal(self);
    self->may_retry = true;
    return end == CS_UNKNOWN_SIZE ? CS_OK : cs_fail(CS_SYSTEM, "the answer ended early");
}

static cs_status try_once(transfer *self) {
    const cs_hub_request *request = self->request;
    bool is_direct = request->redirect && request->redirect->text[0];
    cs_path url;
    CS_TRY(cs_path_printf(&url, "%s", is_direct ? request->redirect->text : request->url));
    if (request->end == CS_UNKNOWN_SIZE)
        self->position = 0;
    self->may_retry = false;
    cs_status status = CS_OK;
    bool is_moved = true;
    for (int hops = 0; status == CS_OK && is_moved; hops++) {
        is_moved = false;
        if (hops > MOST_REDIRECTS)
            return cs_fail(CS_SYSTEM, "too many redirects");
        status = ask(self, &url, &is_moved);
    }
    if (request->redirect)
        *request->redirect = status == CS_OK ? url : (cs_path){""};
    self->may_retry |= is_direct && self->verdict == CS_OK; /* a signed address expires */
    return status;
}

/* Retries with exponential backoff, or after as long as the server asks for. Each try resumes at
 * the first byte that is lacking, and one that brings new bytes resets the count and the timeout.
 */
cs_status cs_hub_get(cs_hub_client *client, const cs_hub_request *request) {
    if (request->begin == request->end)
        return CS_OK;
    CS_TRY(cs_hub_connect(client));
    transfer self = {client, request, .position = request->begin};
    uint64_t furthest = request->begin;
    double last_advance = cs_now();
    for (int tries = 1;; tries++) {
        cs_status status = try_once(&self);
        if (status == CS_OK || !self.may_retry)
            return status;
        if (self.position > furthest) {
            furthest = self.position;
            last_advance = cs_now();
            tries = 1;
        }
        double asked = self.reply.limit_reset > 0 ? self.reply.limit_reset : self.reply.retry_after;
        double pause = CS_MAX(FIRST_PAUSE * (1 << (tries - 1)), asked);
        if (tries == MOST_TRIES || cs_now() + pause - last_advance > client->context.timeout)
            return cs_blame(status, "giving up after try %d", tries);
        cs_note(&client->context, "%s; trying again in %g s", cs_last_error(), pause);
        CS_TRY(cs_hub_pause(client, pause));
    }
}
