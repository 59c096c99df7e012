#include "hub/repository.h"

#include "base/context.h"
#include "base/memory.h"
#include "storage/file.h"
#include "storage/staging.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static cs_status ref_path(cs_path *path, const cs_repository *self) {
    return cs_path_printf(path, "%s/refs/%s", self->folder.text, self->name.revision.text);
}

static void take_commit(cs_repository *self, const char *text) {
    if (cs_is_hash(text, CS_SHA1_DIGITS))
        memcpy(self->commit, text, sizeof self->commit);
}

static void recall_commit(cs_repository *self) {
    cs_path path;
    cs_text ref;
    take_commit(self, self->name.revision.text);
    if (*self->commit || ref_path(&path, self) != CS_OK ||
        cs_file_load(&ref, path.text, CS_KIB) != CS_OK)
        return;
    ref.data[strcspn(ref.data, "\r\n")] = '\0';
    take_commit(self, ref.data);
    cs_text_free(&ref);
}

cs_status cs_repository_open(cs_repository **repository, const cs_hub_name *name,
                             const cs_context *context) {
    CS_TRY(CS_NEW(*repository, 1));
    cs_repository *self = *repository;
    self->name = *name;
    self->client.context = cs_context_resolve(context);
    self->client.model = self->name.repository.text;
    self->client.activity = "asking the Hub";
    CS_TRY(cs_hub_settings_read(&self->client.settings));
    const char *whole = name->repository.text, *model = cs_path_name(whole);
    cs_label owner = cs_label_printf("%.*s--", (int)strcspn(whole, "/"), whole);
    CS_TRY(cs_path_printf(&self->folder, "%s/models--%s%s", self->client.settings.cache.text,
                          model == whole ? "" : owner.text, model));
    recall_commit(self);
    return CS_OK;
}

void cs_repository_close(cs_repository *repository) {
    if (!repository)
        return;
    cs_hub_disconnect(&repository->client);
    cs_listing_clear(repository);
    free(repository);
}

cs_status cs_snapshot_path(cs_path *path, const cs_repository *repository, const char *name) {
    return cs_path_printf(path, "%s/snapshots/%s%s%s", repository->folder.text, repository->commit,
                          name ? "/" : "", name ? name : "");
}

bool cs_snapshot_has(const cs_repository *repository, const cs_hub_file *file) {
    cs_path path;
    struct stat info;
    return cs_snapshot_path(&path, repository, file->name) == CS_OK &&
           stat(path.text, &info) == 0 && (uint64_t)info.st_size == file->size;
}

const char *cs_blob_name(const cs_hub_file *file) {
    return *file->sha256 ? file->sha256 : file->git_sha1;
}

/* A name beside `path` that no other process uses, in a folder that exists. */
static cs_status prepare_draft(cs_path *draft, const char *path) {
    cs_path folder;
    CS_TRY(cs_path_parent(&folder, path));
    CS_TRY(cs_folder_create(folder.text));
    return cs_path_printf(draft, "%s/.%016" PRIx64 ".tmp", folder.text, cs_staging_new_job());
}

static cs_status publish_draft(const cs_path *draft, const char *path, cs_status status) {
    if (status == CS_OK && rename(draft->text, path) != 0)
        status = cs_fail_errno("cannot create %s", path);
    unlink(draft->text);
    return status;
}

cs_status cs_cache_store(const char *path, const cs_text *content) {
    cs_path draft;
    CS_TRY(prepare_draft(&draft, path));
    return publish_draft(&draft, path, cs_file_save(draft.text, content));
}

cs_status cs_snapshot_link(const cs_repository *repository, const cs_hub_file *file) {
    cs_path path, draft, target;
    CS_TRY(cs_snapshot_path(&path, repository, file->name));
    CS_TRY(cs_path_printf(&target, "../../blobs/%s", cs_blob_name(file)));
    for (const char *slash = file->name; (slash = strchr(slash, '/')); slash++) {
        cs_path from_parent = target;
        CS_TRY(cs_path_join(&target, "..", from_parent.text));
    }
    CS_TRY(prepare_draft(&draft, path.text));
    if (symlink(target.text, draft.text) != 0)
        return cs_fail_errno("cannot link %s", path.text);
    return publish_draft(&draft, path.text, CS_OK);
}

void cs_repository_remember(const cs_repository *repository) {
    cs_path ref;
    cs_text commit = {0};
    cs_text_add(&commit, repository->commit);
    cs_listing_store(repository);
    if (strcmp(repository->commit, repository->name.revision.text) != 0 &&
        ref_path(&ref, repository) == CS_OK && !cs_path_exists(ref.text))
        cs_cache_store(ref.text, &commit);
    cs_text_free(&commit);
}
