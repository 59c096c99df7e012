#include "storage/file.h"

#include "base/crc32c.h"
#include "base/memory.h"
#include "storage/path.h"
#include "storage/stall.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/resource.h>
#include <unistd.h>

#define LARGE_FILE (16 * CS_MIB)

static atomic_long kept_descriptors;
static _Thread_local char failed_read[CS_MESSAGE_SIZE];

/* Keeps `fd` for later calls if half of the process's descriptors are still free for others.
 * Passes on `status`, or else an error that a network file system has saved up for the close. */
static cs_status keep_or_close(cs_file *file, int fd, cs_status status) {
    if (fd == atomic_load(&file->fd))
        return status;
    struct rlimit limit = {0};
    getrlimit(RLIMIT_NOFILE, &limit);
    int none = -1;
    if ((rlim_t)atomic_load(&kept_descriptors) < limit.rlim_cur / 2 &&
        atomic_compare_exchange_strong(&file->fd, &none, fd))
        atomic_fetch_add(&kept_descriptors, 1);
    else if (close(fd) != 0 && file->writable && status == CS_OK)
        return cs_fail_errno("cannot write %s", file->path);
    return status;
}

static cs_status borrow_descriptor(cs_file *file, int *fd) {
    *fd = atomic_load(&file->fd);
    if (*fd < 0)
        *fd = open(file->path, (file->writable ? O_WRONLY : O_RDONLY) | O_CLOEXEC);
    return *fd < 0 ? cs_fail_errno("cannot open %s", file->path) : CS_OK;
}

static cs_status explain_absence(const char *path) {
    if (errno != ENOENT)
        return cs_fail_errno("%s", path);
    cs_path target = {""};
    if (readlink(path, target.text, sizeof target.text - 1) > 0)
        return cs_fail(CS_DAMAGED, "%s: a dangling link to %s; copy or download the file again",
                       path, target.text);
    return cs_fail(CS_DAMAGED, "%s: the file is missing; copy or download it again", path);
}

cs_status cs_file_open(cs_file *file, const char *path) {
    *file = (cs_file){.fd = -1};
    if (stat(path, &file->opened) != 0)
        return explain_absence(path);
    if (!S_ISREG(file->opened.st_mode))
        return cs_fail(CS_DAMAGED, "%s: not a regular file", path);
    file->stand_in = cs_stand_in_find(&file->opened);
    file->size = file->stand_in ? file->stand_in->size : (uint64_t)file->opened.st_size;
    return cs_copy_string(&file->path, path);
}

static cs_status reserve(const cs_file *file, int fd) {
    if (file->size > 0 && fallocate(fd, 0, 0, (off_t)file->size) != 0 &&
        (errno == ENOSPC || errno == EDQUOT || errno == EFBIG))
        return cs_fail_errno("cannot reserve %s for %s", cs_size_label(file->size).text,
                             file->path);
    return CS_OK;
}

static cs_status open_and_reserve(cs_file *file, const char *path, uint64_t size, int flags) {
    *file = (cs_file){.fd = -1, .size = size, .writable = true};
    CS_TRY(cs_folder_create_above(path));
    CS_TRY(cs_copy_string(&file->path, path));
    int fd = open(path, O_WRONLY | O_CREAT | O_CLOEXEC | flags, 0666);
    if (fd < 0)
        return cs_fail_errno("cannot create %s", path);
    if (fstat(fd, &file->opened) != 0)
        return keep_or_close(file, fd, cs_fail_errno("%s", path));
    /* In memory, reserving would allocate every page on this thread, before the others can work. */
    if (size > LARGE_FILE && size > (uint64_t)file->opened.st_size && cs_path_is_in_memory(path) &&
        ftruncate(fd, (off_t)size) == 0)
        return keep_or_close(file, fd, CS_OK);
    return keep_or_close(file, fd, reserve(file, fd));
}

static cs_status create(cs_file *file, const char *path, uint64_t size, int flags) {
    cs_storage_call call;
    cs_call_begin(&call, "creating", path);
    return cs_call_end(&call, open_and_reserve(file, path, size, flags));
}

cs_status cs_file_create(cs_file *file, const char *path, uint64_t size) {
    return create(file, path, size, O_EXCL);
}

cs_status cs_file_take_over(cs_file *file, const char *path, uint64_t size) {
    return create(file, path, size, O_NOFOLLOW);
}

