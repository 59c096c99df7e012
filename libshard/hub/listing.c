/* The files of a commit. Names and hashes become paths, so each is checked as it comes in. */
#include "hub/repository.h"

#include "base/json_write.h"
#include "base/memory.h"
#include "storage/text_file.h"

#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#define LONGEST_ANSWER (16 * CS_MIB)
#define MOST_PAGES 1000
#define TREE_VERSION 1

void cs_listing_clear(cs_repository *repository) {
    for (size_t i = 0; i < repository->count; i++)
        free(repository->files[i].name);
    free(repository->files);
    repository->files = NULL;
    repository->count = 0;
}

cs_hub_file *cs_listing_find(const cs_repository *repository, const char *name) {
    for (size_t i = 0; i < repository->count; i++)
        if (strcmp(repository->files[i].name, name) == 0)
            return &repository->files[i];
    return NULL;
}

static cs_status append(cs_repository *self, const char *name, cs_hub_file file) {
    CS_TRY(CS_GROW(self->files, self->count));
    CS_TRY(cs_copy_string(&file.name, name));
    self->files[self->count++] = file;
    return CS_OK;
}

static cs_status add_file(cs_repository *self, const char *name, const cJSON *size,
                          const char *git_sha1, const char *sha256, const char *xet) {
    int64_t bytes;
    if (sha256 && *sha256 == '*') /* as the Hub shows them to those without access */
        return cs_fail(CS_SYSTEM, CS_GATED);
    if (!cs_is_contained_path(name))
        return cs_fail(CS_SYSTEM, "the listing has a file name that is no path inside the model");
    if (!cs_json_count(size, &bytes) || !cs_is_hash(git_sha1, CS_SHA1_DIGITS) ||
        (sha256 && !cs_is_hash(sha256, CS_SHA256_DIGITS)))
        return cs_fail(CS_SYSTEM, "the listing has no valid size and hash for %s", name);
    cs_hub_file file = {.size = (uint64_t)bytes};
    memcpy(file.git_sha1, git_sha1, sizeof file.git_sha1);
    if (sha256)
        memcpy(file.sha256, sha256, sizeof file.sha256);
    if (cs_is_hash(xet, CS_SHA256_DIGITS))
        memcpy(file.xet, xet, sizeof file.xet);
    return append(self, name, file);
}

static const char *string_at(const cJSON *object, const char *key) {
    return cs_json_string(cs_json_get(object, key));
}

/* ---- From the Hub ---- */

cs_status cs_file_url(cs_path *url, const cs_repository *repository, const cs_hub_file *file) {
    CS_TRY(cs_path_printf(url, "%s/%s/resolve/%s/", repository->client.settings.endpoint.text,
                          repository->name.repository.text, repository->commit));
    return cs_url_append(url, file->name, "/");
}

static cs_status take_answer(void *user, uint64_t offset, const char *data, size_t size) {
    cs_text *text = user;
    if (offset == 0) { /* the checked parser takes objects only */
        cs_text_free(text);
        cs_text_add(text, "{\"answer\":");
    }
    if (offset + size > LONGEST_ANSWER)
        return cs_fail(CS_SYSTEM, "the server's answer is too long");
    cs_text_append(text, data, size);
    return cs_text_status(text);
}

static cs_status ask(cs_repository *self, const char *url, cs_path *next_page,
                     cs_status (*use)(cs_repository *self, const cJSON *answer)) {
    cs_text text = {0};
    cJSON *json = NULL;
    cs_status status = cs_hub_get(&self->client, &(cs_hub_request){.url = url,
                                                                   .end = CS_UNKNOWN_SIZE,
                                                                   .take = take_answer,
                                                                   .user = &text,
                                                                   .next_page = next_page});
    cs_text_add(&text, "}");
    if (status == CS_OK && (text.failed || cs_json_parse_object(&json, &text) != CS_OK))
        status = cs_fail(CS_SYSTEM, "the server's answer is not JSON");
    if (status == CS_OK)
        status = use(self, cs_json_get(json, "answer"));
    cJSON_Delete(json);
    cs_text_free(&text);
    return status;
}

static cs_status use_commit(cs_repository *self, const cJSON *answer) {
    const char *commit = string_at(answer, "sha");
    if (!cs_is_hash(commit, CS_SHA1_DIGITS))
        return cs_fail(CS_SYSTEM, "the server's answer has no valid commit");
    memcpy(self->commit, commit, sizeof self->commit);
    return CS_OK;
}

