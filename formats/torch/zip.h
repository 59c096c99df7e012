/* The directory of a zip archive, ZIP64 included, that takes up a byte range of a file. Messages
 * do not name the file. */
#ifndef CS_FORMATS_TORCH_ZIP_H
#define CS_FORMATS_TORCH_ZIP_H

#include "storage/file.h"

#define CS_ZIP_SIGNATURE "PK\x03\x04"

typedef struct {
    char *name;
    uint64_t header; /* where its local header is in the archive */
    uint64_t size;
    uint32_t crc;
    bool is_stored; /* neither compressed nor encrypted */
} cs_zip_member;

typedef struct {
    cs_file *file;
    uint64_t begin, size;
    cs_zip_member *members;
    size_t count;
} cs_zip;

/* The caller frees `zip` even after a failure. */
cs_status cs_zip_open(cs_zip *zip, cs_file *file, uint64_t begin, uint64_t size);
void cs_zip_free(cs_zip *zip);
/* Where in the file a member's bytes are. Refuses one that is not stored as it is. */
cs_status cs_zip_locate(uint64_t *offset, const cs_zip *zip, const cs_zip_member *member);

#endif
