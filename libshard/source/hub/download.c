/* Whole files into the cache. Under the lock that huggingface_hub also takes, a file is appended to
 * HASH.incomplete and hashed as it arrives, after whatever an earlier run left there. It gets its
 * name as a blob only once the hash is right, and is then linked into the snapshot. */
#include "source/hub/repository.h"

#include "base/clock.h"
#include "base/context.h"
#include "base/memory.h"
#include "storage/file.h"
#include "storage/staging.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

/* The Hub serves a larger file only by its Xet protocol. */
#define LARGEST_HTTP_FILE 50000000000u

typedef struct {
    cs_repository *repository;
    cs_hub_client *client;
    const cs_hub_file *file;
    uint64_t done_before; /* by earlier files */
    cs_path blob, partial;
    int lock;
    cs_file out;
    void *hash;
} download;

static cs_status begin(download *self, cs_repository *repository, const cs_hub_file *file) {
    cs_hub_client *client = &repository->client;
    *self = (download){repository, client, file, client->done, .lock = -1};
    CS_TRY(cs_path_printf(&self->blob, "%s/blobs/%s", repository->folder.text, cs_blob_name(file)));
    return cs_path_printf(&self->partial, "%s.incomplete", self->blob.text);
}

static uint64_t partial_size(const download *self) {
    struct stat info;
    return stat(self->partial.text, &info) == 0 ? (uint64_t)info.st_size : 0;
}

static bool has_blob(const download *self) {
    struct stat info;
    return stat(self->blob.text, &info) == 0 && (uint64_t)info.st_size == self->file->size;
}

static cs_status try_lock(bool *may_write, download *self, const char *path) {
    if (self->lock >= 0)
        close(self->lock);
    self->lock = open(path, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666);
    if (self->lock < 0)
        return cs_fail_errno("cannot create %s", path);
    struct stat held;
    if (flock(self->lock, LOCK_EX | LOCK_NB) == 0) {
        *may_write = fstat(self->lock, &held) == 0 && held.st_nlink > 0; /* others may delete it */
        return CS_OK;
    }
    *may_write = errno != EWOULDBLOCK;
    /* On a file system without locks, each process keeps to a file of its own. */
    return *may_write ? cs_path_printf(&self->partial, "%s.%016" PRIx64 ".incomplete",
                                       self->blob.text, cs_staging_new_job())
                      : CS_OK;
}

/* How far any process has come. huggingface_hub writes to HASH.UUID.incomplete, and Xet may fill
 * that out of order, so the blocks in use tell more than its length does. */
static uint64_t fetched_by_others(const download *self) {
    cs_path folder, path;
    CS_SCOPED(cs_names) names = {0};
    uint64_t fetched = 0;
    if (cs_path_parent(&folder, self->blob.text) == CS_OK)
        cs_folder_list(&names, folder.text);
    for (size_t i = 0; i < names.count; i++) {
        struct stat info;
        if (cs_starts_with(names.items[i], cs_blob_name(self->file)) &&
            cs_ends_with(names.items[i], ".incomplete") &&
            cs_path_join(&path, folder.text, names.items[i]) == CS_OK &&
            stat(path.text, &info) == 0)
            fetched += CS_MIN((uint64_t)info.st_size, (uint64_t)info.st_blocks * 512);
    }
    return fetched;
}

/* While another process has the lock, its progress counts as ours. */
static cs_status await_lock(download *self) {
    cs_hub_client *client = self->client;
    cs_path path;
    CS_TRY(cs_path_printf(&path, "%s/.locks/%s/%s.lock", client->settings.cache.text,
                          cs_path_name(self->repository->folder.text), cs_blob_name(self->file)));
    CS_TRY(cs_folder_create_above(path.text));
    uint64_t last_fetched = 0;
    for (double last_advance = cs_now(); cs_now() - last_advance < client->context.timeout;) {
        bool may_write;
        CS_TRY(try_lock(&may_write, self, path.text));
        if (may_write)
            return CS_OK;
        uint64_t fetched = fetched_by_others(self);
        if (fetched != last_fetched)
            last_advance = cs_now();
        last_fetched = fetched;
        client->done = self->done_before + CS_MIN(fetched, self->file->size);
        CS_TRY(cs_hub_pause(client, 0.05));
    }
    return cs_fail(CS_TIMED_OUT, "another process has held %s for %g s", path.text,
                   client->context.timeout);
}

static void count_in(download *self, uint64_t offset, const char *data, size_t size) {
    self->client->library->hash_add(self->hash, data, size);
    self->client->done = self->done_before + offset + size;
}

static cs_status take(void *user, uint64_t offset, const char *data, size_t size) {
    download *self = user;
    count_in(self, offset, data, size);
    return cs_file_write(&self->out, offset, data, size);
}

