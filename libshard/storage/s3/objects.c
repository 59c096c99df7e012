#include "storage/s3/objects.h"

#include "base/memory.h"
#include "storage/storage.h"

#include <inttypes.h>
#include <string.h>

static cs_status send_only(const cs_s3_request *request) {
    CS_SCOPED(cs_s3_reply) reply = {0};
    return cs_s3_send(&reply, request);
}

/* Appends "&name=value", or that without the "&" to an empty query. */
static cs_status add_parameter(cs_path *query, const char *name, const char *value) {
    CS_TRY(cs_url_append(query, query->text[0] ? "&" : "", "&"));
    CS_TRY(cs_url_append(query, name, "="));
    return cs_url_append(query, value, "");
}

/* ---- Listings ---- */

/* Lists of objects and of uploads differ only in their words. */
typedef struct {
    cs_s3_listing *listing;
    const char *prefix;
    cs_path key, tag; /* of the entry that is being read */
    uint64_t size;
    bool is_truncated;
    cs_path next, next_upload; /* where the next page starts */
} pages;

static cs_status add_entry(pages *self, bool is_folder) {
    cs_s3_listing *listing = self->listing;
    char *key = self->key.text;
    if (!cs_starts_with(key, self->prefix))
        return CS_OK;
    char *name = key + strlen(self->prefix);
    if (is_folder && cs_ends_with(name, "/"))
        name[strlen(name) - 1] = '\0';
    if (*name ? !cs_is_inner_path(name) : !*key || cs_ends_with(key, "/"))
        return CS_OK; /* no path leads to it */
    CS_TRY(CS_GROW(listing->entries, listing->count));
    cs_s3_entry *entry = &listing->entries[listing->count];
    *entry = (cs_s3_entry){.size = self->size};
    CS_TRY(cs_copy_string(&entry->name, name));
    listing->count++;
    return is_folder ? CS_OK : cs_copy_string(&entry->tag, self->tag.text);
}

static cs_status visit_page(void *user, const char *path, const char *text) {
    pages *self = user;
    if (cs_is_among(path, CS_WORDS("Contents/Key", "CommonPrefixes/Prefix", "Upload/Key")))
        return cs_path_printf(&self->key, "%s", text);
    if (strcmp(path, "Contents/ETag") == 0)
        return cs_path_printf(&self->tag, *text == '"' ? "%s" : "\"%s\"", text);
    if (strcmp(path, "Upload/UploadId") == 0)
        return cs_path_printf(&self->tag, "%s", text);
    if (cs_is_among(path, CS_WORDS("NextContinuationToken", "NextKeyMarker")))
        return cs_path_printf(&self->next, "%s", text);
    if (strcmp(path, "NextUploadIdMarker") == 0)
        return cs_path_printf(&self->next_upload, "%s", text);
    if (cs_is_among(path, CS_WORDS("Contents", "Upload", "CommonPrefixes")))
        return add_entry(self, strcmp(path, "CommonPrefixes") == 0);
    if (strcmp(path, "Contents/Size") == 0)
        self->size = strtoull(text, NULL, 10);
    if (strcmp(path, "IsTruncated") == 0)
        self->is_truncated = strcmp(text, "true") == 0;
    return CS_OK;
}

typedef enum { ENTRIES, OBJECTS, UPLOADS } listed;

static cs_status make_query(cs_path *query, const pages *self, listed kind) {
    query->text[0] = '\0';
    if (self->next.text[0])
        CS_TRY(add_parameter(
            query, kind == UPLOADS ? "key-marker=" : "continuation-token=", self->next.text));
    if (kind == ENTRIES)
        CS_TRY(add_parameter(query, "delimiter=", "/"));
    if (kind != UPLOADS)
        CS_TRY(add_parameter(query, "list-type=", "2"));
    CS_TRY(add_parameter(query, "prefix=", self->prefix));
    if (self->next_upload.text[0])
        CS_TRY(add_parameter(query, "upload-id-marker=", self->next_upload.text));
    return kind == UPLOADS ? add_parameter(query, "uploads=", "") : CS_OK;
}

/* An object comes before a subfolder of the same name. */
static int by_name(const void *left, const void *right) {
    const cs_s3_entry *a = left, *b = right;
    int order = strcmp(a->name, b->name);
    return order != 0 ? order : !a->tag - !b->tag;
}

