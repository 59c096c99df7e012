/* What an optimizer's param_groups say of Adam's settings. */
#include "torch/adam.h"

#include <math.h>
#include <string.h>

/* PyTorch's schedulers keep the peak rate as initial_lr, and Megatron's as max_lr. */
static const struct {
    const char *key;
    cs_adam_setting setting;
} numbers[] = {{"lr", CS_CURRENT_LR},  {"initial_lr", CS_PEAK_LR},
               {"max_lr", CS_PEAK_LR}, {"min_lr", CS_MIN_LR},
               {"eps", CS_EPS},        {"weight_decay", CS_WEIGHT_DECAY}};

bool cs_adam_is_setting(const char *key) {
    for (size_t i = 0; i < CS_LENGTH(numbers); i++)
        if (strcmp(key, numbers[i].key) == 0)
            return true;
    return strcmp(key, "betas") == 0;
}

/* Of values that differ, the largest is kept, so the order of the groups does not matter. */
void cs_adam_take_number(cs_adam_settings *settings, cs_adam_setting setting, double number) {
    double *kept = &settings->values[setting];
    double limit = setting == CS_BETA1 || setting == CS_BETA2 ? 1 : INFINITY;
    if (!(number >= 0 && number < limit))
        return;
    cs_adam_offer(settings, setting, number, CS_RECORDED);
    if (number == *kept)
        return;
    if (setting == CS_WEIGHT_DECAY && fmin(number, *kept) == 0)
        cs_adam_offer(settings, CS_SPARES_SOME, 1, CS_RECORDED);
    else
        settings->basis[setting] = CS_UNCERTAIN;
    *kept = fmax(number, *kept);
}

static void take_number(cs_adam_settings *settings, cs_adam_setting setting, const cs_py *value) {
    double number;
    if (cs_py_number(value, &number))
        cs_adam_take_number(settings, setting, number);
}

void cs_adam_take_setting(cs_adam_settings *settings, const char *key, const cs_py *value) {
    for (size_t i = 0; i < CS_LENGTH(numbers); i++)
        if (strcmp(key, numbers[i].key) == 0)
            take_number(settings, numbers[i].setting, value);
    if (strcmp(key, "betas") == 0 && cs_py_length(value) == 2) {
        take_number(settings, CS_BETA1, cs_py_item(value, 0));
        take_number(settings, CS_BETA2, cs_py_item(value, 1));
    }
}

void cs_adam_take_groups(cs_adam_settings *settings, const cs_py *groups) {
    for (size_t g = 0; g < cs_py_length(groups); g++) {
        const cs_py *group = cs_py_item(groups, g);
        for (size_t i = 0; i < CS_LENGTH(numbers); i++)
            cs_adam_take_setting(settings, numbers[i].key, cs_py_get(group, numbers[i].key));
        cs_adam_take_setting(settings, "betas", cs_py_get(group, "betas"));
    }
}
