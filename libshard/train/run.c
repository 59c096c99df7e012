/* Opening a run, on rank 0: locking its folder, opening its data, and making the record that each
 * of its checkpoints carries. A folder holds one run, and a trainer either resumes that or replaces
 * it. */
#include "train/trainer.h"

#include "base/context.h"
#include "base/crc32c.h"
#include "base/memory.h"
#include "storage/staging.h"
#include "train/identity.h"
#include "train/options.h"
#include "train/prune.h"
#include "train/zero/optimizer.h"

#include <inttypes.h>
#include <malloc.h>
#include <math.h>
#include <string.h>

/* Whether `out` has a step with the run's id. This lets a run go on there from a copy of one of its
 * steps, such as a resharded one. */
static bool holds_step_of(const char *out, const cs_run_record *run) {
    const char *id = cs_run_record_get(run, CS_RUN_ID);
    for (int64_t step = INT64_MAX; id && (step = cs_run_latest(out, step - 1)) != CS_NO_STEP;)
        if (cs_run_owns(out, step, id))
            return true;
    return false;
}

static cs_status check_steps(const cs_trainer *self) {
    const char *out = self->options.out;
    int64_t start = self->origin.resumes ? self->progress.step : CS_NO_STEP;
    int64_t latest = cs_run_latest(out, INT64_MAX);
    /* With disks of their own, some hosts may be a step ahead of the one that all have. */
    bool may_discard = self->options.overwrite || self->origin.is_in_out;
    if (!may_discard && latest != CS_NO_STEP && self->origin.resumes && !self->setup.continues_run)
        return cs_fail(CS_REFUSED,
                       "%s has step-%" PRId64
                       " of another run than %s; name another {out}, or pass "
                       "{overwrite} to discard that run's logs and its steps after %" PRId64,
                       out, latest, self->origin.path.text, start);
    if (!may_discard && latest > start)
        return cs_fail(CS_REFUSED,
                       "%s already has step-%" PRId64 "; pass {resume} auto to resume from it, "
                       "name another {out}, or pass {overwrite} to discard it",
                       out, latest);
    return cs_run_check_room(out, start);
}

static cs_status claim_folder(cs_trainer *trainer, const cs_checkpoint *source) {
    const char *out = trainer->options.out;
    cs_path run, model;
    CS_TRY(cs_path_resolve(&run, out));
    CS_TRY(cs_path_resolve(&model, source->contents.path));
    if (cs_path_within(run.text, model.text))
        return cs_fail(CS_REFUSED, "%s: lies inside the source %s; name an output elsewhere", out,
                       source->contents.path);
    if (!trainer->origin.resumes && cs_path_within(model.text, run.text) &&
        cs_starts_with(model.text + strlen(run.text), "/step-"))
        return cs_fail(CS_REFUSED,
                       "%s: saving there could replace the source %s; name another output", out,
                       source->contents.path);
    trainer->setup.continues_run =
        trainer->origin.resumes &&
        (trainer->origin.is_in_out || cs_path_within(model.text, run.text) ||
         holds_step_of(out, &trainer->progress.run));
    CS_TRY(cs_path_recall_failure(check_steps(trainer)));
    cs_status status = cs_folder_lock_take(&trainer->run_lock, run.text);
    if (status == CS_REFUSED)
        return cs_fail(status, "%s: another trainer is using this folder", out);
    CS_TRY(status);
    return cs_folder_sync(run.text); /* a killed run may have left its last step unsynced */
}

static void note_options(const cs_trainer *trainer) {
    const cs_context *context = &trainer->group->context;
    const cs_strategy *strategy = &trainer->setup.strategy;
    const cs_optimizer_options *optimizer = &trainer->options.optimizer;
    if (strategy->precision != CS_F16 &&
        optimizer->loss_scale != cs_train_defaults().optimizer.loss_scale)
        cs_note(context, "{loss_scale} has no effect outside fp16");
    if (strategy->offload_dir && strategy->offload != CS_OFFLOAD_DISK &&
        strategy->offload != CS_OFFLOAD_AUTO)
        cs_note(context, "{offload_dir} has no effect without {offload} disk or auto");
    if (optimizer->min_lr > 0 && optimizer->schedule == CS_CONSTANT)
        cs_note(context, "{min_lr} has no effect on a constant {schedule}");
    if (cs_warmup_steps(optimizer, trainer->setup.steps) >= trainer->setup.steps)
        cs_note(context, "{warmup} lasts the whole run, so the rate never reaches {lr}");
    if (strategy->seq_len > trainer->network.architecture.length)
        cs_note(context,
                "{seq_len} is more than the %" PRId64 " positions that the model was made for",
                trainer->network.architecture.length);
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
                "%s comes from another trainer and has no position in the data; resuming at "
                "sample %" PRId64 ", its step times {global_batch}",
                self->origin.path.text, progress->samples);
    } else if (progress->present && progress->data != data) {
        cs_note(context,
                "%s or {seq_len} is not what %s was trained with, so the data starts from its "
                "beginning",
                options->data, self->origin.path.text);
        progress->samples = 0;
    } else if (progress->present && progress->order != order) {
        cs_note(context, "{seed} or {no_shuffle} has changed, so this epoch's order has too");
    }
    progress->present = true;
    progress->data = data;
    progress->order = order;
}

