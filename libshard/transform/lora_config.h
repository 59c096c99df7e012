/* PEFT's adapter_config.json. */
#ifndef CS_TRANSFORM_LORA_CONFIG_H
#define CS_TRANSFORM_LORA_CONFIG_H

#include "base/json_read.h"

#define CS_LORA_CONFIG_NAME "adapter_config.json"
#define CS_MAX_LORA_RANK 4096

/* A number that depends on the module's name. */
typedef struct {
    double usual;
    struct cs_lora_exception *exceptions;
    size_t count;
} cs_lora_setting;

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

#endif
