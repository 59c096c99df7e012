#include "storage/path.h"

#include "storage/stall.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <ftw.h>
#include <linux/magic.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <unistd.h>

cs_status cs_path_printf(cs_path *path, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(path->text, sizeof path->text, format, arguments);
    va_end(arguments);
    if (length < 0 || length >= PATH_MAX)
        return cs_fail(CS_UNSUPPORTED, "%.200s...: the path is too long", path->text);
    return CS_OK;
}

cs_status cs_path_join(cs_path *path, const char *folder, const char *name) {
    return cs_path_printf(path, "%s%s%s", folder, cs_ends_with(folder, "/") ? "" : "/", name);
}

const char *cs_path_name(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

bool cs_is_entry_name(const char *name) {
    return *name && !strchr(name, '/') && strcmp(name, ".") != 0 && strcmp(name, "..") != 0;
}

bool cs_is_inner_path(const char *name) {
    for (size_t length;; name += length + 1) {
        length = strcspn(name, "/");
        if (length <= 2 && strspn(name, ".") == length) /* empty, "." or ".." */
            return false;
        if (name[length] == '\0')
            return true;
    }
}

cs_status cs_path_check_local(const char *path) {
    /* Python's pathlib makes "s3:/bucket" of a URL, and scp and rsync take "user@host:folder". */
    bool is_remote = fnmatch("+([[:alnum:]+._:-]):[/\\\\]*", path, FNM_EXTMATCH) == 0 ||
                     fnmatch("+([!/:])@+([!/:]):*", path, FNM_EXTMATCH) == 0;
    if (is_remote || strcmp(path, "-") == 0)
        return cs_fail(CS_INVALID,
                       "%s: output can only go to a local path; write it there and then copy it, "
                       "or start with ./ if this is the name that you want",
                       path);
    if (*path == '~' || *path == '$')
        return cs_fail(CS_INVALID,
                       "%s: no shell has expanded its %c; give the full path, or start with ./ if "
                       "this is the name that you want",
                       path, *path);
    return CS_OK;
}

cs_status cs_path_parent(cs_path *parent, const char *path) {
    int length = (int)(cs_path_name(path) - path);
    if (length == 0)
        return cs_path_printf(parent, ".");
    return cs_path_printf(parent, "%.*s", length > 1 ? length - 1 : 1, path);
}

cs_status cs_path_resolve(cs_path *resolved, const char *path) {
    if (realpath(path, resolved->text))
        return CS_OK;
    const char *name = cs_path_name(path);
    if (errno != ENOENT || *path == '\0' || strcmp(path, ".") == 0 || strcmp(name, "..") == 0)
        return cs_fail_errno("%s", path);

    cs_path parent;
    CS_TRY(cs_path_parent(&parent, path));
    CS_TRY(cs_path_resolve(resolved, parent.text));
    if (*name == '\0' || strcmp(name, ".") == 0)
        return CS_OK;
    parent = *resolved;
    return cs_path_join(resolved, parent.text, name);
}

bool cs_path_within(const char *inner, const char *outer) {
    size_t length = strlen(outer);
    return cs_starts_with(inner, outer) &&
           (length == 1 || inner[length] == '\0' || inner[length] == '/');
}

bool cs_path_exists(const char *path) {
    struct stat info;
    return lstat(path, &info) == 0;
}

bool cs_path_is_folder(const char *path) {
    struct stat info;
    return stat(path, &info) == 0 && S_ISDIR(info.st_mode);
}

mode_t cs_path_mode(const char *path) {
    struct stat info;
    return stat(path, &info) == 0 ? info.st_mode & ALLPERMS : ACCESSPERMS;
}

/* A file system without modes, such as FAT or a mounted bucket, refuses to change one. */
cs_status cs_path_restrict(const char *path, mode_t allowed) {
    mode_t mode = cs_path_mode(path), excess = mode & ~allowed & (S_IRWXG | S_IRWXO);
    if (excess && chmod(path, mode & ~excess) != 0 && errno != EPERM && !cs_errno_is_unsupported())
        return cs_fail_errno("cannot set the mode of %s", path);
    return CS_OK;
}

cs_status cs_folder_list(cs_names *names, const char *folder) {
    *names = (cs_names){0};
    DIR *listing = opendir(folder);
    if (!listing)
        return cs_fail_errno("%s", folder);
    cs_status status = CS_OK;
    while (status == CS_OK) {
        errno = 0;
        const struct dirent *entry = readdir(listing);
        if (!entry) {
            if (errno != 0)
                status = cs_fail_errno("%s", folder);
            break;
        }
        if (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0)
            status = cs_names_add(names, entry->d_name);
    }
    closedir(listing);
    if (status != CS_OK)
        cs_names_free(names);
    cs_names_sort(names);
    return status;
}

cs_status cs_folder_create(const char *folder) {
    if (cs_path_is_folder(folder))
        return CS_OK;
    cs_path parent;
    CS_TRY(cs_path_parent(&parent, folder));
    if (strcmp(parent.text, folder) != 0)
        CS_TRY(cs_folder_create(parent.text));
    if (mkdir(folder, 0777) != 0 && errno != EEXIST)
        return cs_fail_errno("cannot create %s", folder);
    return cs_folder_sync(parent.text);
}

cs_status cs_folder_create_above(const char *path) {
    cs_path folder;
    CS_TRY(cs_path_parent(&folder, path));
    return cs_folder_create(folder.text);
}

const char *cs_temporary_folder(void) {
    const char *folder = getenv("TMPDIR");
    return folder && *folder ? folder : "/tmp";
}

bool cs_folder_is_empty(const char *folder) {
    cs_names entries;
    bool is_empty = cs_folder_list(&entries, folder) == CS_OK && entries.count == 0;
    cs_names_free(&entries);
    return is_empty;
}

cs_status cs_path_nearest_folder(cs_path *folder, const char *path) {
    CS_TRY(cs_path_resolve(folder, path));
    while (!cs_path_is_folder(folder->text)) {
        cs_path below = *folder;
        CS_TRY(cs_path_parent(folder, below.text));
    }
    return CS_OK;
}

/* Nothing is put in a new folder before its name is synced, so only an empty one is in doubt. */
cs_status cs_folder_establish(const char *folder) {
    cs_path nearest, parent;
    CS_TRY(cs_path_nearest_folder(&nearest, folder));
    CS_TRY(cs_path_parent(&parent, nearest.text));
    if (cs_folder_is_empty(nearest.text) && access(parent.text, R_OK | W_OK) == 0)
        CS_TRY(cs_folder_sync(parent.text));
    return cs_folder_create(folder);
}

cs_status cs_folder_sync(const char *folder) {
    int fd = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd < 0)
        return cs_fail_errno("%s", folder);
    /* EINVAL: the file system has no such thing as syncing a folder. */
    cs_status status = CS_OK;
    cs_storage_call call;
    cs_call_begin(&call, "syncing", folder);
    if (fsync(fd) != 0 && errno != EINVAL)
        status = cs_fail_errno("cannot sync %s", folder);
    close(fd);
    return cs_call_end(&call, status);
}

