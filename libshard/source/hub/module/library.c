#include "source/hub/library.h"

#include <openssl/evp.h>
#include <stdio.h>
#include <string.h>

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

CS_MODULE_EXPORT const cs_hub_library cs_hub_library_v2 = {&cs_curl, hash_begin, hash_add,
                                                           hash_end};
