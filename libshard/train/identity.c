/* A model is known by its weights and its arithmetic, and not by its path: it may have been moved,
 * sharded or converted since the run began, and another may have taken its place. */
#include "train/identity.h"

#include "base/crc32c.h"
#include "base/memory.h"
#include "models/architecture.h"
#include "train/options.h"

#include <inttypes.h>
#include <string.h>

#define MODEL "model"   /* as it was given */
#define ORIGIN "origin" /* where the first weights came from */
#define INIT_SEED "init_seed"
#define SAMPLES "samples"
#define FINGERPRINTS "fingerprints"

#define SAMPLE_LENGTH 16384

static bool is_weight(const cs_tensor *tensor) {
    return !tensor->is_buffer && cs_dtype_is_castable(tensor->dtype[CS_WORKING]);
}

/* Most formats store no checksums, and to read a large model again would take minutes. A stretch
 * from the middle of every tensor is enough to tell one fine-tune from another. */
static cs_status digest_samples(uint32_t *digest, cs_checkpoint *model) {
    CS_SCOPED(cs_text) buffer = {0};
    CS_TRY(cs_text_allocate(&buffer, SAMPLE_LENGTH * sizeof(double)));
    const cs_catalog *catalog = &model->contents.catalog;
    for (size_t i = 0; i < catalog->count; i++) {
        const cs_tensor *tensor = &catalog->tensors[i];
        int64_t count = cs_shape_count(&tensor->shape), length = CS_MIN(count, SAMPLE_LENGTH);
        if (!is_weight(tensor))
            continue;
        cs_read_request request = {i, CS_WORKING, .box = {{(count - length) / 2}, {length}},
                                   .is_flat = true, .out = buffer.data};
        cs_report report;
        CS_TRY(cs_read_many(&report, model, &request, 1));
        *digest = cs_crc_extend(*digest, buffer.data, report.bytes);
    }
    return CS_OK;
}

static cs_status add_digest(cs_run_record *record, const char *key, uint32_t digest) {
    return cs_run_record_add(record, key, cs_label_printf("%08" PRIx32, digest).text);
}

/* Adds those that can be had. A host with only its own shards has fingerprints, but no samples. */
static cs_status add_digests(cs_run_record *record, cs_checkpoint *model) {
    const cs_catalog *catalog = &model->contents.catalog;
    uint32_t fingerprints = 0, samples = 0;
    for (size_t i = 0; i < catalog->count; i++)
        if (is_weight(&catalog->tensors[i]))
            fingerprints = cs_crc_extend(fingerprints, &catalog->tensors[i].fingerprint[CS_WORKING],
                                         sizeof(uint32_t));
    if (catalog->has_fingerprints)
        CS_TRY(add_digest(record, FINGERPRINTS, fingerprints));
    if (cs_checkpoint_require_values(model) != CS_OK)
        return CS_OK;
    CS_TRY(digest_samples(&samples, model));
    return add_digest(record, SAMPLES, samples);
}

cs_status cs_identity_record(cs_run_record *record, cs_checkpoint *source,
                             const cs_train_options *options, bool resumes) {
    cs_path origin;
    bool is_named_file = !resumes && cs_path_exists(options->model);
    CS_TRY(cs_lasting_path(&origin, is_named_file ? options->model : source->contents.path));
    CS_TRY(cs_run_record_add(record, ORIGIN, origin.text));
    cs_dtype dtype = source->init.enabled ? source->model.dtype
                                          : cs_catalog_main_dtype(&source->contents.catalog);
    if (dtype != CS_NO_DTYPE)
        CS_TRY(cs_run_record_add(record, CS_BASE_DTYPE, cs_dtype_name(dtype)));
    if (resumes)
        return CS_OK;
    CS_TRY(cs_run_record_add(record, MODEL, options->model));
    if (options->init)
        CS_TRY(
            cs_run_record_add(record, INIT_SEED, cs_label_printf("%" PRIu64, options->seed).text));
    return add_digests(record, source);
}

cs_status cs_identity_copy(cs_run_record *record, const cs_run_record *earlier) {
    static const char *const keys[] = {ORIGIN,       MODEL,   INIT_SEED,
                                       FINGERPRINTS, SAMPLES, CS_BASE_DTYPE};
    for (size_t i = 0; i < CS_LENGTH(keys); i++) {
        const char *value = cs_run_record_get(earlier, keys[i]);
        if (value)
            CS_TRY(cs_run_record_add(record, keys[i], value));
    }
    return CS_OK;
}

const char *cs_identity_lone_config(const cs_run_record *record, const cs_train_options *options) {
    const char *model = options->model ? options->model : cs_run_record_get(record, ORIGIN);
    bool is_new = options->init || cs_run_record_get(record, INIT_SEED);
    return is_new && model && cs_path_exists(model) && !cs_path_is_folder(model) ? model : NULL;
}

