#include "models/outline.h"

#include "base/memory.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#define COPY(array, ...) snprintf(array, sizeof(array), __VA_ARGS__)

/* ---- Reading the config ---- */

/* The first of `keys` that holds a size, or NULL. */
static const char *find_size(int64_t *size, const cJSON *config, const char *const *keys) {
    for (; *keys; keys++)
        if (cs_json_count(cs_json_get(config, *keys), size) && *size > 0)
            return *keys;
    *size = 0;
    return NULL;
}

static bool add_depth(cs_outline *self, const cJSON *config, const char *const *keys,
                      const char *part, bool optional) {
    cs_depth depth = {.optional = optional};
    const char *key = find_size(&depth.layers, config, keys);
    if (!key || self->depth_count == CS_MAX_DEPTHS)
        return false;
    COPY(depth.key, "%s%s%s", config->string ? config->string : "", config->string ? "." : "", key);
    COPY(depth.part, "%s", part);
    self->depths[self->depth_count++] = depth;
    return true;
}

static void read_depths(cs_outline *self, const cJSON *config) {
    static const char *const encoder[] = {"encoder_layers", NULL};
    static const char *const decoder[] = {"decoder_layers", "num_decoder_layers", NULL};
    static const char *const any[] = {"num_layers", "num_hidden_layers", "n_layer", "n_layers",
                                      NULL};
    /* Detectors have these two keys as well, but mean other things by them. */
    if (self->vocab == 0 && cs_json_get(config, "decoder_layers"))
        return;
    bool needs_both = cs_ends_with(self->architecture, "ForConditionalGeneration");
    bool has_decoder = add_depth(self, config, decoder, "decoder", !needs_both);
    if (!add_depth(self, config, encoder, "encoder", !needs_both))
        add_depth(self, config, any, has_decoder ? "encoder" : "", has_decoder && !needs_both);
}

static bool is_causal(const cs_outline *self) {
    return cs_ends_with_any(self->architecture, CS_WORDS("ForCausalLM", "LMHeadModel"));
}

void cs_outline_read(cs_outline *self, const cJSON *config) {
    const char *type = cs_json_string(cs_json_get(config, "model_type"));
    const char *class = cs_json_string(cJSON_GetArrayItem(cs_json_get(config, "architectures"), 0));
    *self = (cs_outline){.has_custom_code = cs_json_get(config, "auto_map") != NULL};
    if (!type)
        return;
    COPY(self->model_type, "%s", type);
    COPY(self->architecture, "%s", class ? class : "");

    /* Beside a text_config, transformers ignores the sizes at the top, which are often stale. */
    const cJSON *text = cs_json_get(config, "text_config");
    if (!cJSON_IsObject(text))
        text = config;
    find_size(&self->hidden, text, CS_WORDS("hidden_size", "d_model", "n_embd"));
    find_size(&self->vocab, text, CS_WORDS("vocab_size"));
    find_size(&self->prediction_layers, text,
              CS_WORDS("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers"));
    self->has_own_head = is_causal(self) && cJSON_IsFalse(cs_json_get(text, "tie_word_embeddings"));
    read_depths(self, text);
    if (!is_causal(self)) /* which is the language model alone */
        add_depth(self, cs_json_get(config, "vision_config"),
                  CS_WORDS("num_hidden_layers", "depth"), "", false);
    read_depths(self, cs_json_get(config, "encoder"));
    read_depths(self, cs_json_get(config, "decoder"));
}

/* ---- Depth ---- */

int64_t cs_layer_number(size_t *stack_length, const char *name) {
    for (const char *dot = strchr(name, '.'); dot; dot = strchr(dot + 1, '.')) {
        size_t digits = strspn(dot + 1, "0123456789");
        *stack_length = (size_t)(dot + 1 - name);
        if (digits > 0 && digits < 10 && dot[1 + digits] == '.')
            return strtoll(dot + 1, NULL, 10);
    }
    *stack_length = 0;
    return -1;
}

typedef struct {
    cs_label name;
    int64_t layers;      /* that have tensors */
    int64_t end;         /* the last one's number, plus 1 */
    int64_t predictions; /* of them, those that DeepSeek's names mark as multi-token prediction */
} layer_stack;

/* Finds the next stack from tensor `*index` on. In name order, a stack's tensors are together, and
 * its layers ascend. */
static bool next_stack(layer_stack *stack, size_t *index, const cs_catalog *catalog) {
    *stack = (layer_stack){0};
    for (; *index < catalog->count; ++*index) {
        const char *name = catalog->tensors[*index].name;
        size_t length;
        int64_t layer = cs_layer_number(&length, name);
        cs_label own = cs_label_printf("%.*s", layer < 0 ? 0 : (int)length - 1, name);
        if (stack->layers > 0 && strcmp(own.text, stack->name.text) != 0)
            break;
        if (layer < 0)
            continue;
        stack->name = own;
        stack->layers += layer >= stack->end;
        stack->end = layer + 1;
        stack->predictions += cs_ends_with(name, ".enorm.weight");
    }
    return stack->layers > 0;
}

static bool has_depth(const layer_stack *stack, const cs_outline *outline, int64_t layers) {
    int64_t surplus = stack->layers - layers;
    return stack->layers == stack->end && surplus >= 0 &&
           surplus <= CS_MAX(outline->prediction_layers, stack->predictions);
}

