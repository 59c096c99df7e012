/* What rank 0 checks and opens before any weights are read. */
#include "train/trainer.h"

#include "base/context.h"
#include "base/crc32c.h"
#include "base/memory.h"
#include "layout/mesh.h"
#include "models/inventory.h"
#include "storage/staging.h"
#include "train/identity.h"
#include "train/options.h"
#include "train/settings.h"

#include <inttypes.h>
#include <malloc.h>
#include <string.h>

static void note_untrained(const cs_trainer *self, const cs_catalog *catalog) {
    size_t count = 0;
    const char *example = NULL;
    for (const cs_tensor *tensor = catalog->tensors; tensor < catalog->tensors + catalog->count;
         tensor++) {
        int64_t layer;
        if (!tensor->is_buffer && !cs_inventory_match(&self->network.model, tensor->name, &layer) &&
            count++ == 0)
            example = tensor->name;
    }
    if (count > 0)
        cs_note(&self->group->context,
                "%zu tensors that config.json does not call for, such as %s, are not used; "
                "checkpoints carry them as they are",
                count, example);
}

static void note_frozen(const cs_trainer *self, const cs_catalog *catalog) {
    size_t count = 0;
    const char *example = NULL;
    for (const cs_tensor *tensor = catalog->tensors; tensor < catalog->tensors + catalog->count;
         tensor++) {
        int64_t layer;
        if (tensor->dtype[CS_EXP_AVG] == CS_NO_DTYPE &&
            cs_inventory_match(&self->network.model, tensor->name, &layer) && count++ == 0)
            example = tensor->name;
    }
    if (count > 0)
        cs_note(&self->group->context,
                "%zu parameters, such as %s, were frozen and have no optimizer state; they "
                "stay frozen",
                count, example);
}

static cs_status review_progress(cs_trainer *self, const cs_checkpoint *source) {
    const cs_catalog *catalog = &source->contents.catalog;
    bool has_moments = cs_catalog_has_role(catalog, CS_EXP_AVG);
    if (!self->origin.resumes) {
        if (has_moments)
            cs_note(&self->group->context,
                    "starting at step 0 with a new optimizer; to carry on from the one in %s, "
                    "pass it to --resume",
                    source->contents.path);
        return CS_OK;
    }
    if (!has_moments || !catalog->train.present)
        return cs_fail(
            CS_INVALID, "%s has no %s to resume; to start from its weights, pass it to --model",
            source->contents.path, has_moments ? "record of the step" : "optimizer state");
    /* Its manifest would not know of the model's ties. */
    bool lacks_tie = source->contents.is_archive && source->model.tied && !catalog->ties.keys.count;
    if (source->base && (catalog->layout != CS_UNSHARDED || lacks_tie))
        return cs_fail(CS_INVALID, "%s has no %s; write it again from its source with --base %s",
                       source->contents.path, CS_CONFIG_NAME, source->base);
    if (catalog->train.step > INT64_MAX / 2 / self->setup.strategy.global_batch)
        return cs_fail(CS_DAMAGED, "%s: its step is too large", source->contents.path);
    note_frozen(self, catalog);
    self->progress = catalog->train;
    return CS_OK;
}

static void override_dropout(cs_architecture *architecture, double rate) {
    float *rates[] = {&architecture->embedding_dropout, &architecture->attention_dropout,
                      &architecture->residual_dropout};
    for (size_t i = 0; rate >= 0 && i < CS_LENGTH(rates); i++)
        if (*rates[i] != CS_NO_DROPOUT)
            *rates[i] = (float)rate;
}

/* A position means nothing in other data, so there a resumed run starts at the beginning.
 * Another trainer records none, so its steps are taken to have had this run's batch. */
static void place_in_data(cs_trainer *self) {
    const cs_train_options *options = &self->options;
    const cs_context *context = &self->group->context;
    cs_train_state *progress = &self->progress;
    uint32_t data = (uint32_t)cs_random(cs_dataset_fingerprint(self->data),
                                        (uint64_t)self->setup.strategy.seq_len);
    uint32_t order = options->no_shuffle ? 0 : (uint32_t)cs_random(options->seed, 0) | 1;
    if (progress->present && progress->data == 0 && progress->samples == 0) {
        progress->samples = progress->step * self->setup.strategy.global_batch;
        cs_note(context,
                "%s comes from another trainer and has no position in the data; carrying on at "
                "sample %" PRId64 ", its step times --global-batch",
                self->origin.path.text, progress->samples);
    } else if (progress->present && progress->data != data) {
        cs_note(context,
                "%s or --seq-len is not what %s was trained with, so the data starts from its "
                "beginning",
                options->data, self->origin.path.text);
        progress->samples = 0;
    } else if (progress->present && progress->order != order) {
        cs_note(context, "--seed or --no-shuffle has changed, so this epoch's order has too");
    }
    progress->present = true;
    progress->data = data;
    progress->order = order;
}