static cs_status use_page(cs_repository *self, const cJSON *answer) {
    if (!cJSON_IsArray(answer))
        return cs_fail(CS_SYSTEM, "the server's answer is not a listing");
    for (const cJSON *entry = answer->child; entry; entry = entry->next) {
        const char *type = string_at(entry, "type");
        if (type && strcmp(type, "file") == 0)
            CS_TRY(add_file(self, string_at(entry, "path"), cs_json_get(entry, "size"),
                            string_at(entry, "oid"), string_at(cs_json_get(entry, "lfs"), "oid"),
                            string_at(entry, "xetHash")));
    }
    return CS_OK;
}

static cs_status api_url(cs_path *url, const cs_repository *self, const char *topic,
                         const char *revision) {
    CS_TRY(cs_path_printf(url, "%s/api/models/%s/%s/", self->client.settings.endpoint.text,
                          self->name.repository.text, topic));
    return cs_url_append(url, revision, "");
}

static cs_status fetch_commit(cs_repository *self) {
    cs_path url;
    CS_TRY(api_url(&url, self, "revision", self->name.revision.text));
    return ask(self, url.text, NULL, use_commit);
}

static cs_status fetch_tree(cs_repository *self) {
    cs_path url;
    CS_TRY(api_url(&url, self, "tree", self->commit));
    CS_TRY(cs_url_append(&url, "?recursive=true&expand=false", "?=&"));
    for (int page = 0; *url.text; page++) {
        cs_path next = {""};
        if (page == MOST_PAGES)
            return cs_fail(CS_SYSTEM, "the listing does not end");
        CS_TRY(ask(self, url.text, &next, use_page));
        url = next;
    }
    return CS_OK;
}

/* ---- In the cache ---- */

static cs_status tree_path(cs_path *path, const cs_repository *self) {
    return cs_path_printf(path, "%s/trees/%s.json", self->folder.text, self->commit);
}

static bool recall_tree(cs_repository *self) {
    cs_path path;
    cJSON *tree;
    if (tree_path(&path, self) != CS_OK || cs_json_load_object(&tree, path.text) != CS_OK)
        return false;
    int64_t version;
    const cJSON *files = cs_json_get(tree, "files");
    bool is_sound = cs_json_count(cs_json_get(tree, "format_version"), &version) &&
                    version == TREE_VERSION && cJSON_IsObject(files);
    for (const cJSON *file = is_sound ? files->child : NULL; is_sound && file; file = file->next)
        is_sound =
            add_file(self, file->string, cs_json_get(file, "size"), string_at(file, "blob_id"),
                     string_at(file, "lfs_sha256"), string_at(file, "xet_hash")) == CS_OK;
    cJSON_Delete(tree);
    if (!is_sound)
        cs_listing_clear(self);
    return is_sound;
}

cs_status cs_listing_store(const cs_repository *repository) {
    cs_path path;
    CS_TRY(tree_path(&path, repository));
    if (cs_path_exists(path.text))
        return CS_OK;
    cs_json_writer json = {.line_depth = 2};
    cs_json_begin_object(&json, NULL);
    cs_json_put_count(&json, "format_version", TREE_VERSION);
    cs_json_begin_object(&json, "files");
    for (size_t i = 0; i < repository->count; i++) {
        const cs_hub_file *file = &repository->files[i];
        cs_json_begin_object(&json, file->name);
        cs_json_put_count(&json, "size", file->size);
        cs_json_put_string(&json, "blob_id", file->git_sha1);
        if (*file->sha256) {
            cs_json_put_string(&json, "lfs_sha256", file->sha256);
            cs_json_put_count(&json, "lfs_size", file->size);
        }
        if (*file->xet)
            cs_json_put_string(&json, "xet_hash", file->xet);
        cs_json_end_object(&json);
    }
    cs_json_end_object(&json);
    cs_json_end_object(&json);
    cs_status status = cs_cache_store(path.text, &json.text);
    cs_text_free(&json.text);
    return status;
}

cs_status cs_listing_get(cs_repository *repository) {
    if (!*repository->commit)
        CS_TRY(fetch_commit(repository));
    cs_status status = recall_tree(repository) ? CS_OK : fetch_tree(repository);
    if (status != CS_OK)
        cs_listing_clear(repository);
    return status;
}

cs_status cs_listing_guess(cs_repository *repository) {
    cs_path path;
    cs_names names;
    CS_TRY(cs_snapshot_path(&path, repository, NULL));
    cs_status status = cs_folder_list(&names, path.text);
    for (size_t i = 0; status == CS_OK && i < names.count; i++) {
        struct stat info;
        status = cs_snapshot_path(&path, repository, names.items[i]);
        if (status == CS_OK && stat(path.text, &info) == 0 && S_ISREG(info.st_mode))
            status =
                append(repository, names.items[i], (cs_hub_file){.size = (uint64_t)info.st_size});
    }
    cs_names_free(&names);
    return status;
}