static cs_status check_depth(const cs_catalog *catalog, const cs_outline *outline,
                             const cs_depth *depth, const char *path) {
    layer_stack stack, deepest = {0};
    bool has_stacks = false, is_text = cs_starts_with(depth->key, "text_config.");
    for (size_t index = 0; next_stack(&stack, &index, catalog);) {
        bool is_usual = cs_is_among(cs_leaf_name(stack.name.text),
                                    CS_WORDS("layers", "layer", "h", "blocks", "block"));
        has_stacks |= is_usual;
        if (!strstr(stack.name.text, depth->part) || (is_text && strstr(stack.name.text, "vis")))
            continue;
        if (has_depth(&stack, outline, depth->layers))
            return CS_OK;
        if (is_usual && stack.end > deepest.end)
            deepest = stack;
    }
    /* Layers under other names may be shared, as ALBERT's are, so their count tells nothing. */
    if (!has_stacks || (deepest.layers == 0 && depth->optional))
        return CS_OK;
    cs_label found =
        deepest.layers == 0
            ? cs_label_printf("there is no %s", depth->part)
            : cs_label_printf("%s has %" PRId64 "%s", deepest.name.text, deepest.layers,
                              deepest.layers < deepest.end ? ", with gaps" : "");
    return cs_fail(CS_DAMAGED, "%s: %s in config.json calls for %" PRId64 " layers, but %s", path,
                   depth->key, depth->layers, found.text);
}

/* ---- Width and vocabulary ---- */

static bool is_embedding(const cs_tensor *tensor) {
    return tensor->shape.ndim == 2 &&
           cs_ends_with_any(tensor->name, CS_WORDS("embed_tokens.weight", "word_embeddings.weight",
                                                   "wte.weight", "shared.weight"));
}

/* The tensors of at least `ndim` dimensions, one of which is from `least` to `most` long. */
static size_t count_sized(const cs_catalog *catalog, int ndim, int64_t least, int64_t most) {
    size_t count = 0;
    for (size_t i = 0; i < catalog->count; i++) {
        const cs_shape *shape = &catalog->tensors[i].shape;
        bool fits = false;
        for (int d = 0; shape->ndim >= ndim && d < shape->ndim; d++)
            fits |= shape->dims[d] >= least && shape->dims[d] <= most;
        count += fits;
    }
    return count;
}

bool cs_outline_confirms_embedding(const cs_catalog *catalog, const cs_outline *outline) {
    for (size_t i = 0; i < catalog->count; i++)
        if (is_embedding(&catalog->tensors[i]) &&
            catalog->tensors[i].shape.dims[0] == outline->vocab)
            return true;
    return false;
}

static cs_status check_vocabulary(const cs_catalog *catalog, const cs_outline *outline,
                                  bool quantized, const char *path) {
    const cs_tensor *embedding = NULL;
    for (size_t i = 0; i < catalog->count && !embedding; i++)
        if (is_embedding(&catalog->tensors[i]))
            embedding = &catalog->tensors[i];
    int64_t vocab = outline->vocab;
    /* Custom code often pads the vocabulary by a rule of its own. */
    int64_t padded = outline->has_custom_code ? 2 * vocab : vocab;
    bool is_absent = vocab > 0 && count_sized(catalog, 2, vocab, padded) == 0;
    if (is_absent && embedding)
        return cs_fail(CS_DAMAGED,
                       "%s: %s has the shape %s, but vocab_size in config.json is %" PRId64, path,
                       embedding->name, cs_shape_label(&embedding->shape).text, vocab);
    if (is_absent && is_causal(outline))
        return cs_fail(CS_DAMAGED, "%s: there is no embedding for config.json's %" PRId64 " tokens",
                       path, vocab);
    if (vocab > 0 && outline->has_own_head && !quantized && catalog->ties.keys.count == 0 &&
        count_sized(catalog, 2, vocab, padded) < 2)
        return cs_fail(CS_DAMAGED,
                       "%s: the embedding or the head is missing; config.json does not tie them",
                       path);
    return CS_OK;
}

static cs_status check_width(const cs_catalog *catalog, int64_t hidden, const char *path) {
    if (hidden == 0 || count_sized(catalog, 1, hidden, hidden) > 0)
        return CS_OK;
    return cs_fail(CS_DAMAGED, "%s: no tensor has config.json's hidden size of %" PRId64, path,
                   hidden);
}

cs_status cs_outline_check(const cs_catalog *catalog, const cs_outline *outline, bool quantized,
                           const char *path, cs_problems *problems) {
    /* In these, the key does not count the layers of a stack, or the rows of the embedding. */
    const char *type = outline->model_type;
    bool has_odd_depth =
        cs_starts_with_any(type, CS_WORDS("align", "efficientnet", "fastspeech2", "hrm_text"));
    bool has_odd_vocabulary =
        cs_starts_with_any(type, CS_WORDS("cpmant", "kyutai", "mllama", "moshi", "musicgen"));
    for (int i = 0; i < outline->depth_count && !has_odd_depth; i++)
        CS_TRY(cs_tolerate(problems, check_depth(catalog, outline, &outline->depths[i], path)));
    if (outline->depth_count > 0 || outline->vocab > 0)
        CS_TRY(cs_tolerate(problems, check_width(catalog, outline->hidden, path)));
    if (has_odd_vocabulary)
        return CS_OK;
    return cs_tolerate(problems, check_vocabulary(catalog, outline, quantized, path));
}
