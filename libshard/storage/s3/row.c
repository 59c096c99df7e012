/* S3, and the object stores that speak its protocol, as a row of the storage table. */
#include "base/memory.h"
#include "storage/s3/folders.h"
#include "storage/s3/output.h"
#include "storage/s3/upload.h"

#include <string.h>

static cs_status stat_path(cs_storage *self, const char *path, cs_stat *found) {
    (void)self;
    cs_path resolved;
    CS_TRY(cs_s3_resolve(&resolved, path));
    return cs_s3_stat(found, &(cs_s3_version){0}, resolved.text);
}

static cs_status list(cs_storage *self, const char *folder, cs_names *names) {
    (void)self;
    cs_path resolved;
    CS_TRY(cs_s3_resolve(&resolved, folder));
    return cs_s3_list_folder(names, resolved.text);
}

static void refresh(void) {
    cs_s3_settings_forget(false);
    cs_s3_forget_folders();
}

/* ---- Reading. Every read names the version that was opened. ---- */

typedef struct {
    cs_label etag;
    char path[];
} pinned_object;

static cs_status open_file(cs_file *file, const char *path) {
    cs_path resolved;
    cs_s3_version version;
    CS_TRY(cs_s3_resolve(&resolved, path));
    CS_TRY(cs_s3_stat(&file->opened, &version, resolved.text));
    if (file->opened.kind != CS_FILE)
        return CS_OK;
    size_t size = strlen(version.path.text) + 1;
    pinned_object *object = malloc(sizeof *object + size);
    if (!object)
        return cs_out_of_memory();
    object->etag = version.etag;
    memcpy(object->path, version.path.text, size);
    file->state = object;
    return CS_OK;
}

/* Headers, pickles and narrow columns are read a few bytes at a time, so small reads share the
 * requests for the blocks around them. */
#define BLOCK_SIZE (64 * CS_KIB)
#define SMALL_READ (16 * CS_KIB)

typedef struct {
    pthread_mutex_t lock;
    cs_file_identity file;
    uint64_t end; /* 0 while it holds nothing */
    char data[BLOCK_SIZE];
} cached_block;

static cached_block blocks[61];

static void prepare_blocks(void) {
    for (size_t i = 0; i < CS_LENGTH(blocks); i++)
        pthread_mutex_init(&blocks[i].lock, NULL);
}

static cs_status read_in_block(const cs_file *file, uint64_t offset, char *data, size_t size) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, prepare_blocks);
    const pinned_object *object = file->state;
    cs_file_identity identity = cs_file_identify(file);
    uint64_t number = offset / BLOCK_SIZE, begin = number * BLOCK_SIZE;
    uint64_t end = CS_MIN(begin + BLOCK_SIZE, file->size);
    cached_block *block = &blocks[(file->opened.id[0] + number) % CS_LENGTH(blocks)];
    pthread_mutex_lock(&block->lock);
    cs_status status = CS_OK;
    if (block->end != end || memcmp(&block->file, &identity, sizeof identity) != 0) {
        status = cs_s3_read(object->path, object->etag.text, begin, block->data, end - begin);
        block->file = identity;
        block->end = status == CS_OK ? end : 0;
    }
    memcpy(data, block->data + (offset - begin), size);
    pthread_mutex_unlock(&block->lock);
    return status;
}

static cs_status read_file(cs_file *file, uint64_t offset, void *data, size_t size) {
    const pinned_object *object = file->state;
    if (offset > file->size || size > file->size - offset)
        return cs_fail(CS_DAMAGED, "%s: the file ends early; copy or upload it again", file->path);
    if (size > SMALL_READ)
        return cs_s3_read(object->path, object->etag.text, offset, data, size);
    for (size_t done = 0, step; done < size; done += step, offset += step) {
        step = CS_MIN(size - done, BLOCK_SIZE - offset % BLOCK_SIZE);
        CS_TRY(read_in_block(file, offset, (char *)data + done, step));
    }
    return CS_OK;
}

/* ---- Writing ---- */

static cs_status create_file(cs_file *file, bool is_new) {
    (void)is_new; /* no job takes over another's files */
    cs_path resolved;
    cs_s3_upload *upload = NULL;
    CS_TRY(cs_s3_resolve(&resolved, file->path));
    cs_status status = cs_s3_upload_create(&upload, resolved.text, file->size);
    file->state = upload;
    return status;
}

static cs_status write_file(cs_file *file, uint64_t offset, const void *data, size_t size) {
    return cs_s3_upload_write(file->state, offset, data, size, file->grows);
}

static cs_status sync_file(cs_file *file) {
    return cs_s3_upload_sync(file->state, file->size);
}

static void close_file(cs_file *file) {
    if (file->writable)
        cs_s3_upload_close(file->state);
    else
        free(file->state);
}

static cs_status remove_path(cs_storage *self, const char *path) {
    (void)self;
    cs_path resolved;
    CS_TRY(cs_s3_resolve(&resolved, path));
    cs_status status = cs_s3_delete(resolved.text, NULL, (cs_s3_guard){0});
    cs_s3_forget_folders();
    return status;
}

cs_storage cs_s3_storage = {
    .prefix = "s3:",
    .stat = stat_path,
    .list = list,
    .open = open_file,
    .read = read_file,
    .close = close_file,
    .resolve = cs_s3_resolve,
    .refresh = refresh,
    .create = create_file,
    .write = write_file,
    .sync = sync_file,
    .remove = remove_path,
    .check_output = cs_s3_check_output,
    .begin = cs_s3_begin,
    .commit = cs_s3_commit,
    .end = cs_s3_end,
    .clear = cs_s3_clear,
    .lock = cs_s3_lock,
    .unlock = cs_s3_unlock,
};
