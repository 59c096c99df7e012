/* HTTP requests, as the Hub and S3 modules both make them with libcurl (module/curl.c). */
#ifndef CS_STORAGE_HTTP_H
#define CS_STORAGE_HTTP_H

#include "base/module.h"

typedef struct {
    const char *url;
    /* Each of these may be NULL. The method is then GET. `headers` ends in NULL. */
    const char *method, *token, *range, *ca_file, *ca_folder;
    const char *const *headers;
    /* Unless NULL, gives the next bytes of a request's body, which has `upload_size` in all. */
    bool (*upload)(void *user, char *data, size_t *size);
    uint64_t upload_size;
    /* The status line comes as a header too. Returning false ends the request. */
    void (*header)(void *user, const char *line, size_t size);
    bool (*body)(void *user, const char *data, size_t size);
    bool (*tick)(void *user);
    void *user;
} cs_http_request;

typedef enum {
    CS_HTTP_ANSWERED,     /* with any status code */
    CS_HTTP_NO_CONTACT,   /* no connection came about */
    CS_HTTP_BROKE_OFF,    /* by a fault, or because a callback said so */
    CS_HTTP_WILL_NOT_WORK /* trying again is pointless */
} cs_http_outcome;

typedef struct {
    /* A session keeps connections for one thread at a time. NULL: out of memory. */
    void *(*open)(void);
    void (*close)(void *session);
    /* One request. A redirect is not followed: `*location` is its target until the next call. */
    cs_http_outcome (*send)(void *session, const cs_http_request *request, const char **location,
                            cs_error_fn *error);
    /* Writes the loaded libcurl's name and version, and those of its TLS library. */
    void (*describe)(char *text, size_t capacity);
} cs_http_library;

extern const cs_http_library cs_curl; /* only in those modules */

#endif