int cs_open_unnamed(const char *folder) {
    int fd = open(folder, O_TMPFILE | O_RDWR | O_CLOEXEC, 0600);
    cs_path path; /* network file systems lack O_TMPFILE */
    if (fd < 0 && cs_path_join(&path, folder, ".scratch-XXXXXX") == CS_OK &&
        (fd = mkostemp(path.text, O_CLOEXEC)) >= 0)
        unlink(path.text);
    return fd;
}

cs_status cs_file_create_temporary(cs_file *file, const char *folder, uint64_t size) {
    *file = (cs_file){.fd = -1, .size = size, .writable = true, .is_scratch = true};
    cs_path description;
    CS_TRY(cs_folder_create(folder));
    CS_TRY(cs_path_printf(&description, "the scratch file in %s", folder));
    CS_TRY(cs_copy_string(&file->path, description.text));
    file->fd = cs_open_unnamed(folder);
    if (file->fd < 0)
        return cs_fail_errno("cannot create %s", file->path);
    atomic_fetch_add(&kept_descriptors, 1);
    return reserve(file, file->fd);
}

cs_status cs_file_create_scratch(cs_file *file, const char *folder, uint64_t size) {
    CS_TRY(cs_file_create_temporary(file, folder, size));
    fcntl(file->fd, F_SETFL, O_DIRECT);
    return CS_OK;
}

void cs_file_close(cs_file *file) {
    if (file->path && file->fd >= 0) {
        close(file->fd);
        atomic_fetch_sub(&kept_descriptors, 1);
    }
    free(file->path);
    *file = (cs_file){.fd = -1};
}

static cs_status remember_failed_read(cs_status status) {
    if (status != CS_OK)
        snprintf(failed_read, sizeof failed_read, "%s", cs_last_error());
    return status;
}

static cs_status transfer(const cs_file *file, int fd, bool writes, uint64_t offset, char *data,
                          size_t size) {
    while (size > 0) {
        ssize_t moved =
            writes ? pwrite(fd, data, size, (off_t)offset) : pread(fd, data, size, (off_t)offset);
        if (moved < 0 && errno == EINTR)
            continue;
        if (moved < 0) {
            cs_set_errno_error("cannot %s %s", writes ? "write" : "read", file->path);
            return writes ? CS_SYSTEM : remember_failed_read(CS_SYSTEM);
        }
        if (moved == 0)
            return cs_fail(CS_SYSTEM, "%s: the file shrank while in use", file->path);
        data += moved;
        offset += (uint64_t)moved;
        size -= (size_t)moved;
    }
    return CS_OK;
}

cs_status cs_file_read(cs_file *file, uint64_t offset, void *data, size_t size) {
    if (file->stand_in)
        return remember_failed_read(file->stand_in->read(file->stand_in, offset, data, size));
    cs_storage_call call;
    cs_call_begin(&call, "reading", file->path);
    int fd;
    cs_status status = borrow_descriptor(file, &fd);
    if (status == CS_OK)
        status = keep_or_close(file, fd, transfer(file, fd, false, offset, data, size));
    return cs_call_end(&call, status);
}

cs_status cs_file_remainder(uint32_t *remainder, cs_file *file, uint64_t offset, uint64_t size) {
    char *buffer;
    CS_TRY(CS_NEW(buffer, CS_MIN(size, CS_MIB)));
    cs_status status = CS_OK;
    *remainder = 0;
    for (uint64_t done = 0; status == CS_OK && done < size; done += CS_MIB) {
        size_t step = CS_MIN(size - done, CS_MIB);
        status = cs_file_read(file, offset + done, buffer, step);
        *remainder = cs_crc_extend(*remainder, buffer, step);
    }
    free(buffer);
    return status;
}

cs_status cs_file_recall_failure(void) {
    if (!failed_read[0])
        return CS_OK;
    cs_set_error("%s", failed_read);
    failed_read[0] = '\0';
    return CS_SYSTEM;
}

/* Sends each stretch to the disk as soon as it is written, so that the disk works while we do, and
 * drops an earlier one from the page cache, so that the output does not push the source out. */
static cs_status write_behind(const cs_file *file, int fd, uint64_t offset, size_t size) {
    const off_t stretch = 2 * CS_MIB, lag = 32 * CS_MIB;
    const unsigned write_and_wait =
        SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER;
    off_t begin = (off_t)offset / stretch * stretch;
    off_t length = (off_t)(offset + size) / stretch * stretch - begin;
    if (length == 0)
        return CS_OK;
    sync_file_range(fd, begin, length, SYNC_FILE_RANGE_WRITE);
    if (begin < lag)
        return CS_OK;
    /* A write error that this wait reports is not reported again by the final sync. */
    if (sync_file_range(fd, begin - lag, length, write_and_wait) != 0 && !cs_errno_is_unsupported())
        return cs_fail_errno("cannot write %s", file->path);
    posix_fadvise(fd, begin - lag, length, POSIX_FADV_DONTNEED);
    return CS_OK;
}