/* The tokenizer reads a folder, so an archive's side files get one for the while. */
static cs_status unpack_tokenizer(cs_path *folder, cs_staging *scratch, const char *out,
                                  const cs_checkpoint *source) {
    CS_TRY(cs_path_join(folder, out, "tokenizer"));
    CS_TRY(cs_staging_begin(scratch, folder->text, false, cs_staging_new_job()));
    *folder = scratch->folder;
    return cs_side_files_write(&source->side_files, folder->text, CS_NO_DTYPE,
                               (cs_config_edits){0});
}

/* The steps of a run from a lone config have no tokenizer, so it stays the one beside that file. */
static cs_status find_tokenizer(cs_path *folder, cs_staging *scratch,
                                const cs_train_options *options, const cs_run_record *run,
                                const cs_checkpoint *source) {
    const char *config = cs_identity_lone_config(run, options);
    if (config)
        return cs_path_parent(folder, config);
    if (source->base)
        return cs_path_printf(folder, "%s", source->base);
    if (source->contents.is_archive)
        return unpack_tokenizer(folder, scratch, options->out, source);
    return cs_path_printf(folder, "%s", source->contents.side_folder);
}

/* A resume may have taken the path from its step, so the user has not seen which option it is. */
static cs_status advise_on_data(cs_status status, const cs_trainer *self, const char *path,
                                const char *option) {
    if (status == CS_OK || !self->origin.resumes || cs_path_exists(path))
        return status;
    return cs_fail(status, "%s. If it has moved, give its new path with %s", cs_last_error(),
                   option);
}

static cs_status open_data(cs_trainer *self, cs_staging *scratch, const cs_checkpoint *source) {
    const cs_train_options *options = &self->options;
    const cs_context *context = &self->group->context;
    cs_train_setup *setup = &self->setup;
    cs_path tokenizer;
    CS_TRY(find_tokenizer(&tokenizer, scratch, options, &self->progress.run, source));
    cs_dataset_options reading = {.seq_len = setup->strategy.seq_len,
                                  .vocab = self->network.model.vocab,
                                  .model_folder = tokenizer.text,
                                  .scratch_folder = options->out,
                                  .shuffle = !options->no_shuffle,
                                  .seed = options->seed};
    cs_status status = cs_dataset_open(&self->data, options->data, &reading, context);
    CS_TRY(advise_on_data(status, self, options->data, "--data"));
    setup->samples = cs_dataset_samples(self->data);
    setup->steps = options->steps > 0 ? options->steps
                                      : CS_MAX(setup->samples / setup->strategy.global_batch, 1);
    if (setup->samples < setup->strategy.global_batch)
        cs_note(context, "%s has only %" PRId64 " samples, so every batch repeats some",
                options->data, setup->samples);
    place_in_data(self);
    if (!options->eval_data)
        return CS_OK;
    reading.shuffle = false;
    status = cs_dataset_open(&self->eval_data, options->eval_data, &reading, context);
    CS_TRY(advise_on_data(status, self, options->eval_data, "--eval-data"));
    self->eval_samples = cs_dataset_samples(self->eval_data);
    return CS_OK;
}

