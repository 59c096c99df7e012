/* The writer of CS_AS_MEGATRON. */
#ifndef CS_FORMATS_MEGATRON_WRITE_H
#define CS_FORMATS_MEGATRON_WRITE_H

#include "interface/format.h"

cs_status cs_megatron_check(const cs_output *output);
cs_status cs_megatron_create(cs_store **store, const cs_output *output, const char *folder);

#endif
