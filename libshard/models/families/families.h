/* The families with rules. docs/architecture.md tells how to add one. */
#ifndef CS_MODELS_FAMILIES_FAMILIES_H
#define CS_MODELS_FAMILIES_FAMILIES_H

#include "models/schema/family.h"

/* NULL for a model_type without rules, or for NULL. */
const cs_family *cs_family_find(const char *model_type);

/* The settings that every family starts from. */
extern const char *const cs_usual_settings[];

#endif
