#include "torch/adam.h"

#include "base/context.h"

#include <string.h>

/* Reads `count` numbers with commas between them, from an option that colotrain has recorded. */
static void recall(cs_adam_settings *settings, cs_adam_setting first, unsigned count,
                   const cs_train_state *train, const char *option) {
    const char *text = cs_run_record_get(&train->run, cs_label_printf("--%s", option).text);
    char *end;
    for (unsigned i = 0; text && i < count; i++, text = *end == ',' ? end + 1 : end)
        cs_adam_offer(settings, first + i, strtod(text, &end), CS_RECORDED);
}

cs_adam cs_adam_of(const cs_train_state *train) {
    cs_adam_settings all = train->adam;
    if (train->global_batch > 0) { /* the run is colotrain's */
        cs_adam_offer(&all, CS_PEAK_LR, train->lr, CS_RECORDED);
        recall(&all, CS_BETA1, 2, train, "betas");
        recall(&all, CS_MIN_LR, 1, train, "min-lr");
        recall(&all, CS_EPS, 1, train, "eps");
        recall(&all, CS_WEIGHT_DECAY, 1, train, "weight-decay");
        cs_adam_offer(&all, CS_SPARES_SOME, train->run.length > 0, CS_RECORDED);
    }
    const double *values = all.values;
    cs_adam_offer(&all, CS_PEAK_LR, all.basis[CS_CURRENT_LR] ? values[CS_CURRENT_LR] : 1e-3,
                  all.basis[CS_CURRENT_LR]);
    cs_adam_offer(&all, CS_CURRENT_LR, values[CS_PEAK_LR], all.basis[CS_PEAK_LR]);
    cs_adam_offer(&all, CS_BETA1, 0.9, CS_UNRECORDED);
    cs_adam_offer(&all, CS_BETA2, 0.999, CS_UNRECORDED);
    cs_adam_offer(&all, CS_EPS, 1e-8, CS_UNRECORDED);
    cs_adam_offer(&all, CS_WEIGHT_DECAY, 1e-2, CS_UNRECORDED);
    cs_adam adam = {train->updates + train->adam_lead,
                    .lr = values[CS_PEAK_LR],
                    .current_lr = values[CS_CURRENT_LR],
                    .min_lr = values[CS_MIN_LR],
                    .betas = {values[CS_BETA1], values[CS_BETA2]},
                    .eps = values[CS_EPS],
                    .weight_decay = values[CS_WEIGHT_DECAY],
                    .decays_only_matrices =
                        values[CS_SPARES_SOME] > 0 && values[CS_WEIGHT_DECAY] > 0};
    memcpy(adam.basis, all.basis, sizeof adam.basis);
    return adam;
}

void cs_adam_note(const cs_output *output, const cs_adam *adam, bool has_min_lr) {
    const uint8_t *basis = adam->basis;
    const struct {
        cs_label text;
        int basis;
    } settings[] = {
        {cs_label_printf("lr=%g", adam->lr), basis[CS_PEAK_LR]},
        {cs_label_printf("betas=%g,%g", adam->betas[0], adam->betas[1]),
         CS_MIN(basis[CS_BETA1], basis[CS_BETA2])},
        {cs_label_printf("eps=%g", adam->eps), basis[CS_EPS]},
        {cs_label_printf("weight-decay=%g", adam->weight_decay), basis[CS_WEIGHT_DECAY]},
        {cs_label_printf("min-lr=%g", adam->min_lr), basis[CS_MIN_LR]},
    };
    cs_label all = {""}, assumed = {""};
    for (size_t i = 0; i < CS_LENGTH(settings) - !has_min_lr; i++) {
        all = cs_label_printf("%s %s", all.text, settings[i].text.text);
        if (settings[i].basis < CS_RECORDED)
            assumed = cs_label_printf("%s %s", assumed.text, settings[i].text.text);
    }
    cs_label current = cs_label_printf(". The schedule has brought lr to %g", adam->current_lr);
    cs_note(output->context, "loading %s replaces the optimizer's settings with%s%s", output->path,
            all.text, adam->current_lr != adam->lr ? current.text : "");
    if (*assumed.text)
        cs_note(output->context,
                "assuming%s, since the source has no one value for each that fits this format; "
                "give those that you want with {adam}",
                assumed.text);
}
