/* One commit of a model: its files, and its place in huggingface_hub's cache.
 *
 *   CACHE/models--ORG--NAME/refs/REVISION          the commit
 *                           trees/COMMIT.json      the listing
 *                           blobs/HASH             a file's content, or HASH.incomplete
 *                           snapshots/COMMIT/FILE  a link to the blob
 *   CACHE/.locks/models--ORG--NAME/HASH.lock */
#ifndef CS_HUB_REPOSITORY_H
#define CS_HUB_REPOSITORY_H

#include "base/json_read.h"
#include "hub/client.h"
#include "hub/hub.h"

#define CS_SHA1_DIGITS 40
#define CS_SHA256_DIGITS 64

typedef struct {
    cs_label repository; /* "org/name" or "name" */
    cs_label revision;
} cs_hub_name;

typedef struct {
    char *name;
    uint64_t size;
    /* The last two are empty for a file that git itself holds. */
    char git_sha1[CS_SHA1_DIGITS + 1], sha256[CS_SHA256_DIGITS + 1], xet[CS_SHA256_DIGITS + 1];
    bool is_wanted, is_weights;
} cs_hub_file;

typedef struct {
    cs_hub_client client;
    cs_hub_name name;
    cs_path folder;
    char commit[CS_SHA1_DIGITS + 1]; /* empty until known */
    cs_hub_file *files;
    size_t count;
} cs_repository;

/* ---- name.c ---- */

/* False for whatever exists here, or looks as if it was meant to. */
bool cs_hub_name_parse(cs_hub_name *name, const char *source);

/* These take NULL. */
bool cs_is_hash(const char *text, size_t digits);
/* Whether a relative path stays below the folder that it is joined to. */
bool cs_is_contained_path(const char *path);

/* ---- cache.c ---- */

/* Finds the commit if the cache knows it. The caller closes it even after a failure. */
cs_status cs_repository_open(cs_repository **repository, const cs_hub_name *name,
                             const cs_context *context);
void cs_repository_close(cs_repository *repository);
/* Where the snapshot has `name`, or with NULL the snapshot itself. */
cs_status cs_snapshot_path(cs_path *path, const cs_repository *repository, const char *name);
bool cs_snapshot_has(const cs_repository *repository, const cs_hub_file *file);
cs_status cs_snapshot_link(const cs_repository *repository, const cs_hub_file *file);
const char *cs_blob_name(const cs_hub_file *file);
/* Replaces a small file in one step. */
cs_status cs_cache_store(const char *path, const cs_text *content);
/* Records the listing and the revision's commit where they are absent, if the cache lets it. */
void cs_repository_remember(const cs_repository *repository);

/* ---- listing.c ---- */

/* From the cache, or else from the Hub. A failure leaves no files. */
cs_status cs_listing_get(cs_repository *repository);
/* Of what the snapshot has, without hashes. */
cs_status cs_listing_guess(cs_repository *repository);
cs_status cs_listing_store(const cs_repository *repository);
void cs_listing_clear(cs_repository *repository);
cs_hub_file *cs_listing_find(const cs_repository *repository, const char *name);
cs_status cs_file_url(cs_path *url, const cs_repository *repository, const cs_hub_file *file);

/* ---- choose.c ---- */

/* Marks the wanted weights, but for those that an index names. Returns that index, or NULL. */
cs_hub_file *cs_choose_weights(cs_repository *repository, cs_hub_want want);
/* Marks the model's own files. Configs and code refer to others, so call it again once those that
 * it found are in the snapshot or in `view_folder`, which may be NULL. */
cs_status cs_choose_side_files(bool *found_more, cs_repository *repository,
                               const char *view_folder);
/* Marks the files named by the index at `path`. */
cs_status cs_choose_indexed(cs_repository *repository, const char *path);

/* ---- download.c ---- */

/* Brings the wanted files into the snapshot: only `only`, unless that is NULL. */
cs_status cs_download(cs_repository *repository, const cs_hub_file *only);

/* ---- view.c ---- */

/* `uncached` is any wanted file that the cache lacks. The view comes to own the repository once
 * `*view` is set, even if this fails. */
cs_status cs_hub_view_open(cs_hub_view **view, cs_path *folder, cs_repository *repository,
                           const cs_hub_file *uncached);

#endif
