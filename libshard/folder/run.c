#include "folder/run.h"

#include "base/memory.h"
#include "folder/names.h"

#include <inttypes.h>
#include <string.h>

static int64_t step_of(const char *run, const char *name) {
    if (!cs_starts_with(name, CS_STEP_PREFIX))
        return CS_NO_STEP;
    int64_t step = strtoll(name + strlen(CS_STEP_PREFIX), NULL, 10);
    cs_path path;
    bool is_step = step >= 0 && step < INT64_MAX && cs_run_step_path(&path, run, step) == CS_OK &&
                   strcmp(cs_path_name(path.text), name) == 0 && cs_path_is_folder(path.text);
    return is_step ? step : CS_NO_STEP;
}

int64_t cs_run_latest_by_name(const char *run, int64_t limit) {
    CS_SCOPED(cs_names) entries = {0};
    int64_t latest = CS_NO_STEP;
    if (!cs_path_is_folder(run) || cs_folder_list(&entries, run) != CS_OK)
        return latest;
    for (size_t i = 0; i < entries.count; i++) {
        int64_t step = step_of(run, entries.items[i]);
        if (step <= limit)
            latest = CS_MAX(latest, step);
    }
    return latest;
}

cs_status cs_run_step_path(cs_path *path, const char *run, int64_t step) {
    return cs_path_join(path, run, cs_label_printf(CS_STEP_PREFIX "%" PRId64, step).text);
}

/* A step that has lost its manifest, or cannot be listed, is still one: to pass over it would
 * silently give an older model. */
bool cs_run_is_step(const char *run, int64_t step) {
    cs_path path;
    CS_SCOPED(cs_names) entries = {0};
    if (cs_run_step_path(&path, run, step) != CS_OK || cs_folder_list(&entries, path.text) != CS_OK)
        return true;
    bool found = false;
    for (size_t i = 0; i < entries.count; i++)
        found |= cs_is_sharded_name(entries.items[i]);
    return found;
}

int64_t cs_run_latest(const char *run, int64_t limit) {
    int64_t step = cs_run_latest_by_name(run, limit);
    while (step != CS_NO_STEP && !cs_run_is_step(run, step))
        step = cs_run_latest_by_name(run, step - 1);
    return step;
}
