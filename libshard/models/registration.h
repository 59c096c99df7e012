/* The order in which transformers' models register their parameters, and so list them for an
 * optimizer. Files do not keep it, and it is known only for some families. */
#ifndef CS_MODELS_REGISTRATION_H
#define CS_MODELS_REGISTRATION_H

#include "models/model.h"

/* How many orders are known for the model. There are several where releases differ. */
size_t cs_registration_count(const cs_model *model);
/* Fills an empty catalog with the model's tensors, in order number `which`. It is left unsorted,
 * and is left empty if the model has a module for which that order has no place. */
cs_status cs_registration_fill(cs_catalog *catalog, const cs_model *model, size_t which);

#endif
