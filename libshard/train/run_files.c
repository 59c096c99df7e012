/* For a program's own files in a run's folder, wherever that is. */
#include "colotrain.h"

#include "storage/file.h"

bool cs_run_is_remote(const char *out) {
    return !cs_path_is_local(out);
}

cs_status cs_run_mirror_file(const char *to, const char *from) {
    cs_stat original, copy;
    CS_TRY(cs_path_stat(&original, from));
    CS_TRY(cs_path_stat(&copy, to));
    if (copy.kind != CS_ABSENT && (original.kind == CS_ABSENT || cs_path_is_local(to)))
        CS_TRY(cs_path_delete(to));
    return original.kind == CS_ABSENT ? CS_OK : cs_file_copy(to, from);
}
