/* Layout files: a JSON object from name patterns to splits. */
#include "plan/plan.h"

#include "base/memory.h"
#include "layout/split_json.h"
#include "storage/staging.h"
#include "storage/text_file.h"

#include <string.h>

typedef struct {
    const cJSON *entry;
    size_t weight;
} claim;

/* Of the patterns that match a tensor, its own name wins, then the one with the most literal
 * characters, then the later one. */
static cs_status stake_claims(claim *claims, const cs_catalog *catalog, const cJSON *entry) {
    const char *pattern = entry->string;
    size_t index, weight = 0;
    if (cs_catalog_find(catalog, pattern, &index)) {
        claims[index] = (claim){entry, SIZE_MAX};
        return CS_OK;
    }
    for (const char *at = pattern; *at; at++)
        weight += !strchr("*?", *at);
    bool matched = false;
    for (size_t i = 0; i < catalog->count; i++) {
        if (!cs_glob_matches(pattern, catalog->tensors[i].name))
            continue;
        matched = true;
        if (weight >= claims[i].weight)
            claims[i] = (claim){entry, weight};
    }
    return matched ? CS_OK : cs_fail(CS_INVALID, "\"%s\" matches no tensor", pattern);
}

static cs_status apply(cs_catalog *catalog, bool *overridden, const cJSON *root, claim *claims) {
    for (const cJSON *entry = root->child; entry; entry = entry->next)
        CS_TRY(stake_claims(claims, catalog, entry));
    for (size_t i = 0; i < catalog->count; i++) {
        cs_tensor *tensor = &catalog->tensors[i];
        const cJSON *entry = claims[i].entry;
        overridden[i] = entry != NULL;
        if (entry && cs_split_from_json(&tensor->split, entry, &tensor->shape) != CS_OK)
            return cs_blame(CS_INVALID, "\"%s\" for %s", entry->string, tensor->name);
    }
    return CS_OK;
}

cs_status cs_layout_file_apply(cs_catalog *catalog, bool *overridden, const char *path) {
    if (!cs_path_exists(path))
        return cs_fail(CS_INVALID, "{layout} %s: no such file; give a layout file, or storage",
                       path);
    cJSON *root;
    cs_status status = cs_json_load_object(&root, path);
    if (status != CS_OK)
        return status == CS_DAMAGED ? CS_INVALID : status;
    claim *claims;
    status = CS_NEW(claims, catalog->count);
    if (status == CS_OK)
        status = apply(catalog, overridden, root, claims);
    free(claims);
    cJSON_Delete(root);
    return cs_blame(status, "%s", path);
}

static cs_status publish(cs_staging *staging, const cs_text *text) {
    const char *member = "layout";
    cs_path path;
    CS_TRY(cs_path_join(&path, staging->folder.text, member));
    CS_TRY(cs_file_save(path.text, text));
    return cs_staging_commit_file(staging, member);
}

cs_status cs_plan_write_layout(const cs_plan *plan, const char *path, bool overwrite) {
    if (cs_path_is_folder(path))
        return cs_fail(CS_REFUSED, "%s is a folder; name a file for the layout", path);
    CS_TRY(cs_checkpoint_check_output(plan->source, path, overwrite));
    CS_TRY(cs_plan_check_apart(plan, path));
    cs_json_writer json = {.line_depth = 1};
    cs_json_begin_object(&json, NULL);
    for (size_t i = 0; i < plan->target.count; i++) {
        const cs_tensor *tensor = &plan->target.tensors[i];
        cs_split_to_json(&json, tensor->name, &tensor->split, tensor->shape.ndim);
    }
    cs_json_end_object(&json);

    cs_staging staging;
    cs_status status = cs_staging_begin(&staging, path, overwrite, cs_staging_new_job());
    if (status == CS_OK)
        status = publish(&staging, &json.text);
    cs_staging_end(&staging);
    cs_text_free(&json.text);
    return status;
}
