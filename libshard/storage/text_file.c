#include "storage/text_file.h"

#include "base/encoding.h"
#include "storage/bad_download.h"
#include "storage/file.h"

cs_status cs_text_load(cs_text *text, const char *path) {
    CS_TRY(cs_file_load(text, path, CS_MAX_JSON_FILE));
    cs_status status = cs_text_normalize(text);
    if (status != CS_OK)
        cs_text_free(text);
    return cs_blame(status, "%s", path);
}

cs_status cs_json_load(cJSON **object, const char *path, unsigned allowed) {
    *object = NULL;
    cs_text text;
    CS_TRY(cs_text_load(&text, path));
    cs_status status = cs_json_parse(object, &text, allowed);
    cs_text_free(&text);
    return cs_explain_download(cs_blame(status, "%s", path), path);
}

cs_status cs_json_load_object(cJSON **object, const char *path) {
    return cs_json_load(object, path, 0);
}
