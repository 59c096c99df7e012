/* Which form of data a file holds. */
#ifndef CS_DATA_FORM_H
#define CS_DATA_FORM_H

#include "storage/file.h"

typedef enum { CS_DATA_BIN, CS_DATA_NPY, CS_DATA_TXT, CS_DATA_JSONL } cs_data_form;

/* Opens the file, unless it is empty or its name or first bytes show that it is not data. */
cs_status cs_data_identify(cs_file *file, cs_data_form *form, const char *path);

#endif
