#include "torch/adam_override.h"

#include "folder/names.h"

#include <stdlib.h>
#include <string.h>

#define NUMBER "@(+([0-9])?(.*([0-9]))|.+([0-9]))?([eE]?([-+])?([0-9])[0-9])"
#define BETA "@(0|?(0).+([0-9]))"

static const struct {
    const char *pattern;
    char before; /* the number */
    cs_adam_setting setting;
} forms[] = {
    {"lr=" NUMBER, '=', CS_PEAK_LR},
    {"lr=" NUMBER, '=', CS_CURRENT_LR},
    {"min-lr=" NUMBER, '=', CS_MIN_LR},
    {"betas=" BETA "," BETA, '=', CS_BETA1},
    {"betas=" BETA "," BETA, ',', CS_BETA2},
    {"eps=" NUMBER, '=', CS_EPS},
    {"weight-decay=" NUMBER, '=', CS_WEIGHT_DECAY},
};

cs_status cs_adam_override(cs_adam_settings *settings, cs_strings given) {
    for (size_t i = 0; i < given.count; i++) {
        const char *text = given.items[i];
        bool is_valid = false;
        for (size_t k = 0; k < CS_LENGTH(forms); k++) {
            if (!cs_name_matches(forms[k].pattern, text))
                continue;
            settings->values[forms[k].setting] = strtod(strchr(text, forms[k].before) + 1, NULL);
            settings->basis[forms[k].setting] = CS_GIVEN;
            is_valid = true;
        }
        if (!is_valid)
            return cs_fail(CS_INVALID,
                           "{adam} takes lr=X, min-lr=X, eps=X, weight-decay=X or betas=A,B, with "
                           "betas below 1, and not %s",
                           text);
    }
    return CS_OK;
}
