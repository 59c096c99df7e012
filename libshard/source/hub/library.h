/* The table that the Hub module fills from libcurl and libcrypto. */
#ifndef CS_HUB_LIBRARY_H
#define CS_HUB_LIBRARY_H

#include "storage/http/http.h"

#define CS_HUB_LIBRARY_SYMBOL "cs_hub_library_v2"

typedef struct {
    const cs_http_library *http;

    /* SHA-256 or SHA-1. NULL if there is none to be had. */
    void *(*hash_begin)(bool is_sha256);
    void (*hash_add)(void *hash, const void *data, size_t size);
    /* Frees the hash, and tells whether it came to those hexadecimal digits. */
    bool (*hash_end)(void *hash, const char *expected);
} cs_hub_library;

#endif
