/* Adam's settings as the user gives them, for a trainer that takes them from the checkpoint. */
#ifndef CS_FORMATS_TORCH_ADAM_OVERRIDE_H
#define CS_FORMATS_TORCH_ADAM_OVERRIDE_H

#include "tensor/catalog.h"

/* Puts those that are `given`, as in cs_write_options, in the place of the source's. */
cs_status cs_adam_override(cs_adam_settings *settings, cs_strings given);

#endif
