#include "source/export_record.h"

#include "base/json_write.h"

#include <string.h>

cs_status cs_export_record_write(const cs_store *output, const char *folder) {
    cs_path path;
    CS_TRY(cs_path_join(&path, folder, CS_EXPORT_RECORD));
    size_t folder_length = strlen(path.text) - strlen(CS_EXPORT_RECORD);
    cs_json_writer json = {.line_depth = 1};
    cs_json_begin_object(&json, NULL);
    for (size_t i = 0; i < output->file_count; i++) {
        const cs_file *file = &output->files[i].file;
        cs_json_put_count(&json, file->path + folder_length, file->size);
    }
    cs_json_end_object(&json);
    CS_SCOPED(cs_text) text = json.text;
    return cs_file_save(path.text, &text);
}

static cs_status list_file(cs_names *names, const char *folder, const cJSON *entry) {
    int64_t size;
    if (!cs_is_inner_path(entry->string) || !cs_json_count(entry, &size))
        return cs_fail(CS_REFUSED, "%s/" CS_EXPORT_RECORD " is damaged", folder);
    cs_path path;
    cs_stat found;
    CS_TRY(cs_path_join(&path, folder, entry->string));
    CS_TRY(cs_path_stat(&found, path.text));
    if (found.kind != CS_ABSENT && (found.kind != CS_FILE || found.size != (uint64_t)size))
        return cs_fail(CS_REFUSED,
                       "%s has changed since it was converted, as if a trainer had saved there",
                       path.text);
    return cs_sorted_names_insert(names, entry->string);
}

static cs_status list_files(cs_names *names, const char *folder, const char *path) {
    CS_SCOPED_JSON record = NULL;
    CS_TRY(cs_json_load_object(&record, path));
    for (const cJSON *entry = record->child; entry; entry = entry->next)
        CS_TRY(list_file(names, folder, entry));
    return cs_sorted_names_insert(names, CS_EXPORT_RECORD);
}

cs_status cs_export_record_list(cs_names *names, const char *folder) {
    cs_path path;
    cs_stat found;
    CS_TRY(cs_path_join(&path, folder, CS_EXPORT_RECORD));
    CS_TRY(cs_path_stat(&found, path.text));
    cs_status status = found.kind == CS_ABSENT ? CS_OK : list_files(names, folder, path.text);
    if (status == CS_OK || status == CS_SYSTEM)
        return status;
    return cs_fail(CS_REFUSED, "%s, so {overwrite} does not replace it; name a new folder",
                   cs_last_error());
}
