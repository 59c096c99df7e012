/* The writer of CS_AS_DCP. */
#ifndef CS_FORMATS_DCP_STATE_DICT_H
#define CS_FORMATS_DCP_STATE_DICT_H

#include "interface/format.h"

cs_status cs_dcp_check(const cs_output *output);
cs_status cs_dcp_create(cs_store **store, const cs_output *output, const char *folder);

#endif
