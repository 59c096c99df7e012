/* The table that the Hub module fills from libcurl and libcrypto. */
#ifndef CS_HUB_LIBRARY_H
#define CS_HUB_LIBRARY_H

#include "base/module.h"

#define CS_HUB_LIBRARY_SYMBOL "cs_hub_library_v1"

typedef struct {
    const char *url;
    const char *token, *range, *ca_file, *ca_folder; /* each may be NULL */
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
    /* One GET. A redirect is not followed: `*location` is its target until the next call. */
    cs_http_outcome (*get)(void *session, const cs_http_request *request, const char **location,
                           cs_error_fn *error);

    /* SHA-256 or SHA-1. NULL if there is none to be had. */
    void *(*hash_begin)(bool is_sha256);
    void (*hash_add)(void *hash, const void *data, size_t size);
    /* Frees the hash, and tells whether it came to those hexadecimal digits. */
    bool (*hash_end)(void *hash, const char *expected);

    /* Writes the loaded libcurl's name and version, and those of its TLS library. */
    void (*describe)(char *text, size_t capacity);
} cs_hub_library;

#endif
