/* The module's table: dtypes as h5py spells them, opening files, and adding objects to them. */
#include "module.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static hid_t sixteen_bit_float(size_t exponent_bits) {
    size_t mantissa_bits = 15 - exponent_bits;
    hid_t type = H5Tcopy(H5T_IEEE_F32LE);
    H5Tset_fields(type, 15, mantissa_bits, exponent_bits, 0, mantissa_bits);
    H5Tset_precision(type, 16);
    H5Tset_size(type, 2);
    H5Tset_ebias(type, ((size_t)1 << (exponent_bits - 1)) - 1);
    return type;
}

static hid_t boolean(void) {
    hid_t type = H5Tenum_create(H5T_STD_I8LE);
    H5Tenum_insert(type, "FALSE", &(int8_t){0});
    H5Tenum_insert(type, "TRUE", &(int8_t){1});
    return type;
}

static hid_t pair_of_floats(void) {
    hid_t type = H5Tcreate(H5T_COMPOUND, 2 * sizeof(float));
    H5Tinsert(type, "r", 0, H5T_IEEE_F32LE);
    H5Tinsert(type, "i", sizeof(float), H5T_IEEE_F32LE);
    return type;
}

/* A new little-endian type, or a negative number. */
static hid_t type_of(cs_dtype dtype) {
    const hid_t predefined[CS_DTYPE_COUNT] = {
        [CS_U8] = H5T_STD_U8LE,   [CS_I8] = H5T_STD_I8LE,   [CS_U16] = H5T_STD_U16LE,
        [CS_I16] = H5T_STD_I16LE, [CS_U32] = H5T_STD_U32LE, [CS_I32] = H5T_STD_I32LE,
        [CS_U64] = H5T_STD_U64LE, [CS_I64] = H5T_STD_I64LE, [CS_F32] = H5T_IEEE_F32LE,
        [CS_F64] = H5T_IEEE_F64LE};
    switch (dtype) {
    case CS_BOOL: return boolean();
    case CS_F16: return sixteen_bit_float(5);
    case CS_BF16: return sixteen_bit_float(8);
    case CS_C64: return pair_of_floats();
    default: return predefined[dtype] ? H5Tcopy(predefined[dtype]) : H5I_INVALID_HID;
    }
}

#define PAGE_SIZE 4096
#define ALIGNED_FROM 65536 /* smaller datasets are packed */
#define CACHE_SLOTS 10007  /* a prime, as the library asks */

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

bool h5_lock(void) {
    pthread_mutex_lock(&lock);
    H5dont_atexit(); /* its clean-up prints, or crashes, after some failures */
    H5Eset_auto2(H5E_DEFAULT, NULL, NULL); /* each thread has its own setting */
    H5PLset_loading_state(0);
    return true;
}

void h5_unlock(const bool *held) {
    (void)held;
    H5Eclear2(H5E_DEFAULT); /* a thread that ends would leak its errors */
    pthread_mutex_unlock(&lock);
}

typedef struct {
    char text[256];
    bool is_system;
} failure;

static herr_t keep_deepest(unsigned depth, const H5E_error2_t *error, void *user) {
    static const char mark[] = "error message = '"; /* before strerror's words */
    failure *cause = user;
    if (depth > 0 || !error->desc)
        return 0;
    const char *words = strstr(error->desc, mark);
    cause->is_system = words != NULL;
    words = words ? words + strlen(mark) : error->desc;
    snprintf(cause->text, sizeof cause->text, "%.*s",
             (int)strcspn(words, cause->is_system ? "'" : "\n"), words);
    return 0;
}

cs_status h5_explain(const cs_hdf5_file *file, const char *path) {
    failure cause = {.text = "no reason given"};
    H5Ewalk2(H5E_DEFAULT, H5E_WALK_UPWARD, keep_deepest, &cause);
    if (file->is_written || cause.is_system)
        return h5_fail(file, CS_SYSTEM, "cannot %s /%s: %s", file->is_written ? "write" : "read",
                       path, cause.text);
    return h5_fail(file, CS_DAMAGED,
                   "cannot read /%s: %s; the file is damaged, or needs a newer HDF5 than %d.%d",
                   path, cause.text, H5_VERS_MAJOR, H5_VERS_MINOR);
}

