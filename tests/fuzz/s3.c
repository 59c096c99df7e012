/* What is parsed for S3, apart from Expat's work: profile files, leases and paths. */
#include "targets.h"

#include "storage/s3/lease.h"

#include <assert.h>
#include <string.h>

static void find_settings(const cs_text *text) {
    for (const char *const *group = (const char *const[]){"s3", NULL};; group++) {
        cs_str value = {text->data, 0};
        cs_ini_find(&value, text->data, "profile a", *group, "region");
        assert(value.data >= text->data && value.data + value.length <= text->data + text->length);
        if (!*group)
            return;
    }
}

static cs_status resolve_twice(const char *path) {
    cs_path once, twice;
    CS_TRY(cs_s3_resolve(&once, path));
    CS_TRY(cs_s3_resolve(&twice, once.text));
    assert(strcmp(once.text, twice.text) == 0);
    assert(!*cs_s3_key(once.text) || cs_is_inner_path(cs_s3_key(once.text)));
    return CS_OK;
}

cs_status fuzz_s3(const fuzz_case *given) {
    const bundle_file *config = bundle_find(given->files, "config");
    const bundle_file *path = bundle_find(given->files, "path");
    const bundle_file *lease = bundle_find(given->files, "lease");
    if (config && config->content.data)
        find_settings(&config->content);
    if (path && path->content.data)
        CS_TRY(resolve_twice(path->content.data));
    CS_SCOPED(cs_s3_record) record = {0};
    return lease ? cs_s3_record_parse(&record, &lease->content) : CS_OK;
}
