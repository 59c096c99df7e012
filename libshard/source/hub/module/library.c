#include "source/hub/library.h"

#include <curl/curl.h>
#include <openssl/evp.h>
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
    if (request->token) {
        curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
        curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, request->token);
    }
    if (request->ca_file)
        curl_easy_setopt(curl, CURLOPT_CAINFO, request->ca_file);
    if (request->ca_folder)
        curl_easy_setopt(curl, CURLOPT_CAPATH, request->ca_folder);
}

static cs_http_outcome get(void *session, const cs_http_request *request, const char **location,
                           cs_error_fn *error) {
    char reason[CURL_ERROR_SIZE] = "";
    set_options(session, request);
    curl_easy_setopt(session, CURLOPT_ERRORBUFFER, reason);
    CURLcode code = curl_easy_perform(session);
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

static void *hash_begin(bool is_sha256) {
    EVP_MD_CTX *hash = EVP_MD_CTX_new();
    if (hash && EVP_DigestInit_ex(hash, is_sha256 ? EVP_sha256() : EVP_sha1(), NULL))
        return hash;
    EVP_MD_CTX_free(hash);
    return NULL;
}

static void hash_add(void *hash, const void *data, size_t size) {
    EVP_DigestUpdate(hash, data, size);
}

static bool hash_end(void *hash, const char *expected) {
    unsigned char digest[EVP_MAX_MD_SIZE];
    char digits[2 * EVP_MAX_MD_SIZE + 1] = "";
    unsigned size = 0;
    EVP_DigestFinal_ex(hash, digest, &size);
    EVP_MD_CTX_free(hash);
    for (size_t i = 0; i < size; i++)
        snprintf(digits + 2 * i, 3, "%02x", digest[i]);
    return strcmp(digits, expected) == 0;
}

static void describe(char *text, size_t capacity) {
    const curl_version_info_data *curl = curl_version_info(CURLVERSION_NOW);
    snprintf(text, capacity, "libcurl %s, %s", curl->version,
             curl->ssl_version ? curl->ssl_version : "without TLS");
}

CS_MODULE_EXPORT const cs_hub_library cs_hub_library_v1 = {.open = open_session,
                                                           .close = curl_easy_cleanup,
                                                           .get = get,
                                                           .hash_begin = hash_begin,
                                                           .hash_add = hash_add,
                                                           .hash_end = hash_end,
                                                           .describe = describe};
