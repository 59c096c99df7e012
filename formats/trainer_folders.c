/* The folders that trainers make around their checkpoints. Such a folder stands for its last
 * finished checkpoint, unless it has a model of its own, as the Trainer's has after save_model. */
#include "formats.h"

#include "base/context.h"
#include "storage/file.h"

#include <string.h>

#define TRAINER_STATE "trainer_state.json"

/* The names of a run's checkpoints, which sort by their numbers. The first that is there counts. */
static const char *const series[] = {
    "checkpoint[-_]+([0-9])",                            /* the Trainer, and Accelerate */
    "last.ckpt",                                         /* Lightning */
    "epoch=+([0-9])-step=+([0-9]).ckpt",                 /* likewise */
    "epoch?(-)+([0-9])[-_]step?(-)+([0-9])",             /* ColossalAI's examples */
    "@(checkpoint?(s)|lightning_logs|version_+([0-9]))", /* on the way to those */
};

/* Trainers keep their own state in files that are named like weights. */
static bool has_model(const cs_probed *probed) {
    for (size_t i = 0; i < probed->weights.count; i++)
        if (!cs_name_matches("@(@(training_args|optimizer|scheduler|scaler|rng_state|sampler)*|"
                             "last.ckpt|epoch=+([0-9])-step=+([0-9]).ckpt)",
                             probed->weights.items[i]))
            return true;
    return false;
}

/* The Trainer writes its state last, and Accelerate the states of its generators. */
static bool is_finished(const char *folder, const char *name) {
    static const char *const marks[] = {TRAINER_STATE, "random_states_0.pkl"};
    cs_path path;
    for (size_t i = 0; i < CS_LENGTH(marks); i++)
        if (cs_path_printf(&path, "%s/%s/%s", folder, name, marks[i]) == CS_OK &&
            cs_path_exists(path.text))
            return true;
    return false;
}

typedef struct {
    const char *last, *finished; /* the last of all, and the last that shows it is whole; or NULL */
    size_t count;
} run;

static bool is_later(const char *name, const char *other) {
    return !other || cs_compare_names(name, other) > 0;
}

static run find_run(const cs_probed *probed) {
    run found = {0};
    for (size_t s = 0; s < CS_LENGTH(series) && found.count == 0; s++) {
        for (size_t i = 0; i < probed->entries.count; i++) {
            const char *name = probed->entries.items[i];
            cs_path path;
            if (!cs_name_matches(series[s], name) ||
                cs_path_join(&path, probed->path, name) != CS_OK ||
                !(cs_ends_with(name, ".ckpt") || cs_path_is_folder(path.text)))
                continue;
            found.count++;
            if (is_later(name, found.last))
                found.last = name;
            if (is_later(name, found.finished) && is_finished(probed->path, name))
                found.finished = name;
        }
    }
    return found;
}

/* A run that was resumed after its end leaves its earlier final model beside later checkpoints. */
static bool is_model_outdated(const cs_probed *probed, const char *checkpoint) {
    cs_path path;
    CS_SCOPED_JSON state = NULL;
    int64_t step;
    return checkpoint && cs_starts_with(checkpoint, "checkpoint-") &&
           cs_names_contain(&probed->entries, TRAINER_STATE) &&
           !cs_names_contain(&probed->entries, CS_MANIFEST_NAME) &&
           cs_path_join(&path, probed->path, TRAINER_STATE) == CS_OK &&
           cs_json_load_object(&state, path.text) == CS_OK &&
           cs_json_count(cs_json_get(state, "global_step"), &step) &&
           step < strtoll(checkpoint + strlen("checkpoint-"), NULL, 10);
}

cs_status cs_trainer_folder_probe(bool *matches, const cs_probed *probed) {
    run found = find_run(probed);
    if (has_model(probed)) {
        *matches = is_model_outdated(probed, found.finished);
        return CS_OK;
    }
    if (cs_names_contain(&probed->entries, CS_PIPELINE_INDEX_NAME))
        return cs_fail(CS_UNSUPPORTED,
                       "%s: a diffusers pipeline has several models; give a component's folder, or "
                       "cast them all with `coloshard convert`",
                       probed->path);
    *matches = found.count > 0;
    return CS_OK;
}

cs_status cs_trainer_folder_open(cs_contents *contents, const cs_probed *probed,
                                 const cs_reading *reading) {
    run found = find_run(probed);
    const char *chosen = found.finished ? found.finished : found.last;
    if (found.count > 1 && cs_starts_with(found.last, "version_"))
        return cs_fail(CS_UNSUPPORTED,
                       "%s has %zu runs of Lightning; give the folder of one, such as %s",
                       probed->path, found.count, found.last);
    if (chosen != found.last)
        cs_note(reading->context, "passing over %s/%s, which the trainer did not finish",
                probed->path, found.last);
    if (has_model(probed))
        cs_note(reading->context, "passing over the model in %s, which is of an earlier step",
                probed->path);
    cs_path path;
    CS_TRY(cs_path_join(&path, probed->path, chosen));
    cs_note(reading->context, "using %s%s", path.text,
            found.count > 1 ? ", the run's last checkpoint" : "");
    CS_TRY(cs_format_open(contents, path.text, reading));
    bool has_config = cs_names_contain(&probed->entries, CS_CONFIG_NAME);
    if (!has_config || !contents->store)
        return CS_OK;
    cs_path own;
    if (contents->side_folder) {
        CS_TRY(cs_path_join(&own, contents->side_folder, CS_CONFIG_NAME));
        if (cs_path_exists(own.text) || cs_catalog_is_adapter(&contents->catalog))
            return CS_OK;
    }
    free(contents->side_folder);
    return cs_copy_string(&contents->side_folder, probed->path);
}
