/* What people find in place of a file: what a failed download or clone left, or another format. */
#ifndef CS_STORAGE_BAD_DOWNLOAD_H
#define CS_STORAGE_BAD_DOWNLOAD_H

#include "base/status.h"

/* A kind of file that a reader knows by its first bytes, only to refuse it. */
typedef struct {
    const char *start;
    size_t length;
    cs_status status;
    const char *diagnosis;
} cs_impostor;

#define CS_SIGNATURE(bytes) bytes, sizeof(bytes) - 1

/* Fails with the diagnosis of the first impostor that starts as these `length` bytes do. */
cs_status cs_check_impostors(const char *start, size_t length, const cs_impostor *impostors,
                             size_t count);
/* Fails if a file that starts with this text is a Git LFS pointer or a web page. */
cs_status cs_check_download(const char *start);
/* Passes on the outcome of parsing the file at `path`. If that is damage, and the file is one of
 * those two or is empty, the message says so instead. */
cs_status cs_explain_download(cs_status status, const char *path);

#endif
