/* Lays out a zip archive of stored members, with ZIP64 where it is needed. Sizes alone decide where
 * everything goes, so the members' bytes can be written before the records around them. */
#ifndef CS_FORMATS_TORCH_ZIP_WRITE_H
#define CS_FORMATS_TORCH_ZIP_WRITE_H

#include "storage/file.h"

/* Without a file, it only measures. The rest starts zeroed. */
typedef struct {
    cs_file *file;
    uint64_t begin; /* of the archive in the file */
    uint64_t size;  /* so far */
    uint64_t count;
    cs_text pending; /* the last bytes of that size, which are not written yet */
    cs_text directory;
} cs_zip_writer;

void cs_zip_add(cs_zip_writer *zip, const char *name, const void *data, size_t size);
/* Adds a member whose bytes the caller writes, at `*offset` of the file. */
cs_status cs_zip_add_hole(uint64_t *offset, cs_zip_writer *zip, const char *name, uint64_t size,
                          uint32_t crc);
cs_status cs_zip_finish(cs_zip_writer *zip);
void cs_zip_writer_free(cs_zip_writer *zip);

#endif