static int remove_entry(const char *path, const struct stat *info, int kind, struct FTW *walk) {
    (void)info, (void)kind;
    cs_path folder; /* A read-only folder inside the tree is opened up, but not the one above it. */
    if (remove(path) != 0 && errno == EACCES && walk->level > 0 &&
        cs_path_parent(&folder, path) == CS_OK && chmod(folder.text, S_IRWXU) == 0)
        remove(path);
    return 0;
}

void cs_path_remove(const char *path) {
    nftw(path, remove_entry, 16, FTW_DEPTH | FTW_PHYS | FTW_MOUNT);
}

cs_status cs_folder_sync_tree(const char *folder) {
    cs_names entries;
    cs_status status = cs_folder_list(&entries, folder);
    for (size_t i = 0; status == CS_OK && i < entries.count; i++) {
        cs_path entry;
        status = cs_path_join(&entry, folder, entries.items[i]);
        struct stat found;
        if (status == CS_OK && lstat(entry.text, &found) == 0 && S_ISDIR(found.st_mode))
            status = cs_folder_sync_tree(entry.text);
    }
    cs_names_free(&entries);
    return status == CS_OK ? cs_folder_sync(folder) : status;
}

uint64_t cs_path_usage(const char *path) {
    struct stat found;
    if (lstat(path, &found) != 0)
        return 0;
    uint64_t bytes = (uint64_t)found.st_blocks * 512;
    cs_names entries = {0};
    cs_path entry;
    if (S_ISDIR(found.st_mode) && cs_folder_list(&entries, path) == CS_OK)
        for (size_t i = 0; i < entries.count; i++)
            if (cs_path_join(&entry, path, entries.items[i]) == CS_OK)
                bytes += cs_path_usage(entry.text);
    cs_names_free(&entries);
    return bytes;
}

bool cs_path_is_in_memory(const char *path) {
    cs_path folder;
    struct statfs found;
    return cs_path_nearest_folder(&folder, path) == CS_OK && statfs(folder.text, &found) == 0 &&
           found.f_type == TMPFS_MAGIC;
}
