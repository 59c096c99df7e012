/* Shared by the module's files. */
#ifndef CS_FORMATS_HDF5_MODULE_H
#define CS_FORMATS_HDF5_MODULE_H

#include "hdf5/library.h"

#include <hdf5.h>

struct cs_hdf5_file {
    hid_t id;
    cs_error_fn *set_error;
    bool is_written;
    hid_t types[CS_DTYPE_COUNT]; /* negative for a dtype that HDF5 cannot describe */
    hid_t access;                /* for opening objects: the chunk cache, and no external links */
    hid_t naming;                /* for new links: UTF-8 */
    /* The dataset that was read last stays open, and with it its cache. */
    hid_t recent;
    char *recent_path;
};

/* Starts each function of cs_hdf5_library. The lock is released when the function returns. */
#define H5_HOLD_LOCK() __attribute__((cleanup(h5_unlock), unused)) bool held = h5_lock()
bool h5_lock(void);
void h5_unlock(const bool *held);

#define h5_fail(file, status, ...) ((file)->set_error(__VA_ARGS__), (status))
/* Fails with the library's own account of the call just made. The next call would erase it. */
cs_status h5_explain(const cs_hdf5_file *file, const char *path);
/* Closes an identifier of any kind, unless it is negative. */
void h5_release(const hid_t *id);
#define H5_SCOPED __attribute__((cleanup(h5_release))) hid_t /* see CS_SCOPED */

/* The table's `walk` and `read`. */
cs_status h5_walk(cs_hdf5_file *file, const cs_hdf5_visitor *visitor);
cs_status h5_read(void *to, cs_hdf5_file *file, const char *path, cs_dtype dtype,
                  const cs_box *box);

#endif
