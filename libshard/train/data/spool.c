#include "train/data/spool.h"

#include "storage/file.h"

#include <assert.h>
#include <unistd.h>

static cs_status cannot_write(const cs_spool *spool) {
    return cs_fail_errno("cannot keep the tokenised data in %s", spool->folder);
}

static cs_status create(cs_spool *spool) {
    int fd = cs_open_unnamed(spool->folder);
    if (fd >= 0 && (spool->file = fdopen(fd, "w+")))
        return CS_OK;
    cs_status status = cannot_write(spool);
    if (fd >= 0)
        close(fd);
    return status;
}

cs_status cs_spool_append(cs_spool *spool, const void *data, size_t size) {
    if (size == 0)
        return CS_OK;
    if (!spool->file)
        CS_TRY(create(spool));
    if (fwrite(data, 1, size, spool->file) != size)
        return cannot_write(spool);
    spool->size += size;
    return CS_OK;
}

cs_status cs_spool_truncate(cs_spool *spool, uint64_t size) {
    assert(size <= spool->size);
    spool->size = size;
    bool is_done = !spool->file || (fseeko(spool->file, (off_t)size, SEEK_SET) == 0 &&
                                    ftruncate(fileno(spool->file), (off_t)size) == 0);
    return is_done ? CS_OK : cannot_write(spool);
}

cs_status cs_spool_flush(cs_spool *spool) {
    return !spool->file || fflush(spool->file) == 0 ? CS_OK : cannot_write(spool);
}

cs_status cs_spool_read(void *items, size_t size, const cs_spool *spool, int64_t first,
                        int64_t count) {
    assert((uint64_t)(first + count) * size <= spool->size);
    if (fseeko(spool->file, first * (off_t)size, SEEK_SET) != 0 ||
        fread(items, size, (size_t)count, spool->file) != (size_t)count)
        return cs_fail_errno("cannot read the tokenised data back");
    return CS_OK;
}

void cs_spool_free(cs_spool *spool) {
    if (spool->file)
        fclose(spool->file);
    *spool = (cs_spool){.folder = spool->folder};
}
