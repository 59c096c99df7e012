#include "storage/bad_download.h"

#include "base/encoding.h"
#include "base/memory.h"
#include "storage/file.h"

#include <string.h>

cs_status cs_check_impostors(const char *start, size_t length, const cs_impostor *impostors,
                             size_t count) {
    for (const cs_impostor *kind = impostors; kind < impostors + count; kind++)
        if (length >= kind->length && memcmp(start, kind->start, kind->length) == 0)
            return cs_fail(kind->status, "%s", kind->diagnosis);
    return CS_OK;
}

cs_status cs_check_download(const char *start) {
    start += strspn(start, " \t\r\n" CS_UTF8_BOM);
    if (cs_starts_with(start, "version https://git-lfs"))
        return cs_fail(CS_DAMAGED, "a Git LFS pointer, not the file itself; run `git lfs pull`");
    if (*start == '<')
        return cs_fail(CS_DAMAGED,
                       "an HTML page, not the file itself; the download failed or needs a login");
    return CS_OK;
}

cs_status cs_explain_download(cs_status status, const char *path) {
    if (status != CS_DAMAGED)
        return status;
    CS_SCOPED_FILE file = {0};
    char start[64] = "";
    CS_TRY(cs_file_open(&file, path));
    CS_TRY(cs_file_read(&file, 0, start, CS_MIN(file.size, sizeof start - 1)));
    if (file.size == 0)
        return cs_fail(CS_DAMAGED, "%s: the file is empty; copy or download it again", path);
    if (cs_check_download(start) != CS_OK)
        cs_prefix_error("%s", path);
    return status;
}
