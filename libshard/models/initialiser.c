#include "models/initialiser.h"

#include "base/memory.h"
#include "cpu/normal.h"
#include "models/architecture.h"
#include "random.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#define MAX_DEVIATION 1e30 /* so that no value is infinite */

/* Gives the row of the embedding that starts as zeros, or -1. */
static cs_status check_config(int64_t *padding_id, const cs_model *model) {
    cs_status status = CS_OK;
    cs_settings settings = {cs_model_text_config(model), &status};
    cs_setting_real(settings, "initializer_range", 0, 0);
    *padding_id = model->has_padding_row ? cs_setting_padding_id(settings, model) : -1;
    bool cross_attention = cs_setting_flag(settings, "add_cross_attention", false);
    CS_TRY(status);
    CS_TRY(cs_model_check_config(model));
    if (model->quantized || cross_attention)
        return cs_fail(CS_UNSUPPORTED, "a model with %s cannot be initialised; remove that key",
                       model->quantized ? "quantization_config" : "add_cross_attention");
    if (*padding_id < -1 || *padding_id >= model->vocab)
        return cs_fail(CS_DAMAGED,
                       "pad_token_id, or its default, is outside the vocabulary of %" PRId64
                       "; set it to a token or to null",
                       model->vocab);
    return CS_OK;
}

static cs_status check_start(cs_start start, const char *name) {
    float first = start.parameters[0];
    if (isnan(first))
        return cs_fail(CS_UNSUPPORTED,
                       "there is no rule for the initial values of %s; have transformers make and "
                       "save the model",
                       name);
    if (start.distribution == CS_NORMAL && (first < 0 || first > MAX_DEVIATION))
        return cs_fail(CS_DAMAGED, "a standard deviation of %g is too %s", (double)first,
                       first < 0 ? "small" : "large");
    return CS_OK;
}

static uint64_t key_of(uint64_t seed, const char *name) {
    uint64_t key = seed;
    for (; *name; name++)
        key = cs_random(key, (unsigned char)*name);
    return key;
}

cs_status cs_initialisers_make(cs_initialiser *initialisers, const cs_catalog *catalog,
                               const cs_model *model, uint64_t seed) {
    CS_SCOPED(cs_model) fresh;
    CS_TRY(cs_model_in_form(&fresh, model, model->form, true));
    int64_t padding_id;
    CS_TRY(check_config(&padding_id, &fresh));
    for (size_t i = 0; i < catalog->count; i++) {
        const cs_tensor *tensor = &catalog->tensors[i];
        const cs_rule *rule = cs_rule_match(&fresh, tensor->name).rule;
        CS_TRY(check_start(rule->start, tensor->name));
        initialisers[i] = (cs_initialiser){.key = key_of(seed, tensor->name), .start = rule->start};
        int64_t width = tensor->shape.dims[1];
        if ((rule->traits & CS_HAS_PADDING_ROW) && padding_id >= 0)
            initialisers[i].padding = (cs_range){padding_id * width, (padding_id + 1) * width};
    }
    return CS_OK;
}

/* For any distribution but the normal one, which has a kernel. */
static float draw(const cs_initialiser *self, int64_t index) {
    const float *parameters = self->start.parameters;
    if (self->start.distribution == CS_FILLED)
        return parameters[0];
    double share = (double)(cs_random(self->key, (uint64_t)index) >> 11) * 0x1p-53;
    return (float)(self->start.distribution == CS_UNIFORM
                       ? (2 * share - 1) * parameters[0]
                       : log(parameters[0] + share * (parameters[1] - parameters[0])));
}

void cs_initialiser_fill(float *values, const cs_initialiser *initialiser, cs_range range) {
    int64_t count = cs_range_length(range);
    cs_start start = initialiser->start;
    if (start.distribution == CS_NORMAL && start.parameters[0] > 0)
        cs_normal(values, initialiser->key, range.begin, count, start.parameters[0]);
    else if (start.distribution == CS_NORMAL)
        memset(values, 0, (size_t)count * sizeof *values);
    else
        for (int64_t i = 0; i < count; i++)
            values[i] = draw(initialiser, range.begin + i);
    int64_t end = CS_MIN(range.end, initialiser->padding.end);
    for (int64_t i = CS_MAX(range.begin, initialiser->padding.begin); i < end; i++)
        values[i - range.begin] = 0;
}
