/* Writing an archive: one HDF5 file, which when sealed takes in the side files of its folder. */
#ifndef CS_FORMATS_HDF5_ARCHIVE_H
#define CS_FORMATS_HDF5_ARCHIVE_H

#include "tensor/store.h"

/* The caller frees `*store` even after a failure. */
cs_status cs_archive_create(cs_store **store, const cs_catalog *catalog, const char *folder);
/* Fails if this build cannot. */
cs_status cs_archive_check(void);

#endif
