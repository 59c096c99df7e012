/* What a config says about a model's arithmetic, beyond the sizes of its tensors. Only training
 * needs it. It holds no pointers, so it can be sent to other ranks. */
#ifndef CS_MODELS_ARCHITECTURE_H
#define CS_MODELS_ARCHITECTURE_H

#include "models/model.h"
#include "operations.h"

#define CS_MAX_TRAINED_LAYERS 1024
#define CS_NO_DROPOUT (-1.0f) /* the family has none there, so the trainer adds none */

typedef enum {
    CS_NO_ROPE,
    CS_ROPE_PLAIN,
    CS_ROPE_LINEAR,
    CS_ROPE_DYNAMIC,
    CS_ROPE_LLAMA3,
    CS_ROPE_YARN
} cs_rope_kind;

typedef struct {
    cs_rope_kind kind;
    double base, factor;
    double original_length;
    double slow_turns, fast_turns; /* in that length: the band where scaling fades out */
    double amplitude;
    bool whole_band; /* yarn: the band ends on whole dimensions */
} cs_rope;

typedef struct {
    bool rms_norm;
    bool norm_after; /* each residual sum, rather than before each branch */
    bool lacks_final_norm;
    float norm_epsilon;
    cs_nonlinearity nonlinearity;
    bool inputs_first;       /* the layers' weights are stored as [input, output] */
    int64_t padding_id;      /* its embedding gets no gradient; or -1 */
    int64_t length;          /* the longest sequence that the model was made for */
    int64_t position_offset; /* the row of position 0 in a table of positions */
    cs_rope rope;
    bool scale_by_head_size, scale_by_layer;
    int64_t window;
    bool windowed[CS_MAX_TRAINED_LAYERS];
    float embedding_dropout, attention_dropout, residual_dropout;
} cs_architecture;

/* Refuses, by name, a family or an option that training does not implement. */
cs_status cs_architecture_read(cs_architecture *architecture, const cs_model *model,
                               const char *config_path);
/* Fills `turns` as cs_rotation takes it. */
void cs_rope_fill(float *turns, const cs_rope *rope, int64_t length, int64_t head_size);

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
/* Unless `implemented`, refuses the key's value. */
void cs_setting_require(cs_settings settings, const char *key, bool implemented);
cs_rope cs_setting_rope(cs_settings settings, int64_t length);

#endif
