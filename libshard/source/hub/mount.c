/* A model on the Hub as a read-only row of the storage table, hf://ORG/NAME@COMMIT. It shows the
 * wanted files. Those that the cache has are read from there, and the rest by range requests. */
#include "source/hub/repository.h"

#include "base/memory.h"
#include "storage/storage.h"

#include <assert.h>
#include <string.h>

/* Readers take a header in many small steps, so a request brings at least this much. */
#define WINDOW (16 * CS_KIB)

typedef struct mounted_file {
    const cs_hub_file *listed;
    cs_file cached; /* open if the cache has it */
    cs_path redirect;
    uint64_t window_begin, window_end;
    char window[WINDOW];
    struct mounted_file *next;
} mounted_file;

struct cs_hub_mount {
    cs_storage storage;
    cs_path prefix;
    cs_repository *repository;
    mounted_file *files; /* those that have been read */
    pthread_t opener;
    cs_context context;   /* whose callbacks are for the opener's thread alone */
    pthread_mutex_t lock; /* for the client and `files` */
};

static const char *name_in_model(const cs_storage *storage, const char *path) {
    path += strlen(storage->prefix);
    return path + (*path == '/');
}

/* What follows `folder` in the name of a wanted file; NULL if it is not such a file's folder. */
static const char *name_below(const cs_hub_file *file, const char *folder) {
    size_t length = strlen(folder) - cs_ends_with(folder, "/");
    if (!file->is_wanted || strncmp(file->name, folder, length) != 0)
        return NULL;
    return length == 0 ? file->name : file->name[length] == '/' ? file->name + length + 1 : NULL;
}

static cs_status stat_path(cs_storage *storage, const char *path, cs_stat *found) {
    const cs_repository *repository = ((cs_hub_mount *)storage)->repository;
    const char *name = name_in_model(storage, path);
    for (size_t i = 0; i < repository->count; i++)
        if (name_below(&repository->files[i], name))
            found->kind = CS_FOLDER;
    const cs_hub_file *file = cs_listing_find(repository, name);
    if (!file || !file->is_wanted)
        return CS_OK;
    found->kind = CS_FILE;
    found->size = file->size;
    found->is_remote = !cs_snapshot_has(repository, file);
    found->version = strtoull(cs_label_printf("%.16s", cs_blob_name(file)).text, NULL, 16);
    return CS_OK;
}

static cs_status list(cs_storage *storage, const char *folder, cs_names *names) {
    const cs_repository *repository = ((cs_hub_mount *)storage)->repository;
    for (size_t i = 0; i < repository->count; i++) {
        const char *rest = name_below(&repository->files[i], name_in_model(storage, folder));
        if (!rest)
            continue;
        cs_path entry;
        CS_TRY(cs_path_printf(&entry, "%.*s", (int)strcspn(rest, "/"), rest));
        CS_TRY(cs_sorted_names_insert(names, entry.text));
    }
    return names->count > 0 ? CS_OK : cs_fail(CS_SYSTEM, "%s: no such folder", folder);
}

typedef struct {
    char *data;
    uint64_t begin;
} destination;

static cs_status take(void *user, uint64_t offset, const char *data, size_t size) {
    const destination *to = user;
    memcpy(to->data + (offset - to->begin), data, size);
    return CS_OK;
}

static cs_status fetch(cs_hub_mount *mount, mounted_file *file, uint64_t begin, uint64_t end,
                       void *data) {
    cs_path url;
    CS_TRY(cs_file_url(&url, mount->repository, file->listed));
    destination to = {data, begin};
    cs_hub_request request = {url.text, begin, end, take, &to, .redirect = &file->redirect};
    return cs_blame(cs_hub_get(&mount->repository->client, &request), "%s", file->listed->name);
}

static cs_status find_file(mounted_file **file, cs_hub_mount *mount, const cs_hub_file *listed) {
    for (*file = mount->files; *file; *file = (*file)->next)
        if ((*file)->listed == listed)
            return CS_OK;
    CS_TRY(CS_NEW(*file, 1));
    (*file)->listed = listed;
    (*file)->next = mount->files;
    mount->files = *file;
    cs_path cached;
    CS_TRY(cs_snapshot_path(&cached, mount->repository, listed->name));
    return cs_snapshot_has(mount->repository, listed) ? cs_file_open(&(*file)->cached, cached.text)
                                                      : CS_OK;
}

static cs_status read_locked(cs_hub_mount *mount, const cs_hub_file *listed, uint64_t offset,
                             void *data, size_t size) {
    mounted_file *file;
    CS_TRY(find_file(&file, mount, listed));
    if (file->cached.path)
        return cs_file_read(&file->cached, offset, data, size);
    if (offset > listed->size || size > listed->size - offset)
        return cs_fail(CS_DAMAGED, "%s: the file ends early", listed->name);
    if (size > WINDOW)
        return fetch(mount, file, offset, offset + size, data);
    if (offset < file->window_begin || offset + size > file->window_end) {
        uint64_t end = CS_MIN(offset + WINDOW, listed->size);
        file->window_begin = file->window_end = offset;
        CS_TRY(fetch(mount, file, offset, end, file->window));
        file->window_end = end;
    }
    memcpy(data, file->window + (offset - file->window_begin), size);
    return CS_OK;
}

static cs_status read_file(cs_file *file, uint64_t offset, void *data, size_t size) {
    cs_hub_mount *mount = (cs_hub_mount *)file->storage;
    const cs_hub_file *listed =
        cs_listing_find(mount->repository, name_in_model(file->storage, file->path));
    assert(listed);
    pthread_mutex_lock(&mount->lock);
    cs_context *context = &mount->repository->client.context;
    bool is_opener = pthread_equal(pthread_self(), mount->opener);
    context->note = is_opener ? mount->context.note : NULL;
    context->progress = is_opener ? mount->context.progress : NULL;
    cs_status status = read_locked(mount, listed, offset, data, size);
    pthread_mutex_unlock(&mount->lock);
    return status;
}

cs_status cs_hub_mount_open(cs_hub_mount **mount, cs_path *folder, cs_repository *repository,
                            const cs_hub_file *uncached) {
    CS_TRY(CS_NEW(*mount, 1));
    cs_hub_mount *self = *mount;
    self->storage =
        (cs_storage){self->prefix.text, .stat = stat_path, .list = list, .read = read_file};
    self->repository = repository;
    self->opener = pthread_self();
    self->context = repository->client.context;
    pthread_mutex_init(&self->lock, NULL);
    /* A process may have several views of one model, which want different files. */
    cs_label name = cs_label_printf("%.7s", repository->commit);
    for (int copy = 2;; copy++) {
        CS_TRY(cs_path_printf(&self->prefix, "hf://%s@%s", repository->name.repository.text,
                              name.text));
        if (cs_storage_mount(&self->storage))
            break;
        name = cs_label_printf("%.7s#%d", repository->commit, copy);
    }
    *folder = self->prefix;
    /* Being offline or refused shows now, and not as some reader's complaint. */
    char first;
    return read_locked(self, uncached, 0, &first, CS_MIN(uncached->size, 1));
}

void cs_hub_mount_close(cs_hub_mount *mount) {
    if (!mount)
        return;
    cs_storage_unmount(&mount->storage);
    for (mounted_file *file = mount->files, *next; file; file = next) {
        next = file->next;
        cs_file_close(&file->cached);
        free(file);
    }
    pthread_mutex_destroy(&mount->lock);
    cs_repository_close(mount->repository);
    free(mount);
}
