/* A temporary folder that looks like the snapshot: links to the files that the cache has, and
 * stand-ins for the rest. */
#include "hub/repository.h"

#include "base/memory.h"
#include "storage/file.h"

#include <string.h>
#include <unistd.h>

/* Readers take a header in many small steps, so a request brings at least this much. */
#define WINDOW (16 * CS_KIB)

typedef struct remote_file {
    cs_stand_in stand_in;
    cs_hub_view *view;
    const cs_hub_file *file;
    cs_path shortcut;
    uint64_t window_begin, window_end;
    char window[WINDOW];
    struct remote_file *next;
} remote_file;

struct cs_hub_view {
    cs_repository *repository;
    cs_path root, folder;
    remote_file *files;
    pthread_t opener;
    cs_context context;   /* whose callbacks are for the opener's thread alone */
    pthread_mutex_t lock; /* for the client and the windows */
};

typedef struct {
    char *data;
    uint64_t begin;
} destination;

static cs_status take(void *user, uint64_t offset, const char *data, size_t size) {
    const destination *to = user;
    memcpy(to->data + (offset - to->begin), data, size);
    return CS_OK;
}

static cs_status fetch(remote_file *self, uint64_t begin, uint64_t end, void *data) {
    cs_repository *repository = self->view->repository;
    cs_path url;
    CS_TRY(cs_file_url(&url, repository, self->file));
    destination to = {data, begin};
    cs_hub_request request = {url.text, begin, end, take, &to, .shortcut = &self->shortcut};
    cs_status status = cs_hub_get(&repository->client, &request);
    return cs_blame(status, "%s", self->file->name);
}

static cs_status read_locked(remote_file *self, uint64_t offset, void *data, size_t size) {
    if (offset > self->file->size || size > self->file->size - offset)
        return cs_fail(CS_DAMAGED, "%s: the file ends early", self->file->name);
    if (size > WINDOW)
        return fetch(self, offset, offset + size, data);
    if (offset < self->window_begin || offset + size > self->window_end) {
        uint64_t end = CS_MIN(offset + WINDOW, self->file->size);
        self->window_begin = self->window_end = offset;
        CS_TRY(fetch(self, offset, end, self->window));
        self->window_end = end;
    }
    memcpy(data, self->window + (offset - self->window_begin), size);
    return CS_OK;
}

static cs_status read_remote(cs_stand_in *stand_in, uint64_t offset, void *data, size_t size) {
    remote_file *self = (remote_file *)stand_in;
    cs_hub_view *view = self->view;
    pthread_mutex_lock(&view->lock);
    cs_context *context = &view->repository->client.context;
    bool is_opener = pthread_equal(pthread_self(), view->opener);
    context->note = is_opener ? view->context.note : NULL;
    context->progress = is_opener ? view->context.progress : NULL;
    cs_status status = read_locked(self, offset, data, size);
    pthread_mutex_unlock(&view->lock);
    return status;
}

static cs_status add_remote(cs_hub_view *view, const cs_hub_file *file, const char *path) {
    remote_file *self;
    CS_TRY(CS_NEW(self, 1));
    self->stand_in = (cs_stand_in){.size = file->size, .read = read_remote};
    self->view = view;
    self->file = file;
    self->next = view->files;
    view->files = self;
    CS_TRY(cs_stand_in_create(&self->stand_in, path));
    /* Being offline or refused shows now, and not as some reader's complaint. */
    char first;
    return self->next ? CS_OK : read_locked(self, 0, &first, CS_MIN(file->size, 1));
}

static cs_status add_file(cs_hub_view *view, const cs_hub_file *file) {
    cs_path path, cached, target;
    CS_TRY(cs_path_join(&path, view->folder.text, file->name));
    if (cs_path_exists(path.text))
        return CS_OK;
    CS_TRY(cs_folder_create_above(path.text));
    if (!cs_snapshot_has(view->repository, file))
        return add_remote(view, file, path.text);
    CS_TRY(cs_snapshot_path(&cached, view->repository, file->name));
    CS_TRY(cs_path_resolve(&target, cached.text));
    return symlink(target.text, path.text) == 0 ? CS_OK
                                                : cs_fail_errno("cannot link %s", path.text);
}

cs_status cs_view_fill(cs_hub_view *view) {
    for (size_t i = 0; i < view->repository->count; i++)
        if (view->repository->files[i].is_wanted)
            CS_TRY(add_file(view, &view->repository->files[i]));
    return CS_OK;
}

cs_status cs_view_open(cs_hub_view **view, cs_path *folder, cs_repository *repository) {
    CS_TRY(CS_NEW(*view, 1));
    cs_hub_view *self = *view;
    self->repository = repository;
    self->opener = pthread_self();
    self->context = repository->client.context;
    pthread_mutex_init(&self->lock, NULL);
    cs_path root;
    CS_TRY(cs_path_join(&root, cs_temporary_folder(), "coloshard-XXXXXX"));
    if (!mkdtemp(root.text))
        return cs_fail_errno("cannot create %s", root.text);
    self->root = root;
    CS_TRY(cs_path_join(&self->folder, root.text, repository->name.repository.text));
    *folder = self->folder;
    return cs_folder_create(folder->text);
}

void cs_hub_view_close(cs_hub_view *view) {
    if (!view)
        return;
    for (remote_file *file = view->files, *next; file; file = next) {
        next = file->next;
        cs_stand_in_withdraw(&file->stand_in);
        free(file);
    }
    if (*view->root.text)
        cs_path_remove(view->root.text);
    pthread_mutex_destroy(&view->lock);
    cs_repository_close(view->repository);
    free(view);
}
