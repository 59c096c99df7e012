/* Paths and folders. */
#ifndef CS_STORAGE_PATH_H
#define CS_STORAGE_PATH_H

#include "base/text.h"

#include <limits.h>
#include <sys/types.h>

typedef struct {
    char text[PATH_MAX];
} cs_path;

cs_status cs_path_printf(cs_path *path, const char *format, ...) CS_PRINTF(2, 3);
cs_status cs_path_join(cs_path *path, const char *folder, const char *name);
/* The folder that holds `path`; "." for a bare name. */
cs_status cs_path_parent(cs_path *parent, const char *path);
const char *cs_path_name(const char *path);
/* Whether a name that came from a file stands for something directly inside a folder. */
bool cs_is_entry_name(const char *name);
/* Likewise for something at any depth inside it. */
bool cs_is_inner_path(const char *name);
/* Fails for what is spelled as a place that is not on this machine's file system, such as a URL, or
 * was meant for a shell to expand. Creating it would put the output where nobody looks. */
cs_status cs_path_check_local(const char *path);
/* An absolute path without links, even if its last components do not exist yet. */
cs_status cs_path_resolve(cs_path *resolved, const char *path);
/* Whether `inner` is `outer` or lies below it. Both must be resolved. */
bool cs_path_within(const char *inner, const char *outer);

/* A dangling link exists. */
bool cs_path_exists(const char *path);
bool cs_path_is_folder(const char *path);
/* The permissions of what `path` leads to; all of them if it cannot be seen. */
mode_t cs_path_mode(const char *path);
/* Takes from the group and from others each permission that `allowed` lacks. */
cs_status cs_path_restrict(const char *path, mode_t allowed);
/* Whether it is in tmpfs, or would be if it were made. */
bool cs_path_is_in_memory(const char *path);
/* The innermost folder that exists, of `path` and those above it. */
cs_status cs_path_nearest_folder(cs_path *folder, const char *path);

/* The entries of a folder in name order, hidden ones included. */
cs_status cs_folder_list(cs_names *names, const char *folder);
/* Creates the folder and any missing above it, durably. */
cs_status cs_folder_create(const char *folder);
/* Likewise, and also syncs one that a killed process has just made. */
cs_status cs_folder_establish(const char *folder);
/* cs_folder_create for the folder that holds `path`. */
cs_status cs_folder_create_above(const char *path);
/* TMPDIR, or else /tmp. */
const char *cs_temporary_folder(void);
bool cs_folder_is_empty(const char *folder);
cs_status cs_folder_sync(const char *folder);
/* The folder and those below it, but not the files in them, nor what links lead to. */
cs_status cs_folder_sync_tree(const char *folder);
/* The disk space that a file or a whole tree takes, as far as can be seen. */
uint64_t cs_path_usage(const char *path);
/* Removes a file or a whole tree as far as it can, without following links. */
void cs_path_remove(const char *path);

#endif
