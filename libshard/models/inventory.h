/* The parameters that a config calls for. */
#ifndef CS_MODELS_INVENTORY_H
#define CS_MODELS_INVENTORY_H

#include "models/model.h"

/* Fills an empty catalog with them, under the names that transformers gives them. */
cs_status cs_inventory_fill(cs_catalog *catalog, const cs_model *model);
/* Reports each that the catalog lacks or has in another shape, under whatever prefix it has, and
 * the first tensor of a layer for which the model has no place. */
cs_status cs_inventory_check(const cs_catalog *catalog, const cs_model *model, const char *path,
                             cs_problems *problems);

/* Whether the weight `name` comes with tensors besides itself and a bias, as it does in every
 * scheme of quantization. The weight itself may be absent. */
bool cs_inventory_is_encoded(const cs_catalog *catalog, const char *name);

/* What a checkpoint puts before the family's names. */
typedef struct {
    cs_label name;
    bool is_loadable; /* by transformers: it is the family's prefix, or the bare model's */
    cs_label rival;   /* the prefix of a second model, if neither is loadable; else "" */
} cs_prefix;

cs_prefix cs_inventory_prefix(const cs_catalog *catalog, const cs_model *model);
/* What is left of the family's prefix in a model that was saved without a head. */
const char *cs_inventory_bare_prefix(const cs_model *model);

/* The rule for the weight of CS_TOKENS or CS_HEAD. */
const cs_rule *cs_inventory_rule(const cs_model *model, cs_slot slot);
/* The name of that weight: the catalog's own, or else the name that it would have there. */
cs_label cs_inventory_name(const cs_catalog *catalog, const cs_model *model, cs_slot slot);

/* As cs_rule_match, but with no rule unless the model computes with that tensor. A head counts even
 * if the config ties it. */
cs_name_match cs_inventory_match(const cs_model *model, const char *name);

#endif