void h5_release(const hid_t *id) {
    if (*id >= 0)
        H5Idec_ref(*id);
}

/* A soft link could lead through an external one before the walk has refused that. */
static herr_t refuse_link(const char *file, const char *group, const char *other_file,
                          const char *object, unsigned *flags, hid_t access, void *user) {
    (void)file, (void)group, (void)other_file, (void)object, (void)flags, (void)access, (void)user;
    return -1;
}

/* In the format of 1.10, all of a file's structure has checksums. */
static hid_t open_to_write(const char *path, cs_hdf5_mode mode, hid_t access, hid_t creation) {
    if (H5Pset_libver_bounds(access, H5F_LIBVER_V110, H5F_LIBVER_V110) < 0 ||
        H5Pset_alignment(access, ALIGNED_FROM, PAGE_SIZE) < 0 ||
        H5Pset_obj_track_times(creation, false) < 0)
        return H5I_INVALID_HID;
    return mode == CS_HDF5_CREATE ? H5Fcreate(path, H5F_ACC_EXCL, creation, access)
                                  : H5Fopen(path, H5F_ACC_RDWR, access);
}

static cs_status open_file(cs_hdf5_file **file, const char *path, cs_hdf5_mode mode, size_t cache,
                           cs_error_fn *set_error) {
    H5_HOLD_LOCK();
    cs_hdf5_file *self = *file = malloc(sizeof *self);
    if (!self) {
        set_error("out of memory");
        return CS_SYSTEM;
    }
    *self = (cs_hdf5_file){.id = H5I_INVALID_HID,
                           .set_error = set_error,
                           .is_written = mode != CS_HDF5_READ,
                           .access = H5Pcreate(H5P_DATASET_ACCESS),
                           .naming = H5Pcreate(H5P_LINK_CREATE),
                           .recent = H5I_INVALID_HID};
    for (cs_dtype dtype = CS_NO_DTYPE; dtype < CS_DTYPE_COUNT; dtype++)
        self->types[dtype] = type_of(dtype);

    H5_SCOPED access = H5Pcreate(H5P_FILE_ACCESS), creation = H5Pcreate(H5P_FILE_CREATE);
    /* Parallel file systems often lack locks, and changes under a reader are noticed anyway. */
    if (H5Pset_fapl_sec2(access) >= 0 && H5Pset_file_locking(access, false, true) >= 0 &&
        H5Pset_elink_cb(self->access, refuse_link, NULL) >= 0 &&
        H5Pset_chunk_cache(self->access, CACHE_SLOTS, cache, 1.0) >= 0 &&
        H5Pset_char_encoding(self->naming, H5T_CSET_UTF8) >= 0)
        self->id = self->is_written ? open_to_write(path, mode, access, creation)
                                    : H5Fopen(path, H5F_ACC_RDONLY, access);
    return self->id < 0 ? h5_explain(self, "") : CS_OK;
}

static void close_file(cs_hdf5_file *file) {
    H5_HOLD_LOCK();
    if (!file)
        return;
    for (cs_dtype dtype = CS_NO_DTYPE; dtype < CS_DTYPE_COUNT; dtype++)
        h5_release(&file->types[dtype]);
    h5_release(&file->recent);
    h5_release(&file->access);
    h5_release(&file->naming);
    h5_release(&file->id);
    free(file->recent_path);
    free(file);
}

static cs_status finish(cs_hdf5_file *file) {
    H5_HOLD_LOCK();
    herr_t result = H5Fclose(file->id);
    file->id = H5I_INVALID_HID; /* after a failure too: the library cannot close it again */
    return result < 0 ? h5_explain(file, "") : CS_OK;
}

/* ---- Writing. No object records a time, so the same input gives the same bytes ---- */

static hid_t timeless(hid_t kind) {
    hid_t creation = H5Pcreate(kind);
    H5Pset_obj_track_times(creation, false);
    return creation;
}

