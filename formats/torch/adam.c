#include "torch/adam.h"

#include "base/context.h"

/* Reads `count` numbers with commas between them, from an option that colotrain has recorded. */
static bool recall(double *values, int count, const cs_train_state *train, const char *option) {
    const char *text = cs_run_record_get(&train->run, cs_label_printf("--%s", option).text);
    char *end;
    for (int i = 0; text && i < count; i++, text = *end == ',' ? end + 1 : end)
        values[i] = strtod(text, &end);
    return text != NULL;
}

cs_adam cs_adam_of(const cs_train_state *train) {
    cs_adam adam = {train->updates + train->adam_lead, train->global_batch > 0 ? train->lr : 1e-3,
                    .betas = {0.9, 0.999}, .eps = 1e-8, .weight_decay = 1e-2};
    recall(adam.betas, 2, train, "betas");
    adam.knows_lr = train->global_batch > 0;
    adam.knows_rest = recall(&adam.eps, 1, train, "eps");
    adam.decays_only_matrices =
        recall(&adam.weight_decay, 1, train, "weight-decay") && adam.weight_decay > 0;
    return adam;
}

cs_status cs_adam_note_defaults(const cs_output *output) {
    const cs_train_state *train = &output->catalog->train;
    cs_adam adam = cs_adam_of(train);
    if (!cs_catalog_has_role(output->catalog, CS_EXP_AVG) || adam.knows_rest)
        return CS_OK;
    cs_note(output->context,
            "the optimizer's settings are not known, so %s has PyTorch's defaults: %sbetas (%g, "
            "%g), eps %g and weight_decay %g. Loading it replaces yours, so set them again after",
            output->path, adam.knows_lr ? "" : "lr 0.001, ", adam.betas[0], adam.betas[1], adam.eps,
            adam.weight_decay);
    return CS_OK;
}