static cs_status list_pages(cs_s3_listing *listing, const char *prefix, listed kind) {
    *listing = (cs_s3_listing){0};
    pages self = {listing, cs_s3_key(prefix), .is_truncated = true};
    for (cs_path query, last = {""}; self.is_truncated; last = query) {
        CS_TRY(make_query(&query, &self, kind));
        if (strcmp(query.text, last.text) == 0)
            return cs_fail(CS_SYSTEM, "%s: the server's listing has no next page", prefix);
        self.is_truncated = false;
        CS_TRY(send_only(&(cs_s3_request){"GET", prefix, .is_for_bucket = true, query.text,
                                          .root = kind == UPLOADS ? "ListMultipartUploadsResult"
                                                                  : "ListBucketResult",
                                          visit_page, &self}));
    }
    if (listing->count > 0)
        qsort(listing->entries, listing->count, sizeof *listing->entries, by_name);
    return CS_OK;
}

cs_status cs_s3_list(cs_s3_listing *listing, const char *folder, bool is_deep) {
    cs_path prefix;
    CS_TRY(cs_path_join(&prefix, folder, ""));
    return list_pages(listing, prefix.text, is_deep ? OBJECTS : ENTRIES);
}

cs_status cs_s3_list_uploads(cs_s3_listing *listing, const char *prefix) {
    return cs_blame(list_pages(listing, prefix, UPLOADS),
                    "cannot list unfinished uploads (s3:ListBucketMultipartUploads)");
}

static const cs_s3_entry *search(const cs_s3_listing *listing, cs_s3_entry wanted) {
    return listing->count > 0
               ? bsearch(&wanted, listing->entries, listing->count, sizeof wanted, by_name)
               : NULL;
}

const cs_s3_entry *cs_s3_listing_find(const cs_s3_listing *listing, const char *name) {
    return search(listing, (cs_s3_entry){(char *)name, .tag = ""});
}

bool cs_s3_listing_has_folder(const cs_s3_listing *listing, const char *name) {
    return search(listing, (cs_s3_entry){(char *)name, .tag = NULL}) != NULL;
}

void cs_s3_listing_free(cs_s3_listing *listing) {
    for (size_t i = 0; i < listing->count; i++) {
        free(listing->entries[i].name);
        free(listing->entries[i].tag);
    }
    free(listing->entries);
    *listing = (cs_s3_listing){0};
}

/* ---- Objects ---- */

cs_label cs_s3_condition(const char *etag) {
    /* An ETag may have come in XML, which can hold a line end. */
    return *etag ? cs_label_printf("if-match:%.*s", (int)strcspn(etag, "\r\n"), etag)
                 : (cs_label){"if-none-match:*"};
}

cs_status cs_s3_head(cs_s3_reply *reply, const char *path) {
    cs_status status = cs_s3_send(reply, &(cs_s3_request){"HEAD", path, .expected = {404}});
    cs_text_free(&reply->body);
    return status;
}

cs_status cs_s3_read(const char *path, const char *etag, uint64_t offset, void *data, size_t size) {
    CS_SCOPED(cs_s3_reply) reply = {0};
    CS_TRY(
        cs_s3_send(&reply, &(cs_s3_request){"GET", path, .headers = {cs_s3_condition(etag).text},
                                            .into = data, offset, size, .expected = {404, 412}}));
    if (reply.code >= 400 || (reply.etag.text[0] && strcmp(reply.etag.text, etag) != 0))
        return cs_refuse_changed(path);
    return CS_OK;
}

cs_status cs_s3_delete(const char *path, const char *etag, cs_s3_guard guard) {
    cs_label condition = cs_s3_condition(etag ? etag : "");
    return send_only(&(cs_s3_request){"DELETE", path, .headers = {etag ? condition.text : NULL},
                                      .expected = {404, 412}, guard});
}

/* ---- Multipart uploads ---- */

uint64_t cs_s3_part_size(uint64_t object_size) {
    return CS_MAX(CS_PART_SIZE, CS_CEIL_DIV(object_size, CS_S3_MAX_PARTS * CS_MIB) * CS_MIB);
}

/* The text of the first element at `path`. */
typedef struct {
    const char *path;
    char **text;
} sought;

static cs_status take_sought(void *user, const char *path, const char *text) {
    const sought *self = user;
    return strcmp(path, self->path) == 0 && !*self->text ? cs_copy_string(self->text, text) : CS_OK;
}

static cs_status send_for(char **text, const char *path, cs_s3_request request) {
    *text = NULL;
    request.visit = take_sought;
    request.user = &(sought){path, text};
    CS_TRY(send_only(&request));
    return *text ? CS_OK : cs_fail(CS_SYSTEM, "%s: the server gave no %s", request.path, path);
}

