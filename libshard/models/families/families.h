/* The families with rules. docs/architecture.md tells how to add one. */
#ifndef CS_MODELS_FAMILIES_FAMILIES_H
#define CS_MODELS_FAMILIES_FAMILIES_H

#include "models/schema/family.h"

/* NULL for a model_type without rules, or for NULL. */
const cs_family *cs_family_find(const char *model_type);

/* The settings that every family starts from. */
extern const char *const cs_usual_settings[];
/* Settings for the sizes that a config leaves out; NULL if none are known. */
const char *const *cs_family_default_sizes(const cs_family *family);

#endif
