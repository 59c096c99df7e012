/* Finding a damaged side file, by the checksum that a manifest has for it, or else by its content.
 */
#ifndef CS_SOURCE_SIDE_CHECKS_H
#define CS_SOURCE_SIDE_CHECKS_H

#include "source/checkpoint.h"

/* Gives the catalog the checksums of its side files, as they have been written to `folder`. */
cs_status cs_side_files_record(cs_catalog *catalog, const char *folder);
/* Whether side file `index` of a manifest, now at `path`, differs from what was written. An older
 * manifest cannot tell. */
cs_status cs_side_file_has_changed(bool *has_changed, const cs_catalog *catalog, size_t index,
                                   const char *path);
/* Checks files of the checkpoint. With `problems`, every change is one. Without, a change to a file
 * that people edit, such as a config, is taken for an edit unless the file is plainly broken. */
cs_status cs_side_files_check(const cs_side_files *files, const cs_checkpoint *checkpoint,
                              cs_problems *problems);

#endif
