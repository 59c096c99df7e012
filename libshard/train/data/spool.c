#include "train/data/spool.h"

#include "base/crc32c.h"
#include "storage/file.h"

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
    spool->remainder = cs_crc_extend(spool->remainder, data, size);
    return CS_OK;
}

cs_status cs_spool_finish(cs_spool *spool) {
    if (spool->file && fflush(spool->file) != 0)
        return cannot_write(spool);
    spool->folder = NULL;
    return CS_OK;
}

cs_status cs_spool_read(cs_spool *spool, uint64_t offset, void *data, size_t size) {
    if (fseeko(spool->file, (off_t)offset, SEEK_SET) != 0 ||
        fread(data, 1, size, spool->file) != size)
        return cs_fail_errno("cannot read the tokenised data back");
    return CS_OK;
}

void cs_spool_close(cs_spool *spool) {
    if (spool->file)
        fclose(spool->file);
    *spool = (cs_spool){0};
}
