/* The table of formats, through which the library reads and writes all of them. */
#ifndef CS_FORMATS_H
#define CS_FORMATS_H

#include "hdf5/archive.h"
#include "interface/format.h"

/* Detects the format by content, and reads its headers. `contents` starts initialised, and the
 * caller frees it even after a failure. */
cs_status cs_format_open(cs_contents *contents, const char *path, const cs_reading *reading);

/* Creates, in `folder`, the files of `ranks` with room for their values: a sharded checkpoint or a
 * Hugging Face folder, as the catalog says. The caller frees `*store` even after a failure. */
cs_status cs_format_create(cs_store **store, const cs_catalog *catalog, const char *folder,
                           cs_ranks ranks);

/* Reads only the manifest of a sharded checkpoint. The caller frees `catalog`, which starts
 * initialised, even after a failure. */
cs_status cs_format_read_manifest(cs_catalog *catalog, const char *folder);

/* Whether a file of this name holds or describes weights, in any format, read here or not. */
bool cs_format_claims(const char *name);

#endif
