#include "models/prediction.h"

#include "base/memory.h"

#include <string.h>

/* These are the starts of model types, after transformers' _keys_to_ignore_on_load_unexpected. */
static bool has_layer_after_last(const cs_outline *outline) {
    return cs_starts_with_any(outline->model_type,
                              CS_WORDS("deepseek_v3", "glm4_moe", "glm4v_moe", "glm5",
                                       "glm_moe_dsa", "glm_ocr", "hy_v3"));
}

static bool has_mtp_module(const cs_outline *outline) {
    return cs_starts_with_any(outline->model_type,
                              CS_WORDS("deepseek_v4", "ernie4_5_moe", "exaone4_5", "exaone_moe",
                                       "hy_v4", "inkling", "longcat_flash", "mimo_v2", "minimax_m3",
                                       "nemotron_h", "qwen3_5", "qwen3_next", "qwen4"));
}

bool cs_may_predict(const cs_outline *outline) {
    return outline->prediction_layers > 0 || has_layer_after_last(outline) ||
           has_mtp_module(outline);
}

bool cs_is_prediction(const cs_outline *outline, const char *name) {
    if (cs_starts_with_any(name, CS_WORDS("mtp.", "mtp_")) || strstr(name, ".mtp.") ||
        strstr(name, ".mtp_"))
        return true;
    size_t length;
    int64_t layer = cs_layer_number(&length, name);
    if (layer < 0 || outline->depth_count == 0)
        return false;
    int64_t beyond = layer - outline->depths[0].layers;
    if (beyond < 0 || beyond >= CS_MAX(outline->prediction_layers, has_layer_after_last(outline)))
        return false;
    cs_label stack = cs_label_printf("%.*s", (int)length, name);
    return cs_ends_with(stack.text, "layers.") && !strstr(stack.text, "vis") &&
           !strstr(stack.text, "audio");
}