static cs_status write_at(cs_file *file, uint64_t offset, const void *data, size_t size) {
    int fd;
    CS_TRY(borrow_descriptor(file, &fd));
    cs_status status = transfer(file, fd, true, offset, (char *)data, size);
    if (status == CS_OK && !file->is_scratch)
        status = write_behind(file, fd, offset, size);
    return keep_or_close(file, fd, status);
}

cs_status cs_file_write(cs_file *file, uint64_t offset, const void *data, size_t size) {
    cs_storage_call call;
    cs_call_begin(&call, "writing", file->path);
    return cs_call_end(&call, write_at(file, offset, data, size));
}

static cs_status sync_to_disk(cs_file *file) {
    int fd;
    CS_TRY(borrow_descriptor(file, &fd));
    bool lasts = fsync(fd) == 0 && access(file->path, F_OK) == 0; /* it may have been deleted */
    cs_status status = lasts ? CS_OK : cs_fail_errno("cannot sync %s", file->path);
    return keep_or_close(file, fd, status);
}

cs_status cs_file_sync(cs_file *file) {
    cs_storage_call call;
    cs_call_begin(&call, "syncing", file->path);
    return cs_call_end(&call, sync_to_disk(file));
}

cs_status cs_file_check_unchanged(const cs_file *file) {
    const struct stat *then = &file->opened;
    struct stat now;
    if (stat(file->path, &now) != 0)
        return cs_fail_errno("%s", file->path);
    if (now.st_size != then->st_size || now.st_mtim.tv_sec != then->st_mtim.tv_sec ||
        now.st_mtim.tv_nsec != then->st_mtim.tv_nsec)
        return cs_fail(CS_REFUSED, "%s: changed while being read; let its writer finish first",
                       file->path);
    return CS_OK;
}

cs_file_identity cs_file_identify(const cs_file *file) {
    const struct stat *then = &file->opened;
    return (cs_file_identity){{(int64_t)then->st_ino, then->st_size, then->st_mtim.tv_sec,
                               then->st_mtim.tv_nsec, then->st_ctim.tv_sec, then->st_ctim.tv_nsec}};
}

static cs_status load(cs_text *content, cs_file *file, uint64_t limit) {
    if (file->size > limit)
        return cs_fail(CS_UNSUPPORTED, "%s: %s is above the limit of %s for such a file",
                       file->path, cs_size_label(file->size).text, cs_size_label(limit).text);
    CS_TRY(CS_NEW(content->data, file->size + 1));
    content->length = file->size;
    content->capacity = file->size + 1;
    return cs_file_read(file, 0, content->data, content->length);
}

cs_status cs_file_load(cs_text *content, const char *path, uint64_t limit) {
    *content = (cs_text){0};
    cs_file file;
    cs_status status = cs_file_open(&file, path);
    if (status == CS_OK)
        status = load(content, &file, limit);
    if (status != CS_OK)
        cs_text_free(content);
    cs_file_close(&file);
    return status;
}

cs_status cs_file_save(const char *path, const cs_text *content) {
    CS_TRY(cs_text_status(content));
    cs_file file;
    cs_status status = cs_file_create(&file, path, content->length);
    if (status == CS_OK)
        status = cs_file_write(&file, 0, content->data, content->length);
    if (status == CS_OK)
        status = cs_file_sync(&file);
    cs_file_close(&file);
    return status;
}

static cs_status copy_content(cs_file *to, cs_file *from) {
    CS_TRY(cs_path_restrict(to->path, from->opened.st_mode));
    char buffer[64 * CS_KIB];
    for (uint64_t done = 0; done < from->size; done += sizeof buffer) {
        size_t step = CS_MIN(from->size - done, sizeof buffer);
        CS_TRY(cs_file_read(from, done, buffer, step));
        CS_TRY(cs_file_write(to, done, buffer, step));
    }
    return cs_file_sync(to);
}

cs_status cs_file_copy(const char *to, const char *from) {
    cs_file copy = {0}, original;
    cs_status status = cs_file_open(&original, from);
    if (status == CS_OK)
        status = cs_file_create(&copy, to, original.size);
    if (status == CS_OK)
        status = copy_content(&copy, &original);
    cs_file_close(&copy);
    cs_file_close(&original);
    return status;
}
