#include "storage/s3/library.h"

#include <expat.h>
#include <limits.h>
#include <openssl/evp.h>
#include <openssl/hmac.h>
#include <stdio.h>
#include <string.h>

static void *hash_begin(void) {
    EVP_MD_CTX *hash = EVP_MD_CTX_new();
    if (hash && EVP_DigestInit_ex(hash, EVP_sha256(), NULL))
        return hash;
    EVP_MD_CTX_free(hash);
    return NULL;
}

static void hash_add(void *hash, const void *data, size_t size) {
    EVP_DigestUpdate(hash, data, size);
}

static cs_sha256 hash_end(void *hash) {
    cs_sha256 digest = {0};
    EVP_DigestFinal_ex(hash, digest.bytes, NULL);
    EVP_MD_CTX_free(hash);
    return digest;
}

static cs_sha256 hmac(const void *key, size_t key_size, const char *text) {
    cs_sha256 digest = {0};
    HMAC(EVP_sha256(), key, (int)key_size, (const unsigned char *)text, strlen(text), digest.bytes,
         NULL);
    return digest;
}

/* No answer of S3's has a longer path or text than these hold. */
typedef struct {
    cs_xml_visitor *visit;
    void *user;
    cs_status status;
    int depth;
    char path[256], text[4096];
} document;

static void append(document *self, char *to, size_t capacity, const char *text, size_t size) {
    size_t length = strlen(to);
    if (length + size < capacity)
        snprintf(to + length, size + 1, "%.*s", (int)size, text);
    else if (self->status == CS_OK)
        self->status = CS_DAMAGED;
}

static void on_start(void *user, const char *name, const char **attributes) {
    (void)attributes;
    document *self = user;
    self->text[0] = '\0';
    if (self->depth++ == 0) {
        self->status = self->visit(self->user, "", name);
        return;
    }
    append(self, self->path, sizeof self->path, "/", 1);
    append(self, self->path, sizeof self->path, name, strlen(name));
}

static void on_text(void *user, const char *text, int size) {
    document *self = user;
    if (self->depth > 1) /* the root has only the spaces that keep a connection alive */
        append(self, self->text, sizeof self->text, text, (size_t)size);
}

static void on_end(void *user, const char *name) {
    (void)name;
    document *self = user;
    if (--self->depth == 0 || self->status != CS_OK)
        return;
    self->status = self->visit(self->user, self->path + 1, self->text);
    self->text[0] = '\0';
    *strrchr(self->path, '/') = '\0';
}

static cs_status parse_xml(const char *xml, size_t size, cs_xml_visitor *visit, void *user) {
    for (; size > 0 && (*xml == ' ' || *xml == '\n' || *xml == '\r'); size--)
        xml++; /* those spaces may come before the declaration too */
    XML_Parser parser = size <= INT_MAX ? XML_ParserCreate(NULL) : NULL;
    if (!parser)
        return CS_DAMAGED;
    document self = {visit, user, .status = CS_OK};
    XML_SetUserData(parser, &self);
    XML_SetElementHandler(parser, on_start, on_end);
    XML_SetCharacterDataHandler(parser, on_text);
    bool is_whole = XML_Parse(parser, xml, (int)size, XML_TRUE) == XML_STATUS_OK;
    XML_ParserFree(parser);
    return self.status == CS_OK && !is_whole ? CS_DAMAGED : self.status;
}

CS_MODULE_EXPORT const cs_s3_library cs_s3_library_v1 = {&cs_curl, hash_begin, hash_add,
                                                         hash_end, hmac,       parse_xml};
