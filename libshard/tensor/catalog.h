/* What a checkpoint, a plan or a shard consists of, apart from the values. */
#ifndef CS_TENSOR_CATALOG_H
#define CS_TENSOR_CATALOG_H

#include "base/dtype.h"
#include "base/text.h"
#include "layout/split.h"

#include <limits.h>

typedef struct {
    char *name;
    cs_shape shape;
    bool is_buffer;
    cs_dtype dtype[CS_ROLE_COUNT];
    uint32_t fingerprint[CS_ROLE_COUNT];
    cs_split split;
    int file; /* unsharded: which of the folder's files holds it */
    /* The number by which its values are found, which stays while the catalog is sorted or renamed:
     * a format's or a view's own number for it, or in a plan or a transform, its index in the
     * input. */
    size_t origin;
    /* For values that a transform computes: the dtype that stands for their working copy, which
     * they are rounded to unless a plan asks for another. Otherwise CS_NO_DTYPE. */
    cs_dtype rounds_to;
} cs_tensor;

typedef enum { CS_UNSHARDED, CS_BY_RULES, CS_BY_STORAGE, CS_BY_FILE } cs_layout_kind;

/* Strings by key, in the order of adding. */
typedef struct {
    cs_names keys, values;
} cs_pairs;

/* Where a training run began, and its options; only the trainer gives the entries a meaning.
 * Keys and their values come in turn, each ending in a NUL. It has no pointers, so that it can be
 * copied and sent to other ranks as it is. A zeroed one is empty. */
typedef struct {
    size_t length;
    char strings[6 * PATH_MAX]; /* five paths, and much less than one more for the rest */
} cs_run_record;

/* The entry that tells one run's steps from another's. */
#define CS_RUN_ID "id"
/* The dtype of the model that the run began with, which its export gets. */
#define CS_BASE_DTYPE "base_dtype"

cs_status cs_run_record_add(cs_run_record *record, const char *key, const char *value);
/* NULL if there is no such key. */
const char *cs_run_record_get(const cs_run_record *record, const char *key);
/* The key after `key`, or the first one for NULL; NULL after the last. */
const char *cs_run_record_next(const cs_run_record *record, const char *key);

typedef enum {
    CS_PEAK_LR,
    CS_CURRENT_LR, /* where the schedule has brought it */
    CS_MIN_LR,
    CS_BETA1,
    CS_BETA2,
    CS_EPS,
    CS_WEIGHT_DECAY,
    CS_SPARES_SOME, /* 1 if some parameters do not decay */
    CS_ADAM_SETTINGS
} cs_adam_setting;

/* What a setting's value rests on. It is uncertain where, for example, the groups differ. */
typedef enum { CS_UNRECORDED, CS_UNCERTAIN, CS_RECORDED, CS_GIVEN } cs_adam_basis;

/* What another trainer's param_groups held. Starts zeroed. */
typedef struct {
    double values[CS_ADAM_SETTINGS];
    uint8_t basis[CS_ADAM_SETTINGS]; /* a cs_adam_basis for each */
} cs_adam_settings;

/* Sets one that is still unknown. */
void cs_adam_offer(cs_adam_settings *settings, cs_adam_setting setting, double value,
                   cs_adam_basis basis);

/* How far a training run had come. Another trainer's leaves `samples`, `data` and `order` at 0. */
typedef struct {
    bool present;
    int64_t step;
    int64_t updates;      /* the steps that were not skipped, which Adam and the schedule count */
    int64_t adam_lead;    /* how many more than those Adam counts, after another trainer */
    double loss_scale;    /* 0 unless the run was in fp16 */
    int64_t clean_steps;  /* since the scale last changed */
    int64_t samples;      /* the position in the data */
    uint32_t data, order; /* fingerprints: of the samples, and of the seed that shuffles them */
    int64_t global_batch; /* 0 from another trainer, as is the rate */
    double lr;
    cs_run_record run;     /* empty from another trainer, and from coloshard 0.1.0 */
    cs_adam_settings adam; /* unknown from colotrain, whose options are in `run` */
} cs_train_state;

struct cs_catalog {
    cs_tensor *tensors;
    size_t count;
    cs_pairs ties;            /* from an alias to a tensor's name */
    cs_pairs metadata;        /* the safetensors __metadata__ */
    cs_names side_files;      /* those that a sharded checkpoint is written with */
    uint32_t *side_checksums; /* one for each of those, or NULL */
    cs_mesh mesh;             /* a single rank when unsharded */
    cs_layout_kind layout;
    const char *family; /* static, or NULL */
    const char *stem;   /* static: "model" in model.safetensors */
    bool is_excerpt;    /* selected or renamed from a model, so the config no longer describes it */
    bool is_compressed;
    bool has_fingerprints;
    cs_train_state train;
};

cs_status cs_pairs_add(cs_pairs *pairs, const char *key, const char *value);
const char *cs_pairs_get(const cs_pairs *pairs, const char *key);
void cs_pairs_free(cs_pairs *pairs);

/* The float dtype that most of the parameters have; CS_NO_DTYPE if there are none to cast. */
cs_dtype cs_catalog_main_dtype(const cs_catalog *catalog);

void cs_catalog_init(cs_catalog *catalog);
void cs_catalog_free(cs_catalog *catalog);
/* Appends a copy of `like`, with its own copy of `name`. */
cs_status cs_catalog_add(cs_catalog *catalog, const char *name, const cs_tensor *like);
/* Holds a catalog from any source to base/input_limits.h. */
cs_status cs_catalog_check_limits(const cs_catalog *catalog);
cs_status cs_refuse_long_name(const char *name);
/* The name of the first tensor that matches the glob, or NULL. */
const char *cs_catalog_match(const cs_catalog *catalog, const char *glob);
void cs_catalog_remove(cs_catalog *catalog, size_t index);
/* Puts the tensors in name order, as look-ups need. Returns false if two have one name;
 * they are then at `*twice`, unless that is NULL, and the index after it. */
bool cs_catalog_sort(cs_catalog *catalog, size_t *twice);

const char *cs_layout_kind_name(cs_layout_kind kind);
uint64_t cs_tensor_bytes(const cs_tensor *tensor, cs_role role);
bool cs_catalog_has_role(const cs_catalog *catalog, cs_role role);
/* The size of these ranks' shards together. */
cs_status cs_catalog_bytes_of(uint64_t *total, const cs_catalog *catalog, cs_ranks ranks);
/* As cs_catalog_rank_bytes, with each element of tensor i taking `bits[i]`. */
void cs_catalog_weigh_ranks(uint64_t *bytes, const cs_catalog *catalog, const int *bits);

/* The stems of weight files, most preferred first, then NULL. */
extern const char *const cs_stems[];
/* The stem that `file_name` starts with; "model" for any other name. */
const char *cs_stem_of(const char *file_name);
/* Whether it is of a PEFT adapter's files, and so no model. */
bool cs_catalog_is_adapter(const cs_catalog *catalog);

#endif
