/* Tensors for multi-token prediction, which published models have and transformers ignores. */
#include "models/model.h"

#include <string.h>

/* Not every config counts such layers. The starts of model types here follow transformers'
 * _keys_to_ignore_on_load_unexpected. */
bool cs_model_may_predict(const cs_model *model) {
    static const char *const types[] = {
        "deepseek_v3", "deepseek_v4", "ernie4_5_moe", "exaone4_5",     "exaone_moe",
        "glm4_moe",    "glm4v_moe",   "glm5",         "glm_moe_dsa",   "glm_ocr",
        "hy_v3",       "hy_v4",       "inkling",      "longcat_flash", "mimo_v2",
        "minimax_m3",  "nemotron_h",  "qwen3_5",      "qwen3_next",    "qwen4",
        NULL};
    return model->outline.prediction_layers > 0 ||
           cs_starts_with_any(model->outline.model_type, types);
}

/* A tower may be deeper than the language model. */
static bool is_after_last_layer(const cs_model *model, const char *name) {
    const cs_outline *outline = &model->outline;
    int64_t layers = model->family ? model->layers : outline->depths[0].layers;
    size_t length;
    if (layers == 0 || cs_layer_number(&length, name) < layers ||
        !(model->family || cs_model_may_predict(model)))
        return false;
    cs_label stack = cs_label_printf("%.*s", (int)length, name);
    return cs_ends_with(stack.text, model->family ? model->stack.text : "layers.") &&
           !strstr(stack.text, "vis") && !strstr(stack.text, "audio");
}

bool cs_model_is_prediction(const cs_model *model, const char *name) {
    return cs_starts_with(name, "mtp") || strstr(name, ".mtp") || is_after_last_layer(model, name);
}
