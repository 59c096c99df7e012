/* What a config says about a model's arithmetic, beyond the sizes of its tensors. Only training
 * needs it. It holds no pointers, so it can be sent to other ranks. */
#ifndef CS_MODELS_ARCHITECTURE_H
#define CS_MODELS_ARCHITECTURE_H

#include "models/model.h"
#include "operations.h"

#define CS_MAX_TRAINED_LAYERS 1024
#define CS_MAX_ROPE_FACTORS 256
#define CS_NO_DROPOUT (-1.0f) /* the family has none there, so the trainer adds none */

typedef enum {
    CS_NO_ROPE,
    CS_ROPE_PLAIN,
    CS_ROPE_LINEAR,
    CS_ROPE_DYNAMIC,
    CS_ROPE_LLAMA3,
    CS_ROPE_YARN,
    CS_ROPE_LONG
} cs_rope_kind;

typedef struct {
    cs_rope_kind kind;
    int64_t width; /* how many of a head's values it turns, from the first on */
    double base, factor;
    double original_length;
    double slow_turns, fast_turns; /* in that length: the band where scaling fades out */
    double amplitude;
    bool whole_band; /* yarn: the band ends on whole dimensions */
    /* longrope: what divides each pair's frequency, up to the original length and beyond it */
    float short_factors[CS_MAX_ROPE_FACTORS], long_factors[CS_MAX_ROPE_FACTORS];
} cs_rope;

/* Where a layer has its norms, for each branch f beside the residual stream x. */
typedef enum {
    CS_NORM_INPUT,  /* x + f(norm(x)) */
    CS_NORM_OUTPUT, /* x + norm(f(x)) */
    CS_NORM_BOTH,   /* x + norm(f(norm(x))) */
    CS_NORM_SUM     /* norm(x + f(x)) */
} cs_norm_place;

typedef struct {
    bool rms_norm;
    cs_norm_place norm_place;
    bool norms_all_heads; /* the norms of queries and keys are over all heads at once */
    bool lacks_final_norm;
    float norm_epsilon;
    float norm_offset;      /* added to the norms' weights */
    bool parallel_branches; /* the MLP reads the layer's input, as attention does */
    bool interleaves_heads; /* fused QKV has all three of one head, and then of the next */
    cs_nonlinearity nonlinearity;
    bool inputs_first;       /* the layers' weights are stored as [input, output] */
    int64_t padding_id;      /* its embedding gets no gradient; or -1 */
    int64_t length;          /* the longest sequence that the model was made for */
    int64_t position_offset; /* the row of position 0 in a table of positions */
    cs_rope rope;
    cs_rope windowed_rope; /* CS_NO_ROPE unless the windowed layers have their own */
    bool lacks_rope[CS_MAX_TRAINED_LAYERS];
    double score_scale;
    bool scale_by_layer;
    float embedding_scale, branch_scale, logit_scale;
    float score_cap, logit_cap; /* soft caps; 0 for none */
    int64_t window;
    bool windowed[CS_MAX_TRAINED_LAYERS];
    float embedding_dropout, attention_dropout, residual_dropout;
} cs_architecture;

/* Refuses, by name, a family or an option that training does not implement. */
cs_status cs_architecture_read(cs_architecture *architecture, const cs_model *model,
                               const char *config_path);
/* Whether sequences of up to `length` tokens differ in their frequencies. */
bool cs_rope_varies_within(const cs_rope *rope, int64_t length);
/* Fills `turns` as cs_rotation takes it, for a sequence of `length` tokens. */
void cs_rope_fill(float *turns, const cs_rope *rope, int64_t length);

/* ---- For the families ---- */

/* A config object being read. The first failure stays in `*status`, with its message. */
typedef struct {
    const cJSON *object;
    cs_status *status;
} cs_settings;

typedef struct {
    const char *model_type;
    void (*read)(cs_architecture *architecture, const cs_model *model, cs_settings settings);
} cs_trainable;

/* The families that can be trained (trainable.c), and then a NULL model_type. */
extern const cs_trainable cs_trainables[];

/* Each gives `fallback` where the key is absent or null. */
double cs_setting_real(cs_settings settings, const char *key, double fallback, double least);
float cs_setting_rate(cs_settings settings, const char *key, double fallback);
bool cs_setting_flag(cs_settings settings, const char *key, bool fallback);
cs_nonlinearity cs_setting_nonlinearity(cs_settings settings, const char *key,
                                        const char *fallback);
/* For a key whose null means none, as `none`. */
int64_t cs_setting_optional(cs_settings settings, const char *key, int64_t fallback, int64_t none);
/* For a family with a padding row. -1 for none. */
int64_t cs_setting_padding_id(cs_settings settings, const cs_model *model);
/* Unless `holds`, refuses the key's value as senseless. `fault` goes on from the value. */
void cs_setting_expect(cs_settings settings, const char *key, bool holds, const char *fault);
/* Unless `implemented`, refuses the key's value. */
void cs_setting_require(cs_settings settings, const char *key, bool implemented);

/* What a family's config means where its RoPE settings are silent. */
typedef struct {
    const char *base_key; /* outside those settings */
    double base;
    const char *share_key; /* likewise, for the share of a head that turns; NULL if all must */
    double share;
    double original_length; /* if not 0, the one inside the settings does not count */
    bool has_longrope_aliases;
} cs_rope_defaults;

/* Both need the architecture's length. The second is for a RoPE for each kind of layer, and takes
 * the defaults of the full and of the windowed ones. */
void cs_setting_rope(cs_architecture *architecture, const cs_model *model, cs_settings settings,
                     cs_rope_defaults defaults);
void cs_setting_two_ropes(cs_architecture *architecture, const cs_model *model,
                          cs_settings settings, cs_rope_defaults full, cs_rope_defaults windowed);

#endif
