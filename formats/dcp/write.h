/* Writes a Distributed Checkpoint whose entries the caller chooses.
 *
 * An entry is known by its `keys`, the path to it in the nested state dict, such as
 * CS_WORDS("optimizer", "state", name, "exp_avg"). Joined by dots, they are its name. A key that is
 * all digits is an index into a list. */
#ifndef CS_FORMATS_DCP_WRITE_H
#define CS_FORMATS_DCP_WRITE_H

#include "torch/save.h"

/* Starts zeroed, and may be freed at any time. */
typedef struct {
    cs_saver *saver;    /* takes any other files, once cs_dcp_end has been called */
    cs_label subfolder; /* "" or "NAME/" */
    const cs_catalog *catalog;
    /* The loader reads a whole chunk for any part of it, so they are small. The caller may lower
     * this, and ask that no chunk have two indices of the first `stacked_dims` dimensions. */
    uint64_t chunk_size;
    int stacked_dims;
    size_t file_count;
    struct cs_dcp_entry *entries;
    struct cs_dcp_chunk *chunks;
    size_t entry_count, chunk_count;
} cs_dcp_writer;

/* Makes `*store`, which the caller frees even after a failure. `subfolder` may be NULL. */
cs_status cs_dcp_begin(cs_dcp_writer *dcp, cs_store **store, const cs_catalog *catalog,
                       const char *subfolder);
cs_status cs_dcp_add_tensor(cs_dcp_writer *dcp, const char *const *keys, size_t index,
                            cs_role role);
/* A second name for the last entry, which shares its bytes, as a tied weight may. */
cs_status cs_dcp_add_alias(cs_dcp_writer *dcp, const char *const *keys);
/* As cs_saver_put_values. */
cs_status cs_dcp_add_values(cs_dcp_writer *dcp, const char *const *keys, cs_dtype dtype,
                            const cs_shape *shape, const void *values);
/* An entry of bytes, which is any other Python value: put one in `*pickler`, or through the saver,
 * and then end it. */
cs_status cs_dcp_begin_object(cs_pickler **pickler, cs_dcp_writer *dcp, const char *const *keys);
cs_status cs_dcp_end_object(cs_dcp_writer *dcp);
cs_status cs_dcp_add_int(cs_dcp_writer *dcp, const char *const *keys, int64_t value);
cs_status cs_dcp_add_real(cs_dcp_writer *dcp, const char *const *keys, double value);
cs_status cs_dcp_add_bool(cs_dcp_writer *dcp, const char *const *keys, bool value);
/* Adds .metadata. The caller then adds its other files, and calls cs_saver_open. */
cs_status cs_dcp_end(cs_dcp_writer *dcp);
void cs_dcp_writer_free(cs_dcp_writer *dcp);

#endif