/* Epochs are counted from the position in the data, so they hold if a resume changes the batch. */
static cs_status count_steps(cs_trainer *self) {
    const cs_train_options *options = &self->options;
    cs_train_setup *setup = &self->setup;
    int64_t batch = setup->strategy.global_batch;
    if (options->steps > 0 || options->epochs == 0) {
        setup->steps = options->steps > 0 ? options->steps : CS_MAX(setup->samples / batch, 1);
        return CS_OK;
    }
    double samples = round(options->epochs * (double)setup->samples);
    if (samples >= 0x1p62)
        return cs_fail(CS_INVALID, "{epochs} is too large");
    int64_t left = CS_MAX((int64_t)samples - self->progress.samples, 0);
    setup->steps = CS_MAX(self->progress.step + left / batch, 1);
    return CS_OK;
}

/* The tokenizer reads a folder, so an archive's side files are unpacked into a temporary one. */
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
    if (source->contents.holds_side_files)
        return unpack_tokenizer(folder, scratch, options->out, source);
    return cs_path_printf(folder, "%s", source->contents.side_folder);
}

/* A resume may have taken the path from its step, so a failure says which option it is. */
static cs_status open_dataset(cs_dataset **dataset, const cs_trainer *self, const char *path,
                              const char *option, const cs_dataset_options *reading) {
    cs_status status = cs_dataset_open(dataset, path, reading, &self->group->context);
    if (status == CS_OK || !self->origin.resumes || cs_path_exists(path))
        return status;
    return cs_fail(status, "%s. If it has moved, give its new path with %s", cs_last_error(),
                   CS_NAME_OPTIONS(option));
}

static cs_status open_data(cs_trainer *self, cs_staging *scratch, const cs_checkpoint *source) {
    const cs_train_options *options = &self->options;
    cs_train_setup *setup = &self->setup;
    cs_path tokenizer;
    CS_TRY(find_tokenizer(&tokenizer, scratch, options, &self->progress.run, source));
    cs_dataset_options reading = {
        .seq_len = setup->strategy.seq_len,
        .vocab = self->network.model.vocab,
        .model_folder = tokenizer.text,
        .scratch_folder = cs_path_is_local(options->out) ? options->out : cs_temporary_folder(),
        .shuffle = !options->no_shuffle,
        .seed = options->seed};
    CS_TRY(open_dataset(&self->data, self, options->data, "{data}", &reading));
    setup->samples = cs_dataset_samples(self->data);
    if (setup->samples < setup->strategy.global_batch)
        cs_note(&self->group->context,
                "%s has only %" PRId64 " samples, so every batch repeats some", options->data,
                setup->samples);
    place_in_data(self);
    CS_TRY(count_steps(self));
    if (!options->eval_data)
        return CS_OK;
    reading.shuffle = false;
    CS_TRY(open_dataset(&self->eval_data, self, options->eval_data, "{eval_data}", &reading));
    self->eval_samples = cs_dataset_samples(self->eval_data);
    cs_trainer_recall_best(self);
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
    /* The default folder is not recorded, since it moves with the run. */
    settled.strategy.offload_dir = self->options.strategy.offload_dir;
    settled.steps = self->setup.steps;
    if (self->options.steps > 0)
        settled.epochs = 0;
    cs_run_record record = {0};
    CS_TRY(progress->run.length > 0
               ? cs_identity_copy(&record, &progress->run)
               : cs_identity_record(&record, source, &settled, self->origin.resumes));
    CS_TRY(cs_settings_record(&record, &settled));
    if (self->has_default_batch)
        CS_TRY(cs_run_record_add(&record, CS_DEFAULT_BATCH, "yes"));
    /* These two are only reported when they change, since they follow the machines. */
    CS_TRY(cs_run_record_add(&record, CS_OPTION_KEY("mesh"),
                             cs_mesh_label(settled.strategy.mesh).text));
    CS_TRY(cs_run_record_add(&record, CS_OPTION_KEY("device"),
                             self->setup.device == CS_CUDA ? "cuda" : "cpu"));
    CS_TRY(add_id(&record, self));
    if (self->origin.resumes)
        CS_TRY(note_changes(self, &source->contents.catalog, &record));
    progress->run = record;
    progress->adam = (cs_adam_settings){0};
    progress->global_batch = settled.strategy.global_batch;
    progress->lr = settled.optimizer.lr;
    return CS_OK;
}

cs_status cs_trainer_open_run(cs_trainer *trainer, cs_checkpoint *source) {
    if (trainer->origin.resumes)
        CS_TRY(cs_identity_check(source, &trainer->options, &trainer->group->context));
    CS_TRY(claim_folder(trainer, source));
    cs_staging scratch = {0};
    cs_status status = cs_path_recall_failure(open_data(trainer, &scratch, source));
    cs_staging_end(&scratch);
    if (status == CS_OK)
        status = make_record(trainer, source);
    malloc_trim(0); /* the tokenizer's memory is not in the plan */
    CS_TRY(status);
    note_options(trainer);
    return CS_OK;
}
