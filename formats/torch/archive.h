/* What torch.save writes, in its zip form or its legacy form: a pickle, and the storages that its
 * tensors are views of. */
#ifndef CS_FORMATS_TORCH_ARCHIVE_H
#define CS_FORMATS_TORCH_ARCHIVE_H

#include "interface/format.h"
#include "pickle/pickle.h"
#include "torch/view.h"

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

/* Opens the archive that takes up `size` bytes from `begin` of an open file whose header_size is 0.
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

#endif