static cs_status add_group(cs_hdf5_file *file, const char *path) {
    H5_HOLD_LOCK();
    H5_SCOPED creation = timeless(H5P_GROUP_CREATE);
    H5_SCOPED group = H5Gcreate2(file->id, path, file->naming, creation, H5P_DEFAULT);
    return group < 0 ? h5_explain(file, path) : CS_OK;
}

static cs_status put_label(const cs_hdf5_file *file, const char *path, hid_t dataset,
                           const char *label) {
    H5_SCOPED type = H5Tcopy(H5T_C_S1), space = H5Screate(H5S_SCALAR);
    H5Tset_size(type, strlen(label) + 1);
    H5_SCOPED attribute = H5Acreate2(dataset, "dtype", type, space, H5P_DEFAULT, H5P_DEFAULT);
    bool is_written = attribute >= 0 && H5Awrite(attribute, type, label) >= 0;
    return is_written ? CS_OK : h5_explain(file, path);
}

static cs_status add_dataset(cs_hdf5_file *file, const char *path, cs_hdf5_dataset *dataset,
                             const char *label) {
    H5_HOLD_LOCK();
    hsize_t dims[CS_MAX_DIMS];
    for (int d = 0; d < CS_MAX_DIMS; d++)
        dims[d] = (hsize_t)dataset->shape.dims[d];
    H5_SCOPED space = H5Screate_simple(dataset->shape.ndim, dims, NULL);
    H5_SCOPED creation = timeless(H5P_DATASET_CREATE);
    H5Pset_alloc_time(creation, H5D_ALLOC_TIME_EARLY);
    H5Pset_fill_time(creation, H5D_FILL_TIME_NEVER);
    H5_SCOPED id = H5Dcreate2(file->id, path, file->types[dataset->dtype], space, file->naming,
                              creation, H5P_DEFAULT);
    if (id < 0)
        return h5_explain(file, path);
    dataset->offset = H5Dget_offset(id);
    return put_label(file, path, id, label);
}

static cs_status add_link(cs_hdf5_file *file, const char *path, const char *target) {
    H5_HOLD_LOCK();
    herr_t result = H5Lcreate_hard(file->id, target, file->id, path, file->naming, H5P_DEFAULT);
    return result < 0 ? h5_explain(file, path) : CS_OK;
}

static cs_status put_bytes(cs_hdf5_file *file, const char *path, uint64_t size, uint64_t offset,
                           const void *data, size_t length) {
    H5_HOLD_LOCK();
    hsize_t total = size, start = offset, count = length;
    hid_t type = file->types[CS_U8];
    H5_SCOPED creation = timeless(H5P_DATASET_CREATE);
    H5_SCOPED whole = H5Screate_simple(1, &total, NULL), part = H5Screate_simple(1, &count, NULL);
    if (size > 0) {
        H5Pset_chunk(creation, 1, &count);
        H5Pset_fletcher32(creation);
        H5Sselect_hyperslab(whole, H5S_SELECT_SET, &start, NULL, &count, NULL);
    }
    H5_SCOPED id =
        offset > 0 ? H5Dopen2(file->id, path, file->access)
                   : H5Dcreate2(file->id, path, type, whole, file->naming, creation, file->access);
    bool is_written =
        id >= 0 && (size == 0 || H5Dwrite(id, type, part, whole, H5P_DEFAULT, data) >= 0);
    return is_written ? CS_OK : h5_explain(file, path);
}

static bool has_attribute(cs_hdf5_file *file, const char *name) {
    H5_HOLD_LOCK();
    return H5Aexists(file->id, name) > 0;
}

static void describe(char *text, size_t capacity) {
    H5_HOLD_LOCK();
    unsigned major = 0, minor = 0, release = 0;
    H5get_libversion(&major, &minor, &release);
    snprintf(text, capacity, "HDF5 %u.%u.%u", major, minor, release);
}

CS_MODULE_EXPORT const cs_hdf5_library cs_hdf5_module = {.open = open_file,
                                                         .close = close_file,
                                                         .walk = h5_walk,
                                                         .has_attribute = has_attribute,
                                                         .read = h5_read,
                                                         .add_group = add_group,
                                                         .add_dataset = add_dataset,
                                                         .add_link = add_link,
                                                         .put_bytes = put_bytes,
                                                         .finish = finish,
                                                         .describe = describe};