static bool both_have(const cs_run_record *a, const cs_run_record *b, const char *key) {
    return cs_run_record_get(a, key) && cs_run_record_get(b, key);
}

static bool agree_on(const cs_run_record *a, const cs_run_record *b, const char *key) {
    return both_have(a, b, key) &&
           strcmp(cs_run_record_get(a, key), cs_run_record_get(b, key)) == 0;
}

/* What the config says of the model's sizes and arithmetic; empty if there is no config. Other
 * keys, such as those for generation, may be edited during a run. */
static cs_status describe(cs_label *description, const cs_checkpoint *checkpoint) {
    const cs_model *model = &checkpoint->model;
    const char *config = checkpoint->contents.store ? cs_side_files_config(&checkpoint->side_files)
                                                    : checkpoint->contents.path;
    *description = (cs_label){""};
    if (!config)
        return CS_OK;
    cs_architecture maths;
    CS_TRY(cs_architecture_read(&maths, model, config));
    *description = cs_label_printf("%s %" PRId64 " %" PRId64 " %" PRId64 " %" PRId64 " %" PRId64
                                   " %" PRId64 " %" PRId64 " %g %u %u %g %g",
                                   model->family->model_type, model->layers, model->hidden,
                                   model->vocab, model->mlp, model->heads, model->kv_heads,
                                   maths.window, (double)maths.norm_epsilon, maths.nonlinearity,
                                   maths.rope.kind, maths.rope.base, maths.rope.factor);
    return CS_OK;
}

/* Sets `*difference` to the reason for which `model` is another one, or to NULL. */
static cs_status compare(const char **difference, cs_checkpoint *model, const cs_checkpoint *step) {
    const cs_run_record *run = &step->contents.catalog.train.run;
    cs_label given, trained;
    CS_TRY(describe(&given, model));
    CS_TRY(describe(&trained, step));
    *difference =
        given.text[0] && strcmp(given.text, trained.text) != 0 ? "its config differs" : NULL;
    bool is_own_step = agree_on(run, &model->contents.catalog.train.run, CS_RUN_ID);
    if (*difference || is_own_step || !model->contents.store || !cs_run_record_get(run, MODEL))
        return CS_OK;
    cs_run_record found = {0};
    CS_TRY(add_digests(&found, model));
    const char *digest = both_have(run, &found, FINGERPRINTS) ? FINGERPRINTS : SAMPLES;
    if (!agree_on(run, &found, digest))
        *difference = both_have(run, &found, digest) ? "its weights differ"
                                                     : "too few shards are here to show that it is";
    return CS_OK;
}

/* Also true where the run has no record of a model, so that nothing speaks against the name. */
static bool has_recorded_name(const cs_run_record *run, const char *model) {
    const char *given = cs_run_record_get(run, MODEL), *origin = cs_run_record_get(run, ORIGIN);
    cs_path lasting;
    return !given || strcmp(given, model) == 0 ||
           (origin && cs_lasting_path(&lasting, model) == CS_OK &&
            strcmp(origin, lasting.text) == 0);
}

static bool is_same_path(const char *a, const char *b) {
    cs_path first, second;
    return cs_path_exists(a) && cs_path_resolve(&first, a) == CS_OK &&
           cs_path_resolve(&second, b) == CS_OK && strcmp(first.text, second.text) == 0;
}

cs_status cs_identity_check(const cs_checkpoint *step, const cs_train_options *options,
                            const cs_context *context) {
    const cs_run_record *run = &step->contents.catalog.train.run;
    if (!options->model || step->base || is_same_path(options->model, step->contents.path))
        return CS_OK;
    /* A step needs nothing of its model, which may be on the Hub, or partly or wholly deleted. */
    bool may_be_gone = has_recorded_name(run, options->model);
    if (may_be_gone && !cs_path_exists(options->model))
        return CS_OK;
    const char *seed = cs_run_record_get(run, INIT_SEED), *difference = NULL;
    cs_open_options opening = {.allow_config = true,
                               .init = {seed || options->init, seed ? strtoull(seed, NULL, 10) : 0},
                               .no_download = true};
    cs_context quiet = *context;
    quiet.note = NULL;
    cs_checkpoint *model;
    cs_status status = cs_open(&model, options->model, &opening, &quiet);
    if (status == CS_DAMAGED && may_be_gone)
        return CS_OK;
    if (status == CS_OK)
        status = compare(&difference, model, step);
    cs_close(model);
    CS_TRY(cs_blame(status, "cannot compare {model} with the model of %s", step->contents.path));
    if (!difference)
        return CS_OK;
    const char *origin = cs_run_record_get(run, MODEL) ? cs_run_record_get(run, ORIGIN) : NULL;
    return cs_fail(
        CS_REFUSED,
        "%s is not the model that %s was trained from%s%s: %s. To train it, name another "
        "{out} and leave out {resume}; to resume that run, leave out {model}",
        options->model, step->contents.path, origin ? ", which was at " : "", origin ? origin : "",
        difference);
}
