#include "torch/adam_override.h"

#include "base/memory.h"
#include "folder/names.h"

#include <string.h>

#define NUMBER "@(+([0-9])?(.*([0-9]))|.+([0-9]))?([eE]?([-+])?([0-9])[0-9])"
#define BETA "@(0|?(0).+([0-9]))"

/* As colotrain records an option. */
static cs_label key_of(const char *option) {
    return cs_label_printf("--%s", option);
}

/* A record gives the first value of a key, so the last setting goes first. */
cs_status cs_adam_override(cs_train_state *train, cs_strings settings) {
    cs_run_record record = {0};
    for (size_t i = settings.count; i-- > 0;) {
        const char *setting = settings.items[i], *equals = strchr(setting, '=');
        if (!cs_name_matches("@(@(lr|min-lr|eps)=" NUMBER "|betas=" BETA "," BETA ")", setting))
            return cs_fail(CS_INVALID,
                           "{adam} takes lr=X, min-lr=X, eps=X or betas=A,B, with betas below 1, "
                           "and not %s",
                           setting);
        cs_label option = cs_label_printf("%.*s", (int)(equals - setting), setting);
        CS_TRY(cs_run_record_add(&record, key_of(option.text).text, equals + 1));
    }
    for (const char *key = NULL; (key = cs_run_record_next(&train->run, key));)
        CS_TRY(cs_run_record_add(&record, key, cs_run_record_get(&train->run, key)));
    train->run = record;
    const char *rate = cs_run_record_get(&record, key_of("lr").text);
    if (rate) {
        train->lr = strtod(rate, NULL);
        train->global_batch = CS_MAX(train->global_batch, 1); /* or the rate counts as unknown */
    }
    return CS_OK;
}

double cs_adam_min_lr(const cs_train_state *train) {
    const char *text = cs_run_record_get(&train->run, key_of("min-lr").text);
    return text ? strtod(text, NULL) : 0;
}