cs_status cs_s3_multipart_begin(cs_s3_multipart *upload, const char *path, const char *job) {
    *upload = (cs_s3_multipart){.job = job};
    CS_TRY(cs_copy_string(&upload->path, path));
    return send_for(&upload->id, "UploadId",
                    (cs_s3_request){"POST", path, .query = "uploads=",
                                    .headers = {cs_label_printf(CS_S3_JOB_HEADER "%s", job).text},
                                    .root = "InitiateMultipartUploadResult"});
}

static cs_status part_query(cs_path *query, const cs_s3_multipart *upload, size_t part) {
    CS_TRY(cs_path_printf(query, "partNumber=%zu", part + 1));
    return add_parameter(query, "uploadId=", upload->id);
}

cs_status cs_s3_put_part(char **etag, const cs_s3_multipart *upload, size_t part, cs_s3_body body) {
    cs_path query;
    CS_SCOPED(cs_s3_reply) reply = {0};
    CS_TRY(part_query(&query, upload, part));
    CS_TRY(cs_s3_send(&reply,
                      &(cs_s3_request){"PUT", upload->path, .query = query.text, .body = body}));
    return cs_copy_string(etag, reply.etag.text);
}

cs_status cs_s3_copy_part(char **etag, const cs_s3_multipart *upload, size_t part, const char *from,
                          uint64_t offset, uint64_t size, bool is_whole) {
    if (size == 0) /* a range cannot be empty */
        return cs_s3_put_part(etag, upload, part, (cs_s3_body){0});
    cs_path query, source = {"x-amz-copy-source:/"};
    CS_TRY(part_query(&query, upload, part));
    CS_TRY(cs_url_append(&source, from + strlen(CS_S3_SCHEME), "/"));
    cs_label range = cs_label_printf("x-amz-copy-source-range:bytes=%" PRIu64 "-%" PRIu64, offset,
                                     offset + size - 1);
    return send_for(etag, "ETag",
                    (cs_s3_request){"PUT", upload->path, .query = query.text,
                                    .headers = {source.text, is_whole ? NULL : range.text},
                                    .root = "CopyPartResult"});
}

cs_status cs_s3_complete(const cs_s3_multipart *upload, char *const *etags, size_t parts,
                         const char *replaces, cs_s3_guard guard) {
    CS_SCOPED(cs_text) xml = {0};
    cs_text_add(&xml,
                "<CompleteMultipartUpload xmlns=\"http://s3.amazonaws.com/doc/2006-03-01/\">");
    for (size_t i = 0; i < parts; i++)
        cs_text_printf(&xml, "<Part><PartNumber>%zu</PartNumber><ETag>%s</ETag></Part>", i + 1,
                       etags[i]);
    cs_text_add(&xml, "</CompleteMultipartUpload>");
    CS_TRY(cs_text_status(&xml));
    cs_path query = {""};
    CS_TRY(add_parameter(&query, "uploadId=", upload->id));
    cs_label condition = cs_s3_condition(replaces ? replaces : "");
    CS_SCOPED(cs_s3_reply) reply = {0};
    CS_TRY(cs_s3_send(&reply, &(cs_s3_request){"POST", upload->path, .query = query.text,
                                               .headers = {"content-type:application/xml",
                                                           replaces ? condition.text : NULL},
                                               .body = {xml.length, .data = xml.data},
                                               .root = "CompleteMultipartUploadResult",
                                               .expected = {404, 412}, guard}));
    if (reply.code < 400)
        return CS_OK;
    /* An earlier try may have done it, and only lost its answer. */
    cs_s3_reply now;
    CS_TRY(cs_s3_head(&now, upload->path));
    return strcmp(now.job.text, upload->job) == 0
               ? CS_OK
               : cs_fail(CS_REFUSED, "%s: another job is writing it, or has just done so",
                         upload->path);
}

cs_status cs_s3_abort(const cs_s3_multipart *upload) {
    cs_path query = {""};
    CS_TRY(add_parameter(&query, "uploadId=", upload->id));
    return send_only(
        &(cs_s3_request){"DELETE", upload->path, .query = query.text, .expected = {404}});
}

void cs_s3_multipart_free(cs_s3_multipart *upload) {
    free(upload->path);
    free(upload->id);
    *upload = (cs_s3_multipart){0};
}