static cs_status hash_kept_part(download *self) {
    char buffer[64 * CS_KIB];
    CS_SCOPED_FILE kept = {0};
    CS_TRY(cs_file_open(&kept, self->partial.text));
    for (uint64_t at = 0; at < kept.size; at += sizeof buffer) {
        size_t step = CS_MIN(kept.size - at, sizeof buffer);
        CS_TRY(cs_file_read(&kept, at, buffer, step));
        count_in(self, at, buffer, step);
        if (at % (64 * CS_MIB) == 0)
            CS_TRY(cs_hub_report(self->client));
    }
    return CS_OK;
}

static cs_status fill_partial(download *self) {
    const cs_hub_file *file = self->file;
    if (!*file->sha256) {
        cs_label head = cs_label_printf("blob %" PRIu64, file->size);
        self->client->library->hash_add(self->hash, head.text, strlen(head.text) + 1);
    }
    /* No space is reserved, since the length tells where to resume. */
    CS_TRY(cs_file_take_over(&self->out, self->partial.text, 0));
    self->out.size = self->out.opened.size;
    CS_TRY(hash_kept_part(self));
    cs_path url;
    CS_TRY(cs_file_url(&url, self->repository, file));
    cs_hub_request rest = {url.text, CS_MIN(self->out.size, file->size), file->size, take,
                           .user = self};
    CS_TRY(cs_hub_get(self->client, &rest));
    return cs_file_sync(&self->out);
}

/* Leaves a blob if the hash is right, and nothing if it is wrong. */
static cs_status complete_partial(download *self) {
    const cs_hub_library *library = self->client->library;
    if (!(self->hash = library->hash_begin(*self->file->sha256)))
        return cs_fail(CS_UNSUPPORTED, "OpenSSL does not offer the hash to check it by");
    cs_status status = fill_partial(self);
    cs_file_close(&self->out);
    bool is_right = library->hash_end(self->hash, cs_blob_name(self->file)) &&
                    partial_size(self) == self->file->size;
    if (status == CS_OK && is_right && rename(self->partial.text, self->blob.text) != 0)
        return cs_fail_errno("cannot create %s", self->blob.text);
    if (status == CS_OK || partial_size(self) == 0)
        unlink(self->partial.text);
    return status;
}

static cs_status obtain(download *self) {
    CS_TRY(await_lock(self));
    /* The second try is for a damaged part that an earlier run left. */
    for (int tries = 0; !has_blob(self); tries++) {
        if (tries == 2)
            return cs_fail(CS_SYSTEM, "what the server sent does not match its checksum, twice");
        CS_TRY(complete_partial(self));
    }
    return cs_snapshot_link(self->repository, self->file);
}

static bool is_due(const cs_repository *repository, const cs_hub_file *file,
                   const cs_hub_file *only) {
    return (only ? file == only : file->is_wanted) && !cs_snapshot_has(repository, file);
}

/* Counts what is to come, and fails early if it cannot be had or does not fit. */
static cs_status prepare(cs_repository *repository, const cs_hub_file *only) {
    cs_hub_client *client = &repository->client;
    uint64_t to_come = 0;
    size_t files = 0;
    client->done = client->total = 0;
    for (size_t i = 0; i < repository->count; i++) {
        const cs_hub_file *file = &repository->files[i];
        download self;
        if (!is_due(repository, file, only))
            continue;
        CS_TRY(begin(&self, repository, file));
        if (file->size > LARGEST_HTTP_FILE && !has_blob(&self))
            return cs_fail(CS_UNSUPPORTED,
                           "%s has %s, and the Hub serves a file above 50 GB only through Xet; "
                           "fetch it with `hf download %s --revision %s`, and run this again",
                           file->name, cs_size_label(file->size).text, client->model,
                           repository->commit);
        files++;
        client->total += file->size;
        to_come += has_blob(&self) ? 0 : file->size - CS_MIN(partial_size(&self), file->size);
    }
    if (files == 0)
        return CS_OK;
    CS_TRY(cs_hub_connect(client));
    CS_TRY(cs_staging_check_space(repository->folder.text, to_come));
    client->activity = "downloading";
    if (!only && to_come > 0)
        cs_note(&client->context, "downloading %s of %s", cs_size_label(to_come).text,
                repository->name.repository.text);
    return CS_OK;
}

cs_status cs_download(cs_repository *repository, const cs_hub_file *only) {
    cs_hub_client *client = &repository->client;
    CS_TRY(prepare(repository, only));
    for (size_t i = 0; i < repository->count; i++) {
        const cs_hub_file *file = &repository->files[i];
        download self;
        if (!is_due(repository, file, only))
            continue;
        CS_TRY(begin(&self, repository, file));
        cs_status status = obtain(&self);
        if (self.lock >= 0)
            close(self.lock);
        CS_TRY(cs_blame(status, "%s", file->name));
        client->done = self.done_before + file->size;
    }
    client->done = client->total;
    return client->total > 0 ? cs_hub_report(client) : CS_OK;
}
