#include "models/initialiser.h"

#include "base/memory.h"
#include "cpu/normal.h"
#include "models/architecture.h"
#include "random.h"
#include "storage/file.h"

#include <inttypes.h>
#include <math.h>

#define USUAL_DEVIATION 0.02
#define MAX_DEVIATION 1e30 /* so that no value is infinite */

typedef struct {
    const cs_model *model;
    uint64_t seed;
    double deviation;
    int64_t padding_id;
} recipe;

/* As in transformers, initializer_range comes before a family's own key, and its 0 means unset. */
static double read_deviation(cs_settings settings, const cs_family *family) {
    if (family->deviation_key && !cs_json_get(settings.object, "initializer_range"))
        return cs_setting_real(settings, family->deviation_key, USUAL_DEVIATION, 0);
    double deviation = cs_setting_real(settings, "initializer_range", 0, 0);
    return deviation > 0 ? deviation : USUAL_DEVIATION;
}

static cs_status read_recipe(recipe *self, const cJSON *config) {
    const cs_model *model = self->model;
    cs_status status = CS_OK;
    cs_settings settings = {config, &status};
    self->deviation = read_deviation(settings, model->family);
    self->padding_id = model->family->has_padding_row ? cs_setting_padding_id(settings, model) : -1;
    bool cross_attention = cs_setting_flag(settings, "add_cross_attention", false);
    CS_TRY(status);
    if (model->quantized || cross_attention)
        return cs_fail(CS_UNSUPPORTED, "a model with %s cannot be initialised; remove that key",
                       model->quantized ? "quantization_config" : "add_cross_attention");
    if (self->deviation > MAX_DEVIATION)
        return cs_fail(CS_DAMAGED, "a standard deviation of %g is too large", self->deviation);
    if (self->padding_id < -1 || self->padding_id >= model->vocab)
        return cs_fail(CS_DAMAGED,
                       "pad_token_id, or its default, is outside the vocabulary of %" PRId64
                       "; set it to a token or to null",
                       model->vocab);
    return CS_OK;
}

static uint64_t key_of(uint64_t seed, const char *name) {
    uint64_t key = seed;
    for (; *name; name++)
        key = cs_random(key, (unsigned char)*name);
    return key;
}

static cs_initialiser initialiser_of(const recipe *self, const cs_tensor *tensor) {
    if (tensor->shape.ndim == 1)
        return (cs_initialiser){.constant = cs_ends_with(tensor->name, ".bias") ? 0 : 1};
    int64_t width = tensor->shape.dims[1];
    unsigned traits = cs_rule_match(self->model, tensor->name).rule->traits;
    double divisor = traits & CS_SHRINKS_WITH_DEPTH ? sqrt(2.0 * (double)self->model->layers) : 1;
    cs_initialiser made = {.key = key_of(self->seed, tensor->name),
                           .deviation = (float)(self->deviation / divisor)};
    if ((traits & CS_IS_EMBEDDING) && self->padding_id >= 0)
        made.padding = (cs_range){self->padding_id * width, (self->padding_id + 1) * width};
    return made;
}

cs_status cs_initialisers_read(cs_initialiser *initialisers, const cs_catalog *catalog,
                               const cs_model *model, const char *config_path, uint64_t seed) {
    CS_SCOPED_JSON config = NULL;
    CS_TRY(cs_json_load_object(&config, config_path));
    recipe self = {.model = model, .seed = seed};
    CS_TRY(cs_blame(read_recipe(&self, config), "%s", config_path));
    for (size_t i = 0; i < catalog->count; i++)
        initialisers[i] = initialiser_of(&self, &catalog->tensors[i]);
    return CS_OK;
}

void cs_initialiser_fill(float *values, const cs_initialiser *initialiser, cs_range range) {
    int64_t count = cs_range_length(range);
    if (initialiser->deviation > 0)
        cs_normal(values, initialiser->key, range.begin, count, initialiser->deviation);
    else
        for (int64_t i = 0; i < count; i++)
            values[i] = initialiser->constant;
    int64_t end = CS_MIN(range.end, initialiser->padding.end);
    for (int64_t i = CS_MAX(range.begin, initialiser->padding.begin); i < end; i++)
        values[i - range.begin] = 0;
}
