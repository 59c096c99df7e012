/* Weights that torch.save wrote: one file, an index of several, or a folder with either. The
 * readers of DeepSpeed and of Distributed Checkpoint are built from the same parts. */
#ifndef CS_FORMATS_TORCH_H
#define CS_FORMATS_TORCH_H

#include "interface/format.h"
#include "pickle/pickle.h"

/* ---- A tensor as PyTorch keeps it: strides over bytes of a file ---- */

typedef struct {
    cs_data_file *file;
    uint64_t offset; /* of the first element, as cs_data_file_read counts */
    cs_dtype dtype;
    cs_shape shape;
    int64_t strides[CS_MAX_DIMS]; /* in elements; 0 where the tensor is expanded */
} cs_torch_view;

/* Whether its values lie in the file in row-major order, without gaps. */
bool cs_torch_view_is_contiguous(const cs_torch_view *view);
/* Says that a piece's values are the view's, in `file`. The view must outlive the piece. */
void cs_torch_view_locate(cs_piece *piece, const cs_torch_view *view, cs_data_file *file);

/* Whether it is one F32, F64, I32 or I64 value. */
bool cs_torch_view_is_number(const cs_torch_view *view);
/* Reads and checks such a value, outside any pass. */
cs_status cs_torch_view_number(double *number, const cs_torch_view *view);

/* ---- What torch.save writes, in its zip form or its legacy form: a pickle, and the storages that
 * its tensors are views of ---- */

typedef struct {
    char *key;
    uint64_t offset, size; /* bytes of the file */
} cs_torch_storage;

typedef struct {
    const cs_py *root; /* the object that was saved */
    cs_data_file *file;
    cs_pickle pickle;
    cs_torch_storage *storages; /* in the order of their keys */
    size_t storage_count;
} cs_torch_archive;

/* Whether the file starts as either form does. It fails as a cs_probe does. */
cs_status cs_torch_probe_file(bool *matches, const char *path);

/* Opens the archive that takes up `size` bytes from `begin` of an open file.
 * Gives the file the storages' CRC-32s, so that any pass that uses cs_data_file_read checks them.
 * Messages name the file. The caller frees `archive` even after a failure; views outlive it. */
cs_status cs_torch_archive_open(cs_torch_archive *archive, cs_data_file *file, uint64_t begin,
                                uint64_t size);
void cs_torch_archive_free(cs_torch_archive *archive);

/* Whether a value is a tensor or a Parameter of any kind, even one that cannot be read. */
bool cs_torch_is_tensor(const cs_py *value);
/* Finds a tensor's values, and checks that they lie within its storage. Takes any value or NULL;
 * the message says what it is instead, and the caller adds the names of the file and the tensor. */
cs_status cs_torch_view_of(cs_torch_view *view, const cs_torch_archive *archive,
                           const cs_py *tensor);
/* Reads a Python number, or a tensor of one element, such as Adam's step. Messages as above. */
cs_status cs_torch_number(double *number, const cs_torch_archive *archive, const cs_py *value);

/* The dtype that a global such as torch.bfloat16 or torch.FloatStorage stands for, or none. */
cs_dtype cs_torch_dtype(const cs_py *global);
/* NULL if the archive has none of that key. */
cs_torch_storage *cs_torch_storage_find(const cs_torch_archive *archive, const char *key);

/* ---- A state dict, flattened into leaves, as a store. Create it, add files, leaves and their
 * parts, then let it make the catalog ---- */

typedef struct {
    cs_box box;
    cs_torch_view view; /* of the box's shape */
    size_t file;        /* the index of view.file, which moves while files are being added */
} cs_leaf_part;

typedef struct {
    char *name;     /* its keys, joined by dots */
    size_t nesting; /* where the last key starts in that; 0 if unknown */
    bool is_tensor;
    cs_dtype dtype;
    cs_shape shape;
    bool is_flat; /* that is one dimension, whatever shape its tensor has */
    cs_leaf_part *parts;
    size_t part_count;
    struct cs_copy *copies; /* of some of its values, which must agree with them: see copies.h */
    size_t copy_count;
    double number; /* the value of a leaf that cs_leaf_is_step, or NaN */
    /* Why it cannot be read, which matters only if it turns out to be needed. */
    cs_status status;
    char *fault;
    bool is_incomplete; /* for a reason that has been reported */
    bool is_used;
} cs_leaf;

typedef struct {
    cs_store store;
    cs_leaf *leaves;
    size_t count;
    const cs_leaf *(*roles)[CS_ROLE_COUNT]; /* by a tensor's origin */
    cs_adam_settings adam;                  /* from any param_groups */
} cs_state_dict;

/* Gives `contents` an empty cs_state_dict as its store. */
cs_status cs_state_create(cs_contents *contents);
/* The pointer is valid until the next leaf is added. */
cs_status cs_state_add_leaf(cs_leaf **leaf, cs_state_dict *state, const char *name, size_t nesting);
/* With NULL `offsets`, the view is the whole leaf. A step gets its `number` here. */
cs_status cs_state_add_part(cs_state_dict *state, cs_leaf *leaf, const cs_torch_view *view,
                            const cs_shape *offsets);
/* Keeps a failure and its message for later, and returns CS_OK unless the system has failed. */
cs_status cs_leaf_defer(cs_leaf *leaf, cs_status status);
bool cs_leaf_is_step(const char *name);
/* Checks that the parts cover the leaf exactly once. The message does not name it. */
cs_status cs_leaf_check_coverage(cs_leaf *leaf, const cs_store *store);
/* Marks a leaf that is needed, and reports its faults. It then has to be whole. */
cs_status cs_leaf_use(cs_leaf *leaf, const cs_contents *contents, cs_problems *problems);

/* Picks out the weights, Adam's moments and its step, and notes what is left. */
cs_status cs_state_catalog(cs_contents *contents, const cs_reading *reading);

/* ---- The format ---- */

#define CS_TORCH_FILES "*.@(bin|pt|pth|ckpt)"

/* A folder counts only if it has no safetensors files, which are preferred. */
cs_probe cs_torch_probe;
/* `check` sees each file before its tensors are taken, and may refuse it. */
typedef cs_status cs_torch_check(cs_contents *contents, const cs_torch_archive *archive);
cs_status cs_torch_open(cs_contents *contents, const cs_probed *probed, const cs_reading *reading,
                        cs_torch_check *check);
/* Adds one file's leaves to the state dict of `contents`. `check` may be NULL. */
cs_status cs_torch_read_file(cs_contents *contents, const char *folder, const char *name,
                             cs_torch_check *check);

/* torchtune's parts without an index: their folder, or one of them. (parts.c) */
cs_probe cs_torch_parts_probe;
cs_opener cs_torch_parts_open;

#endif
