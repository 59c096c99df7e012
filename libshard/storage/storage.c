/* Finding a path's row in the table, and passing on to it what path.h and staging.h ask. */
#include "storage/storage.h"

#include "base/memory.h"

#include <assert.h>
#include <stdio.h>

/* The rows that are always there. The local one has no prefix, and takes the paths that are left.
 */
static cs_storage *const table[] = {&cs_local_storage};

static cs_storage *mounted;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static cs_storage *find_mounted(const char *path) {
    cs_storage *row = mounted;
    while (row && !cs_path_within(path, row->prefix))
        row = row->next;
    return row;
}

bool cs_storage_mount(cs_storage *storage) {
    assert(!cs_ends_with(storage->prefix, "/"));
    pthread_mutex_lock(&lock);
    bool is_free = !find_mounted(storage->prefix);
    if (is_free) {
        storage->next = mounted;
        mounted = storage;
    }
    pthread_mutex_unlock(&lock);
    return is_free;
}

void cs_storage_unmount(cs_storage *storage) {
    pthread_mutex_lock(&lock);
    cs_storage **link = &mounted;
    while (*link && *link != storage)
        link = &(*link)->next;
    if (*link)
        *link = storage->next;
    pthread_mutex_unlock(&lock);
}

cs_storage *cs_storage_of(const char *path) {
    pthread_mutex_lock(&lock);
    cs_storage *row = find_mounted(path);
    pthread_mutex_unlock(&lock);
    for (size_t i = 0; !row && i < CS_LENGTH(table); i++)
        if (table[i]->prefix && cs_path_within(path, table[i]->prefix))
            row = table[i];
    return row ? row : &cs_local_storage;
}

cs_status cs_storage_to_write(cs_storage **storage, const char *path) {
    *storage = cs_storage_of(path);
    if (!(*storage)->create)
        return cs_fail(CS_INVALID, "%s can only be read; name a local path", path);
    return CS_OK;
}

bool cs_path_is_local(const char *path) {
    return cs_storage_of(path) == &cs_local_storage;
}

cs_status cs_path_check_writable(const char *path) {
    cs_storage *storage;
    CS_TRY(cs_storage_to_write(&storage, path));
    return storage == &cs_local_storage ? cs_path_check_local(path) : CS_OK;
}

cs_status cs_path_stat(cs_stat *found, const char *path) {
    cs_storage *storage = cs_storage_of(path);
    *found = (cs_stat){.kind = CS_ABSENT, .mode = ACCESSPERMS};
    return storage->stat(storage, path, found);
}

cs_status cs_path_require(cs_stat *found, const char *path) {
    CS_TRY(cs_path_stat(found, path));
    return found->kind == CS_ABSENT ? cs_fail(CS_SYSTEM, "%s: No such file or directory", path)
                                    : CS_OK;
}

static cs_stat stat_quietly(const char *path) {
    char earlier[CS_MESSAGE_SIZE];
    snprintf(earlier, sizeof earlier, "%s", cs_last_error());
    cs_stat found;
    if (cs_path_stat(&found, path) != CS_OK)
        cs_set_error("%s", earlier);
    return found;
}

bool cs_path_exists(const char *path) {
    cs_stat found = stat_quietly(path);
    return found.kind != CS_ABSENT || found.is_link;
}

bool cs_path_is_folder(const char *path) {
    return stat_quietly(path).kind == CS_FOLDER;
}

mode_t cs_path_mode(const char *path) {
    return stat_quietly(path).mode;
}

cs_status cs_folder_list(cs_names *names, const char *folder) {
    cs_storage *storage = cs_storage_of(folder);
    *names = (cs_names){0};
    cs_status status = storage->list(storage, folder, names);
    if (status != CS_OK)
        cs_names_free(names);
    cs_names_sort(names);
    return status;
}

bool cs_folder_is_empty(const char *folder) {
    CS_SCOPED(cs_names) entries = {0};
    return cs_folder_list(&entries, folder) == CS_OK && entries.count == 0;
}

cs_status cs_path_rename(const char *from, const char *to) {
    cs_storage *storage;
    CS_TRY(cs_storage_to_write(&storage, to));
    assert(storage == cs_storage_of(from));
    return storage->rename(storage, from, to);
}

cs_status cs_path_delete(const char *path) {
    cs_storage *storage;
    CS_TRY(cs_storage_to_write(&storage, path));
    return storage->remove(storage, path);
}

cs_status cs_staging_check(const char *destination, bool overwrite) {
    CS_TRY(cs_path_check_writable(destination));
    cs_storage *storage = cs_storage_of(destination);
    return storage->check_output(storage, destination, overwrite);
}

static cs_status begin(cs_staging *staging, const char *destination, bool overwrite, uint64_t job,
                       const char *mark) {
    *staging = (cs_staging){.overwrite = overwrite, .lock = -1};
    CS_TRY(cs_storage_to_write(&staging->storage, destination));
    return staging->storage->begin(staging, destination, job, mark);
}

cs_status cs_staging_begin(cs_staging *staging, const char *destination, bool overwrite,
                           uint64_t job) {
    return begin(staging, destination, overwrite, job, NULL);
}

cs_status cs_staging_resume(cs_staging *staging, const char *destination, bool overwrite,
                            const char *mark) {
    return begin(staging, destination, overwrite, cs_staging_new_job(), mark);
}

cs_status cs_staging_commit(cs_staging *staging, cs_output_lister *list) {
    return staging->storage->commit(staging, NULL, list);
}

cs_status cs_staging_commit_file(cs_staging *staging, const char *member) {
    return staging->storage->commit(staging, member, NULL);
}

static void end(cs_staging *staging, bool keep) {
    if (staging->is_owner)
        staging->storage->end(staging, keep);
    staging->is_owner = false;
}

void cs_staging_end(cs_staging *staging) {
    end(staging, false);
}

void cs_staging_abandon(cs_staging *staging) {
    end(staging, true);
}

/* ---- Calls that are under way ---- */

static bool is_watched;
static pthread_mutex_t calls_lock;
static cs_storage_call *newest;

void cs_stall_watch(void) {
    pthread_mutex_init(&calls_lock, NULL);
    newest = NULL;
    is_watched = true;
}

void cs_call_begin(cs_storage_call *call) {
    call->is_listed = is_watched;
    if (!call->is_listed)
        return;
    pthread_mutex_lock(&calls_lock);
    call->next = newest;
    newest = call;
    pthread_mutex_unlock(&calls_lock);
}

void cs_call_end(cs_storage_call *call) {
    if (!call->is_listed)
        return;
    pthread_mutex_lock(&calls_lock);
    cs_storage_call **link = &newest;
    while (*link != call)
        link = &(*link)->next;
    *link = call->next;
    pthread_mutex_unlock(&calls_lock);
}

cs_status cs_stall_check(double seconds, double limit) {
    cs_status status = CS_OK;
    pthread_mutex_lock(&calls_lock);
    for (cs_storage_call *call = newest; call && status == CS_OK; call = call->next) {
        if (call->age >= limit)
            status = cs_fail(CS_TIMED_OUT, "%s %s", call->action, call->path);
        call->age += seconds;
    }
    pthread_mutex_unlock(&calls_lock);
    return status;
}
