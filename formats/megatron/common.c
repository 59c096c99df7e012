/* What Megatron saves besides tensors: its command line, and how far the run has come. */
#include "megatron/megatron.h"

#include "torch/adam.h"

#include <math.h>

/* Keeps the numbers, the flags and the words. */
static cs_status take_args(cs_contents *contents, const cs_py *args) {
    const cs_py *fields = cs_py_callee(args) ? args->state : args;
    if (contents->trainer_args || cs_py_entries(fields) == 0)
        return CS_OK;
    cJSON *kept = contents->trainer_args = cJSON_CreateObject();
    for (size_t i = 0; kept && i < cs_py_entries(fields); i++) {
        const char *key = cs_py_string(cs_py_key(fields, i));
        const cs_py *value = cs_py_value(fields, i);
        double number;
        if (key && cs_py_number(value, &number))
            kept = cJSON_AddNumberToObject(kept, key, number) ? kept : NULL;
        else if (key && cs_py_string(value))
            kept = cJSON_AddStringToObject(kept, key, cs_py_string(value)) ? kept : NULL;
    }
    return kept ? CS_OK : cs_out_of_memory();
}

static cs_status read_count(int64_t *count, const cs_torch_archive *archive, const cs_py *value,
                            const char *name) {
    double number;
    CS_TRY(cs_blame(cs_torch_number(&number, archive, value), "%s: %s", archive->file->file.path,
                    name));
    if (!(number >= 0 && number < 0x1p53))
        return cs_fail(CS_DAMAGED, "%s: %s: it is not a count of steps", archive->file->file.path,
                       name);
    *count = (int64_t)number;
    return CS_OK;
}

/* PyTorch's Adam counts for each parameter, which Megatron reduces to one count. Transformer
 * Engine's and Apex's count for each group that has parameters. */
static const cs_py *find_step(const cs_py *adam) {
    const cs_py *step = cs_py_get(cs_py_get(adam, "state"), "common_step");
    const cs_py *groups = cs_py_get(adam, "param_groups");
    for (size_t i = 0; !step && i < cs_py_length(groups); i++)
        step = cs_py_get(cs_py_item(groups, i), "step");
    if (!step) /* as in the per-rank form */
        step = cs_py_get(cs_py_value(cs_py_get(adam, "state"), 0), "step");
    return step && step->kind != CS_PY_NONE ? step : NULL;
}

cs_status cs_megatron_take_updates(cs_train_state *train, const cs_torch_archive *archive,
                                   const cs_py *optimizer) {
    /* Experts have an optimizer of their own, and then the two are in a list or under numbers. */
    if (cs_py_length(optimizer) > 0)
        optimizer = cs_py_item(optimizer, 0);
    else if (cs_py_integer(cs_py_key(optimizer, 0), &(int64_t){0}))
        optimizer = cs_py_value(optimizer, 0);
    const cs_py *inner = cs_py_get(optimizer, "optimizer");
    const cs_py *step = find_step(inner ? inner : optimizer);
    cs_adam_take_groups(&train->adam, cs_py_get(inner ? inner : optimizer, "param_groups"));
    if (step) {
        CS_TRY(read_count(&train->updates, archive, step, "the optimizer's step"));
        train->present = true;
        train->step = CS_MAX(train->step, train->updates);
    }
    const cs_py *scale = cs_py_get(cs_py_get(optimizer, "grad_scaler"), "scale");
    double number;
    if (scale && cs_torch_number(&number, archive, scale) == CS_OK && number > 0 &&
        isfinite(number))
        train->loss_scale = number;
    return CS_OK;
}

cs_status cs_megatron_take_common(cs_contents *contents, const cs_torch_archive *archive,
                                  const cs_py *common) {
    CS_TRY(take_args(contents, cs_py_get(common, "args")));
    if (!cs_catalog_has_role(&contents->catalog, CS_EXP_AVG))
        return CS_OK;
    cs_train_state *train = &contents->catalog.train;
    const cs_py *iteration = cs_py_get(common, "iteration");
    if (iteration && !cs_py_string(iteration)) { /* which would be "release" */
        CS_TRY(read_count(&train->step, archive, iteration, "iteration"));
        train->present = true;
        train->updates = train->step;
    }
    return cs_megatron_take_updates(train, archive, cs_py_get(common, "optimizer"));
}
