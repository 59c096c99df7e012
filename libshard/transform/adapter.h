/* A PEFT LoRA adapter, as changes to the tensors of one base model. */
#ifndef CS_TRANSFORM_ADAPTER_H
#define CS_TRANSFORM_ADAPTER_H

#include "base/json_read.h"
#include "source/peft.h"
#include "tensor/view.h"

#define CS_MAX_LORA_RANK 4096

/* A number that depends on the module's name. */
typedef struct {
    double usual;
    struct cs_lora_exception *exceptions;
    size_t count;
} cs_lora_setting;

/* PEFT's adapter_config.json. */
typedef struct {
    cs_lora_setting rank, alpha;
    bool is_rank_stabilized, fan_in_fan_out, keeps_ties;
    cJSON *json; /* the whole file */
} cs_lora_config;

/* Refuses whatever is not plain LoRA. Free `config` even after a failure. */
cs_status cs_lora_config_read(cs_lora_config *config, const char *path);
void cs_lora_config_free(cs_lora_config *config);
cs_status cs_lora_setting_for(double *value, const cs_lora_setting *setting, const char *module);
/* Whether PEFT would put LoRA on a module of this name. */
cs_status cs_lora_targets(bool *is_target, const cs_lora_config *config, const char *module);
/* Likewise for a parameter, by target_parameters. */
bool cs_lora_targets_parameter(const cs_lora_config *config, const char *parameter);

/* A tensor becomes (its replacement, or else itself) + scale * B A. */
typedef struct {
    const char *name; /* in the base: a tensor's own, or an alias that then gets its own tensor */
    bool is_alias;
    size_t base;                          /* the tensor that the name stands for */
    const cs_tensor *replacement, *a, *b; /* the adapter's, or NULL */
    char *module;                         /* PEFT's name for what `a` and `b` belong to */
    bool wraps_replacement; /* it is the weight under a LoRA layer, which a tied one shares */
    bool is_embedding, is_transposed;
    float scale;
    /* The tensor in memory that the adapter's are for, and where in it this one lies. */
    cs_shape in_memory;
    cs_part_place place;
} cs_change;

/* How many experts have their factors in `a` and `b`. */
static inline int64_t cs_change_experts(const cs_change *change) {
    return change->in_memory.ndim == 3 ? change->in_memory.dims[0] : 1;
}

static inline bool cs_is_changed(const cs_change *change) {
    return change->replacement || change->a;
}

typedef struct {
    cs_checkpoint *checkpoint;
    cs_store *store; /* the checkpoint's, but with a stack's B as [experts, outputs, rank] */
    cs_path config_path;
    cs_lora_config config;
    cs_side_files side_files; /* those in its folder */
    const cs_checkpoint *base;
    const cs_catalog *catalog; /* the base's, once it is dequantized */
    cs_model in_memory;        /* the base's model in that form, if it has a family */
    bool may_hide_tie;         /* the base has no rules, and its config does not rule a tie out */
    cs_change *changes; /* one for each of the base's tensors, then one for each of its aliases */
    size_t change_count;
    bool unties; /* the embedding and the head no longer agree */
} cs_adapter;

/* Reads headers only. Free `*adapter` even after a failure. `base` must outlive it. */
cs_status cs_adapter_open(cs_adapter **adapter, const char *source, const cs_checkpoint *base);
/* Likewise for the adapter that a trainer's checkpoint holds. */
cs_status cs_adapter_open_inside(cs_adapter **adapter, const cs_checkpoint *whole,
                                 const cs_checkpoint *base);
/* Lists the changes to these tensors of the base, which must outlive it too. */
cs_status cs_adapter_match(cs_adapter *self, const cs_catalog *catalog);
void cs_adapter_free(cs_adapter *adapter);
/* The change of a tensor or an alias of the base; NULL if it has neither of that name. */
cs_change *cs_adapter_find(const cs_adapter *adapter, const char *name);
/* Whether the adapter changes either name of that tie of the base. */
bool cs_adapter_unties(const cs_adapter *adapter, size_t tie);

/* ---- The steps of cs_adapter_match, in adapter_match.c and adapter_stacks.c ---- */

/* Puts one of the adapter's tensors in the changes that it is for. */
cs_status cs_adapter_take(cs_adapter *adapter, const char *key, const cs_tensor *tensor);
/* Whether each matrix of the stack in memory gets the transpose of B A. */
cs_status cs_stack_is_transposed(bool *is_transposed, const cs_adapter *adapter,
                                 const cs_change *change);
/* Fails if the base has experts that the config targets, and the adapter has nothing for. */
cs_status cs_stacks_check_coverage(const cs_adapter *adapter);
/* Wraps `store`, so that each expert's B lies in one piece. */
cs_status cs_stacks_separate_factors(cs_adapter *adapter);

#endif
