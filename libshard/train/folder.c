/* Claiming the run's folder. It holds one run, and a trainer either continues that or replaces it.
 */
#include "train/trainer.h"

#include "tensor/run.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <sys/file.h>

/* So a run also continues from a copy of one of its steps, resharded for instance. */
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
                       " of another run than %s; name another --out, or pass "
                       "--overwrite to discard that run's logs and its steps after %" PRId64,
                       out, latest, self->origin.path.text, start);
    if (!may_discard && latest > start)
        return cs_fail(CS_REFUSED,
                       "%s already has step-%" PRId64 "; pass --resume auto to carry on from it, "
                       "name another --out, or pass --overwrite to discard it",
                       out, latest);
    return cs_run_check_room(out, start);
}

cs_status cs_trainer_claim_folder(cs_trainer *trainer, const cs_checkpoint *source) {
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
    CS_TRY(check_steps(trainer));
    CS_TRY(cs_folder_establish(run.text));
    trainer->run_lock = open(run.text, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (trainer->run_lock < 0)
        return cs_fail_errno("%s", out);
    if (flock(trainer->run_lock, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
        return cs_fail(CS_REFUSED, "%s: another trainer is using this folder", out);
    return cs_folder_sync(run.text); /* a killed run may have left its last step unsynced */
}