cs_status cs_trainer_review(cs_keeper *keeper, cs_plan_options *plan, const cs_checkpoint *source) {
    cs_trainer *self = (cs_trainer *)keeper;
    cs_strategy *strategy = &self->setup.strategy;
    CS_TRY(cs_train_read_model(&self->network, source));
    override_dropout(&self->network.architecture, self->options.dropout);
    note_untrained(self, &source->contents.catalog);
    if (strategy->precision == CS_NO_DTYPE)
        strategy->precision = self->group->device->fastest_dtype;
    plan->dtype = strategy->precision;
    self->has_default_batch = cs_strategy_yield_batch(
        strategy, self->origin.resumes ? &source->contents.catalog.train : NULL);
    CS_TRY(cs_strategy_settle(strategy, &self->network));
    CS_TRY(review_progress(self, source));
    cs_train_state *progress = &self->progress;
    const char *first_scale = cs_run_record_get(&progress->run, "--loss-scale");
    bool has_new_scale =
        first_scale && strtod(first_scale, NULL) != self->options.optimizer.loss_scale;
    if (strategy->precision != CS_F16 || progress->loss_scale == 0 || has_new_scale) {
        progress->loss_scale =
            strategy->precision == CS_F16 ? self->options.optimizer.loss_scale : 0;
        progress->clean_steps = 0;
    }
    return CS_OK;
}

/* A run that starts in a folder gets an id of its own, even if it branches from another's step. The
 * id is not random, so that the same command writes the same bytes. */
static cs_status add_id(cs_run_record *record, const cs_trainer *self) {
    const cs_train_state *progress = &self->progress;
    const char *earlier = cs_run_record_get(&progress->run, CS_RUN_ID);
    if (self->setup.continues_run)
        return earlier ? cs_run_record_add(record, CS_RUN_ID, earlier) : CS_OK;
    cs_path out;
    CS_TRY(cs_path_resolve(&out, self->options.out));
    uint32_t place = cs_crc32c(out.text, strlen(out.text)) ^ (uint32_t)progress->step;
    uint32_t work = cs_crc32c(record->strings, record->length) ^ progress->data;
    return cs_run_record_add(record, CS_RUN_ID,
                             cs_label_printf("%08" PRIx32 "%08" PRIx32, place, work).text);
}

static cs_status note_changes(const cs_trainer *self, const cs_catalog *saved,
                              const cs_run_record *record) {
    const cs_context *context = &self->group->context;
    const char *step = self->origin.path.text;
    cs_run_record before;
    CS_TRY(cs_settings_of(&before, saved));
    cs_settings_note_changes(&before, record, step, context);
    if (saved->train.run.length == 0)
        cs_note(
            context, "%s does not record %s, so those that are left out have their defaults", step,
            before.length > 0 ? "its options beyond the batch, rate and precision" : "its options");
    return CS_OK;
}

static cs_status make_record(cs_trainer *self, cs_checkpoint *source) {
    cs_train_state *progress = &self->progress;
    cs_train_options settled = self->options;
    settled.strategy = self->setup.strategy;
    settled.strategy.offload_dir =
        self->options.strategy.offload_dir; /* by default it moves with the run */
    settled.steps = self->setup.steps;
    cs_run_record record = {0};
    CS_TRY(progress->run.length > 0
               ? cs_identity_copy(&record, &progress->run)
               : cs_identity_record(&record, source, &settled, self->origin.resumes));
    CS_TRY(cs_settings_record(&record, &settled));
    if (self->has_default_batch)
        CS_TRY(cs_run_record_add(&record, CS_DEFAULT_BATCH, "yes"));
    /* These two are only reported when they change, since they follow the machines. */
    CS_TRY(cs_run_record_add(&record, "--mesh", cs_mesh_label(settled.strategy.mesh).text));
    CS_TRY(cs_run_record_add(&record, "--device", self->setup.device == CS_CUDA ? "cuda" : "cpu"));
    CS_TRY(add_id(&record, self));
    if (self->origin.resumes)
        CS_TRY(note_changes(self, &source->contents.catalog, &record));
    progress->run = record;
    progress->global_batch = settled.strategy.global_batch;
    progress->lr = settled.optimizer.lr;
    return CS_OK;
}

cs_status cs_trainer_open_run(cs_trainer *trainer, cs_checkpoint *source) {
    if (trainer->origin.resumes)
        CS_TRY(cs_identity_check(source, &trainer->options, &trainer->group->context));
    CS_TRY(cs_trainer_claim_folder(trainer, source));
    cs_staging scratch = {0};
    cs_status status = open_data(trainer, &scratch, source);
    cs_staging_end(&scratch);
    if (status == CS_OK)
        status = make_record(trainer, source);
    malloc_trim(0); /* the tokenizer's memory is not in the plan */
    CS_TRY(status);
    cs_trainer_note_options(trainer);
    return CS_OK;
}
