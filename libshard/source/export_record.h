/* An output in another trainer's format looks like that trainer's own, which {overwrite} never
 * replaces. So it carries a record of its files and their sizes. */
#ifndef CS_SOURCE_EXPORT_RECORD_H
#define CS_SOURCE_EXPORT_RECORD_H

#include "tensor/store.h"

#define CS_EXPORT_RECORD "coloshard-files.json"

/* Records the files of a store that is being written to `folder`. */
cs_status cs_export_record_write(const cs_store *output, const char *folder);
/* Adds the recorded files, and the record, to the sorted list `names`; nothing if the folder has no
 * record. Fails if one of them has been replaced, as it is when a trainer saves there. */
cs_status cs_export_record_list(cs_names *names, const char *folder);

#endif
