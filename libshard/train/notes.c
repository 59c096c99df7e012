/* What a run does as it was asked to, but perhaps not as its user meant. */
#include "train/trainer.h"

#include "base/context.h"

#include <inttypes.h>

void cs_trainer_note_options(const cs_trainer *trainer) {
    const cs_context *context = &trainer->group->context;
    const cs_strategy *strategy = &trainer->setup.strategy;
    const cs_optimizer_options *optimizer = &trainer->options.optimizer;
    if (strategy->precision != CS_F16 &&
        optimizer->loss_scale != cs_train_defaults().optimizer.loss_scale)
        cs_note(context, "--loss-scale has no effect outside fp16");
    if (strategy->offload_dir && strategy->offload != CS_OFFLOAD_DISK &&
        strategy->offload != CS_OFFLOAD_AUTO)
        cs_note(context, "--offload-dir has no effect without --offload disk or auto");
    if (optimizer->warmup >= trainer->setup.steps)
        cs_note(context, "--warmup lasts the whole run, so the rate never reaches --lr");
    if (strategy->seq_len > trainer->network.architecture.length)
        cs_note(context,
                "--seq-len is more than the %" PRId64 " positions that the model was made for",
                trainer->network.architecture.length);
}
