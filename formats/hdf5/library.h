/* What the HDF5 module offers. Any thread may call it: calls take turns under one lock.
 * Messages name the object within the file; the caller adds the file. */
#ifndef CS_FORMATS_HDF5_LIBRARY_H
#define CS_FORMATS_HDF5_LIBRARY_H

#include "base/module.h"

#define CS_HDF5_SYMBOL "cs_hdf5_module"

/* Byte strings are stored in checksummed chunks of at most this size. */
#define CS_HDF5_BYTES_CHUNK ((size_t)1 << 20)

typedef struct cs_hdf5_file cs_hdf5_file;
typedef enum { CS_HDF5_READ, CS_HDF5_CREATE, CS_HDF5_EXTEND } cs_hdf5_mode;

typedef struct {
    cs_dtype dtype;
    cs_shape shape;
    bool is_plain; /* its values lie at `offset` in the file, row-major and little-endian */
    uint64_t offset;
    int64_t chunk[CS_MAX_DIMS]; /* zeros unless it is chunked */
    bool is_filtered;           /* so each chunk is decoded whole */
} cs_hdf5_dataset;

/* Paths have no leading slash. Neither function may call the library. */
typedef struct {
    cs_status (*dataset)(void *user, const char *path, const cs_hdf5_dataset *dataset);
    void (*left_out)(void *user, const char *path, const char *reason);
    void *user;
} cs_hdf5_visitor;

typedef struct {
    /* `cache` is the memory for decoded chunks. Close `*file` even after a failure. */
    cs_status (*open)(cs_hdf5_file **file, const char *path, cs_hdf5_mode mode, size_t cache,
                      cs_error_fn *set_error);
    /* Takes NULL. It reports nothing, so `finish` a written file first. */
    void (*close)(cs_hdf5_file *file);

    /* Visits each dataset under each of its names. Refuses whatever refers to another file. */
    cs_status (*walk)(cs_hdf5_file *file, const cs_hdf5_visitor *visitor);
    bool (*has_attribute)(cs_hdf5_file *file, const char *name);
    /* A box of a dataset that `walk` has visited, row-major and little-endian. */
    cs_status (*read)(void *to, cs_hdf5_file *file, const char *path, cs_dtype dtype,
                      const cs_box *box);

    cs_status (*add_group)(cs_hdf5_file *file, const char *path);
    /* Makes room for a plain dataset and sets its offset, but writes no values. `label` becomes
     * its attribute "dtype". */
    cs_status (*add_dataset)(cs_hdf5_file *file, const char *path, cs_hdf5_dataset *dataset,
                             const char *label);
    cs_status (*add_link)(cs_hdf5_file *file, const char *path, const char *target);
    /* Writes one chunk of a string of `size` bytes. The first creates it and sets the length. */
    cs_status (*put_bytes)(cs_hdf5_file *file, const char *path, uint64_t size, uint64_t offset,
                           const void *data, size_t length);
    /* Writes out the structure. Only `close` may follow. */
    cs_status (*finish)(cs_hdf5_file *file);

    /* Writes the loaded library's name and version. */
    void (*describe)(char *text, size_t capacity);
} cs_hdf5_library;

#endif
