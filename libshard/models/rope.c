/* Rotary position embeddings: their settings in either spelling, and their angles. */
#include "models/architecture.h"

#include "base/memory.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#define TINY 1e-9

static cs_rope_kind read_kind(cs_settings rope, bool has_longrope_aliases) {
    static const char *const names[] = {
        [CS_ROPE_PLAIN] = "default", [CS_ROPE_LINEAR] = "linear", [CS_ROPE_DYNAMIC] = "dynamic",
        [CS_ROPE_LLAMA3] = "llama3", [CS_ROPE_YARN] = "yarn",     [CS_ROPE_LONG] = "longrope"};
    const char *key = cs_json_get(rope.object, "rope_type") ? "rope_type" : "type";
    const cJSON *item = cs_json_get(rope.object, key);
    const char *name = item ? cs_json_string(item) : "default";
    if (has_longrope_aliases && name && (strcmp(name, "su") == 0 || strcmp(name, "yarn") == 0))
        return CS_ROPE_LONG;
    for (cs_rope_kind kind = CS_ROPE_PLAIN; name && kind < CS_LENGTH(names); kind++)
        if (strcmp(name, names[kind]) == 0)
            return kind;
    cs_setting_require(rope, key, false);
    return CS_ROPE_PLAIN;
}

static double yarn_amplitude(double factor, double strength) {
    return factor <= 1 ? 1 : 0.1 * strength * log(factor) + 1;
}

static void read_yarn(cs_rope *rope, cs_settings settings, int64_t length) {
    rope->factor =
        cs_setting_real(settings, "factor", (double)length / rope->original_length, TINY);
    rope->slow_turns = cs_setting_real(settings, "beta_slow", 1, TINY);
    rope->fast_turns = cs_setting_real(settings, "beta_fast", 32, TINY);
    rope->whole_band = cs_setting_flag(settings, "truncate", true);
    double above = cs_setting_real(settings, "mscale", 0, 0);
    double below = cs_setting_real(settings, "mscale_all_dim", 0, 0);
    double amplitude = above > 0 && below > 0 ? yarn_amplitude(rope->factor, above) /
                                                    yarn_amplitude(rope->factor, below)
                                              : yarn_amplitude(rope->factor, 1);
    rope->amplitude = cs_setting_real(settings, "attention_factor", amplitude, 0);
}

static void read_factors(float *factors, cs_settings settings, const char *key, int64_t count) {
    const cJSON *list = cs_json_get(settings.object, key);
    bool fits =
        cJSON_IsArray(list) && cJSON_GetArraySize(list) == count && count <= CS_MAX_ROPE_FACTORS;
    for (const cJSON *item = fits ? list->child : NULL; item; item = item->next) {
        fits &= cJSON_IsNumber(item) && item->valuedouble >= TINY && item->valuedouble <= 1 / TINY;
        *factors++ = fits ? (float)item->valuedouble : 1;
    }
    cs_setting_expect(settings, key, fits,
                      cs_label_printf("is not %" PRId64 " positive numbers", count).text);
}

static void read_longrope(cs_rope *rope, cs_settings settings, int64_t length) {
    read_factors(rope->short_factors, settings, "short_factor", rope->width / 2);
    read_factors(rope->long_factors, settings, "long_factor", rope->width / 2);
    rope->factor =
        cs_setting_real(settings, "factor", (double)length / rope->original_length, TINY);
    double amplitude =
        rope->factor <= 1 ? 1 : sqrt(1 + log(rope->factor) / log(rope->original_length));
    rope->amplitude = cs_setting_real(settings, "attention_factor", amplitude, 0);
}

/* A config, and the object in it that has one RoPE's settings, if any does. */
typedef struct {
    cs_settings outer, inner;
    cs_rope_defaults defaults;
} rope_source;

static int64_t read_width(const rope_source *from, int64_t head_size) {
    const char *key = "partial_rotary_factor", *outer_key = from->defaults.share_key;
    if (!outer_key) {
        cs_setting_require(from->outer, key, cs_setting_real(from->outer, key, 1, 0) == 1);
        cs_setting_require(from->inner, key, cs_setting_real(from->inner, key, 1, 0) == 1);
        cs_setting_require(from->outer, "head_dim", head_size % 2 == 0);
        return head_size;
    }
    double share = cs_setting_real(from->outer, outer_key, from->defaults.share, 0);
    share = cs_setting_real(from->inner, key, share, 0);
    int64_t width = (int64_t)((double)head_size * fmin(share, 1));
    bool is_inner = cs_json_get(from->inner.object, key);
    cs_setting_require(is_inner ? from->inner : from->outer, is_inner ? key : outer_key,
                       share <= 1 && width > 0 && width % 2 == 0);
    return width;
}

static void read_rope(cs_rope *rope, const rope_source *from, int64_t head_size, int64_t length) {
    cs_settings outer = from->outer, inner = from->inner;
    cs_rope_defaults defaults = from->defaults;
    rope->width = read_width(from, head_size);
    rope->kind = read_kind(inner, defaults.has_longrope_aliases);
    rope->amplitude = 1;
    rope->base = cs_setting_real(inner, "rope_theta",
                                 cs_setting_real(outer, defaults.base_key, defaults.base, 2), 2);
    rope->original_length = (double)length;
    if (rope->kind == CS_ROPE_LLAMA3 || rope->kind == CS_ROPE_YARN || rope->kind == CS_ROPE_LONG) {
        const char *key = "original_max_position_embeddings";
        double usual = defaults.original_length > 0
                           ? defaults.original_length
                           : cs_setting_real(inner, key, (double)length, 1);
        rope->original_length = cs_setting_real(outer, key, usual, 1);
    }
    if (rope->kind == CS_ROPE_YARN)
        read_yarn(rope, inner, length);
    else if (rope->kind == CS_ROPE_LONG)
        read_longrope(rope, inner, length);
    else if (rope->kind != CS_ROPE_PLAIN)
        rope->factor = cs_setting_real(inner, "factor", NAN, TINY);
    if (rope->kind == CS_ROPE_LLAMA3) {
        rope->slow_turns = cs_setting_real(inner, "low_freq_factor", NAN, TINY);
        rope->fast_turns = cs_setting_real(inner, "high_freq_factor", NAN, rope->slow_turns);
    }
}

