/* The operations of S3 that are used here, on the objects as they really lie in the bucket. */
#ifndef CS_S3_OBJECTS_H
#define CS_S3_OBJECTS_H

#include "storage/s3/request.h"

typedef struct {
    char *name; /* below the folder that was listed */
    char *tag;  /* an object's ETag, in quotes; an upload's ID; NULL for a subfolder */
    uint64_t size;
} cs_s3_entry;

/* Sorted by name. */
typedef struct {
    cs_s3_entry *entries;
    size_t count;
} cs_s3_listing;

/* The entries of a folder, or if `is_deep` the objects at any depth. The empty objects by which
 * some programs stand in for folders are left out. Free the listing always. */
cs_status cs_s3_list(cs_s3_listing *listing, const char *folder, bool is_deep);
/* The unfinished uploads of the keys that start as that of `prefix` does; their names are the rest.
 */
cs_status cs_s3_list_uploads(cs_s3_listing *listing, const char *prefix);
/* The object of that name, or NULL. */
const cs_s3_entry *cs_s3_listing_find(const cs_s3_listing *listing, const char *name);
bool cs_s3_listing_has_folder(const cs_s3_listing *listing, const char *name);
void cs_s3_listing_free(cs_s3_listing *listing);

/* The reply has the code 404 if there is no such object. It needs no freeing. */
cs_status cs_s3_head(cs_s3_reply *reply, const char *path);
/* Fails unless the object still has that ETag. */
cs_status cs_s3_read(const char *path, const char *etag, uint64_t offset, void *data, size_t size);
/* Leaves an object that no longer has that ETag. With NULL, any goes. */
cs_status cs_s3_delete(const char *path, const char *etag, cs_s3_guard guard);
/* The header by which a write replaces only the object with `etag`; or if that is "", none. */
cs_label cs_s3_condition(const char *etag);

/* ---- Multipart uploads, which nobody sees until they are completed ---- */

#define CS_S3_MAX_PARTS 10000

/* All parts of an object but its last have this size. */
uint64_t cs_s3_part_size(uint64_t object_size);

typedef struct {
    char *path, *id;
    const char *job; /* which the object will carry in CS_S3_JOB_HEADER */
} cs_s3_multipart;

/* Free it always. That does not abort it. */
cs_status cs_s3_multipart_begin(cs_s3_multipart *upload, const char *path, const char *job);
/* Parts count from 0. Both give the part's ETag, which the caller frees. AWS takes no range of a
 * small object, so a copy says if it `is_whole`. */
cs_status cs_s3_put_part(char **etag, const cs_s3_multipart *upload, size_t part, cs_s3_body body);
cs_status cs_s3_copy_part(char **etag, const cs_s3_multipart *upload, size_t part, const char *from,
                          uint64_t offset, uint64_t size, bool is_whole);
/* `replaces` is as for cs_s3_condition, or NULL for whatever is there. */
cs_status cs_s3_complete(const cs_s3_multipart *upload, char *const *etags, size_t parts,
                         const char *replaces, cs_s3_guard guard);
cs_status cs_s3_abort(const cs_s3_multipart *upload);
void cs_s3_multipart_free(cs_s3_multipart *upload);

#endif
