#include "storage/http/http.h"

#include <curl/curl.h>
#include <stdio.h>
#include <string.h>

#define CONNECT_SECONDS 10L
#define BUFFER_SIZE (512L << 10)

static void start_curl(void) {
    curl_global_init(CURL_GLOBAL_DEFAULT);
}

static void *open_session(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_curl);
    return curl_easy_init();
}

static size_t on_header(char *line, size_t one, size_t size, void *user) {
    const cs_http_request *request = user;
    request->header(request->user, line, one * size);
    return size;
}

static size_t on_body(char *data, size_t one, size_t size, void *user) {
    const cs_http_request *request = user;
    return request->body(request->user, data, one * size) ? size : 0;
}

static size_t on_upload(char *data, size_t one, size_t size, void *user) {
    const cs_http_request *request = user;
    size *= one;
    return request->upload(request->user, data, &size) ? size : CURL_READFUNC_ABORT;
}

static void set_method(CURL *curl, const cs_http_request *request) {
    curl_easy_setopt(curl, CURLOPT_CUSTOMREQUEST, request->method);
    curl_easy_setopt(curl, CURLOPT_NOBODY, (long)(strcmp(request->method, "HEAD") == 0));
    if (!request->upload)
        return;
    curl_easy_setopt(curl, CURLOPT_UPLOAD, 1L);
    curl_easy_setopt(curl, CURLOPT_UPLOAD_BUFFERSIZE, BUFFER_SIZE);
    curl_easy_setopt(curl, CURLOPT_INFILESIZE_LARGE, (curl_off_t)request->upload_size);
    curl_easy_setopt(curl, CURLOPT_READFUNCTION, on_upload);
    curl_easy_setopt(curl, CURLOPT_READDATA, request);
}

static int on_tick(void *user, curl_off_t due, curl_off_t got, curl_off_t to_send,
                   curl_off_t sent) {
    (void)due, (void)got, (void)to_send, (void)sent;
    const cs_http_request *request = user;
    return !request->tick(request->user);
}

static void set_options(CURL *curl, const cs_http_request *request) {
    curl_easy_reset(curl);
    curl_easy_setopt(curl, CURLOPT_URL, request->url);
    curl_easy_setopt(curl, CURLOPT_RANGE, request->range);
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "coloshard/" CS_VERSION);
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, CONNECT_SECONDS);
    curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, BUFFER_SIZE);
    curl_easy_setopt(curl, CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
    curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, on_header);
    curl_easy_setopt(curl, CURLOPT_HEADERDATA, request);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_body);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, request);
    curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, on_tick);
    curl_easy_setopt(curl, CURLOPT_XFERINFODATA, request);
    curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
    if (request->method)
        set_method(curl, request);
    if (request->token) {
        curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
        curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, request->token);
    }
    if (request->ca_file)
        curl_easy_setopt(curl, CURLOPT_CAINFO, request->ca_file);
    if (request->ca_folder)
        curl_easy_setopt(curl, CURLOPT_CAPATH, request->ca_folder);
}

static CURLcode perform(CURL *curl, const char *const *headers) {
    struct curl_slist *list = NULL, *longer = NULL;
    for (; headers && *headers && (longer = curl_slist_append(list, *headers)); headers++)
        list = longer;
    curl_easy_setopt(curl, CURLOPT_HTTPHEADER, list);
    CURLcode code = headers && *headers ? CURLE_OUT_OF_MEMORY : curl_easy_perform(curl);
    curl_easy_setopt(curl, CURLOPT_HTTPHEADER, NULL);
    curl_slist_free_all(list);
    return code;
}

static cs_http_outcome send_request(void *session, const cs_http_request *request,
                                    const char **location, cs_error_fn *error) {
    char reason[CURL_ERROR_SIZE] = "";
    set_options(session, request);
    curl_easy_setopt(session, CURLOPT_ERRORBUFFER, reason);
    CURLcode code = perform(session, request->headers);
    curl_easy_setopt(session, CURLOPT_ERRORBUFFER, NULL);
    curl_easy_getinfo(session, CURLINFO_REDIRECT_URL, location);
    if (code != CURLE_OK)
        error("%s", *reason ? reason : curl_easy_strerror(code));
    switch (code) {
    case CURLE_OK: return CS_HTTP_ANSWERED;
    case CURLE_COULDNT_RESOLVE_PROXY:
    case CURLE_COULDNT_RESOLVE_HOST:
    case CURLE_COULDNT_CONNECT:
    case CURLE_OPERATION_TIMEDOUT: return CS_HTTP_NO_CONTACT;
    case CURLE_URL_MALFORMAT:
    case CURLE_PEER_FAILED_VERIFICATION:
    case CURLE_SSL_CACERT_BADFILE: return CS_HTTP_WILL_NOT_WORK;
    default: return CS_HTTP_BROKE_OFF;
    }
}

static void describe(char *text, size_t capacity) {
    const curl_version_info_data *curl = curl_version_info(CURLVERSION_NOW);
    snprintf(text, capacity, "libcurl %s, %s", curl->version,
             curl->ssl_version ? curl->ssl_version : "without TLS");
}

const cs_http_library cs_curl = {open_session, curl_easy_cleanup, send_request, describe};