/* One RoPE's settings: absent, or an object without objects in it. */
static cs_settings flat_object(cs_settings settings, const char *key) {
    const cJSON *object = cs_json_get(settings.object, key);
    bool is_flat = !object || cJSON_IsNull(object) || cJSON_IsObject(object);
    for (const cJSON *item = object ? object->child : NULL; item; item = item->next)
        is_flat &= !cJSON_IsObject(item);
    cs_setting_require(settings, key, is_flat);
    return (cs_settings){object, settings.status};
}

static bool is_set(const cJSON *item) {
    return cJSON_GetArraySize(item) > 0 || cJSON_IsString(item) || cJSON_IsNumber(item);
}

void cs_setting_rope(cs_architecture *architecture, const cs_model *model, cs_settings settings,
                     cs_rope_defaults defaults) {
    bool is_old = is_set(cs_json_get(settings.object, "rope_scaling"));
    rope_source source = {
        settings, flat_object(settings, is_old ? "rope_scaling" : "rope_parameters"), defaults};
    read_rope(&architecture->rope, &source, model->head_size, architecture->length);
}

/* In the older spelling, rope_scaling is for the layers of full attention alone. */
void cs_setting_two_ropes(cs_architecture *architecture, const cs_model *model,
                          cs_settings settings, cs_rope_defaults full, cs_rope_defaults windowed) {
    cs_settings by_kind = {cs_json_get(settings.object, "rope_parameters"), settings.status};
    bool is_old = is_set(cs_json_get(settings.object, "rope_scaling"));
    bool is_nested = cs_json_get(by_kind.object, "full_attention") ||
                     cs_json_get(by_kind.object, "sliding_attention");
    cs_setting_require(settings, "rope_parameters",
                       !is_set(by_kind.object) || (is_nested && !is_old));
    const char *original = "original_max_position_embeddings";
    cs_setting_require(settings, original, !is_set(cs_json_get(settings.object, original)));
    rope_source source = {settings,
                          is_old ? flat_object(settings, "rope_scaling")
                                 : flat_object(by_kind, "full_attention"),
                          full};
    read_rope(&architecture->rope, &source, model->head_size, architecture->length);
    source = (rope_source){settings, flat_object(by_kind, "sliding_attention"), windowed};
    read_rope(&architecture->windowed_rope, &source, model->head_size, architecture->length);
}

static double ramp(double x, double from, double to) {
    return fmin(fmax((x - from) / fmax(to - from, 0.001), 0), 1);
}

/* The pair that makes `turns` turns over the original length. */
static double pair_that_turns(const cs_rope *rope, double turns, double size) {
    return size * log(rope->original_length / (2 * M_PI * turns)) / (2 * log(rope->base));
}

/* From 0 for a pair that keeps its frequency, to 1 for one that is slowed by the whole factor. */
static double slowed_share(const cs_rope *rope, double pair, double frequency, double size) {
    if (rope->kind == CS_ROPE_LLAMA3)
        return 1 - ramp(rope->original_length * frequency / (2 * M_PI), rope->slow_turns,
                        rope->fast_turns);
    if (rope->kind != CS_ROPE_YARN)
        return rope->kind == CS_ROPE_LINEAR;
    double first = pair_that_turns(rope, rope->fast_turns, size);
    double last = pair_that_turns(rope, rope->slow_turns, size);
    return ramp(pair, fmax(rope->whole_band ? floor(first) : first, 0),
                fmin(rope->whole_band ? ceil(last) : last, size - 1));
}

bool cs_rope_varies_within(const cs_rope *rope, int64_t length) {
    return (rope->kind == CS_ROPE_DYNAMIC || rope->kind == CS_ROPE_LONG) &&
           (double)length > rope->original_length;
}

void cs_rope_fill(float *turns, const cs_rope *rope, int64_t length) {
    double size = (double)rope->width, base = rope->base;
    double stretch = (double)length / rope->original_length;
    if (rope->kind == CS_ROPE_DYNAMIC && stretch > 1)
        base *= pow(rope->factor * (stretch - 1) + 1, size / (size - 2));
    for (int64_t pair = 0; pair < rope->width / 2; pair++) {
        double frequency = pow(base, -2 * (double)pair / size);
        double slowed = slowed_share(rope, (double)pair, frequency, size);
        if (slowed > 0)
            frequency *= 1 - slowed + slowed / rope->factor;
        if (rope->kind == CS_ROPE_LONG)
            frequency /= (stretch > 1 ? rope->long_factors : rope->short_factors)[pair];
        for (int64_t position = 0; position < length; position++) {
            double angle = (float)position * (float)frequency; /* rounded as in transformers */
            float *row = turns + position * rope->width;
            row[pair] = (float)(cos(angle) * rope->amplitude);
            row[rope->width / 2 + pair] = (float)(sin(angle) * rope->amplitude);
        }
    }
}
