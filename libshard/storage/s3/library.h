/* The table that the S3 module fills from libcurl, libcrypto and Expat. */
#ifndef CS_S3_LIBRARY_H
#define CS_S3_LIBRARY_H

#include "storage/http/http.h"

#define CS_S3_LIBRARY_SYMBOL "cs_s3_library_v1"

typedef struct {
    unsigned char bytes[32];
} cs_sha256;

/* Called at the end of each element, with its path below the root, such as "Contents/Key", and the
 * text since its last tag. The root's own name comes as the text of the path "". */
typedef cs_status cs_xml_visitor(void *user, const char *path, const char *text);

typedef struct {
    const cs_http_library *http;

    void *(*hash_begin)(void); /* NULL: out of memory */
    void (*hash_add)(void *hash, const void *data, size_t size);
    cs_sha256 (*hash_end)(void *hash); /* frees the hash */
    cs_sha256 (*hmac)(const void *key, size_t key_size, const char *text);

    /* CS_DAMAGED, without a message, unless it is a whole document. */
    cs_status (*parse_xml)(const char *xml, size_t size, cs_xml_visitor *visit, void *user);
} cs_s3_library;

#endif
