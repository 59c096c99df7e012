/* The module's entry points, each of which holds the lock. */
#include "module.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void enter(void) {
    pthread_mutex_lock(&lock);
    H5dont_atexit(); /* its clean-up prints, or crashes, after some failures */
    H5Eset_auto2(H5E_DEFAULT, NULL, NULL); /* each thread has its own setting */
    H5PLset_loading_state(0);
}

static cs_status leave(cs_status status) {
    H5Eclear2(H5E_DEFAULT); /* a thread that ends would leak its errors */
    pthread_mutex_unlock(&lock);
    return status;
}

#define LOCKED(call) (enter(), leave(call))

static cs_status open_file(cs_hdf5_file **file, const char *path, cs_hdf5_mode mode, size_t cache,
                           cs_error_fn *set_error) {
    return LOCKED(h5_open(file, path, mode, cache, set_error));
}

static void close_file(cs_hdf5_file *file) {
    enter();
    h5_close(file);
    leave(CS_OK);
}

static cs_status walk(cs_hdf5_file *file, const cs_hdf5_visitor *visitor) {
    return LOCKED(h5_walk(file, visitor));
}

static bool has_attribute(cs_hdf5_file *file, const char *name) {
    enter();
    bool has = H5Aexists(file->id, name) > 0;
    leave(CS_OK);
    return has;
}

static cs_status read_box(void *to, cs_hdf5_file *file, const char *path, cs_dtype dtype,
                          const cs_box *box) {
    return LOCKED(h5_read(to, file, path, dtype, box));
}

static cs_status add_group(cs_hdf5_file *file, const char *path) {
    return LOCKED(h5_add_group(file, path));
}

static cs_status add_dataset(cs_hdf5_file *file, const char *path, cs_hdf5_dataset *dataset,
                             const char *label) {
    return LOCKED(h5_add_dataset(file, path, dataset, label));
}

static cs_status add_link(cs_hdf5_file *file, const char *path, const char *target) {
    return LOCKED(h5_add_link(file, path, target));
}

static cs_status put_bytes(cs_hdf5_file *file, const char *path, uint64_t size, uint64_t offset,
                           const void *data, size_t length) {
    return LOCKED(h5_put_bytes(file, path, size, offset, data, length));
}

static cs_status finish(cs_hdf5_file *file) {
    return LOCKED(h5_finish(file));
}

static void describe(char *text, size_t capacity) {
    unsigned major = 0, minor = 0, release = 0;
    enter();
    H5get_libversion(&major, &minor, &release);
    leave(CS_OK);
    snprintf(text, capacity, "HDF5 %u.%u.%u", major, minor, release);
}

CS_MODULE_EXPORT const cs_hdf5_library cs_hdf5_module = {.open = open_file,
                                                         .close = close_file,
                                                         .walk = walk,
                                                         .has_attribute = has_attribute,
                                                         .read = read_box,
                                                         .add_group = add_group,
                                                         .add_dataset = add_dataset,
                                                         .add_link = add_link,
                                                         .put_bytes = put_bytes,
                                                         .finish = finish,
                                                         .describe = describe};
