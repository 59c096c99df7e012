/* Where a catalog's values are. A tensor is lazy: a list of pieces, each a box and a place in a
 * file, which a store computes when asked; or its values are computed too. Reading and writing use
 * the same description. */
#ifndef CS_TENSOR_STORE_H
#define CS_TENSOR_STORE_H

#include "tensor/catalog.h"
#include "tensor/data_file.h"

typedef struct {
    cs_box box;
    cs_box local;       /* its place in its holder's local tensor */
    int first_holder;   /* on any other holder, the piece is a replica */
    cs_data_file *file; /* NULL if the holder's files are not here */
    uint64_t offset;    /* of the box's values, row-major, after the file's header */
} cs_piece;

typedef struct cs_store cs_store;

typedef struct {
    /* Lists the pieces of tensor `index` that one holder has, and returns how many. Over all
     * holders, those that are not replicas cover the tensor exactly once. */
    int (*pieces)(cs_piece pieces[CS_MAX_SECTIONS], const cs_store *store, size_t index,
                  cs_role role, int holder);
    /* Only in a store without files: computes a range of a tensor, which is in fp32. */
    void (*generate)(float *values, const cs_store *store, size_t index, cs_range range);
    /* Optional, for values that are not row-major boxes in files, such as views and flat
     * partitions. Where `fetches` says so, `fetch` gives a flat range of the tensor in place of its
     * pieces. Any thread may call it. `scratch` is as large as the range. */
    bool (*fetches)(const cs_store *store, size_t index, cs_role role);
    cs_status (*fetch)(void *to, cs_store *store, size_t index, cs_role role, cs_range range,
                       void *scratch);
    /* Writes the files that describe the data, once that and the fingerprints are complete.
     * Of the processes that share a folder, one is its owner. */
    cs_status (*seal)(cs_store *store, const char *folder, bool is_owner);
    /* Optional: the checks of structure that are too slow for every open. */
    cs_status (*audit)(cs_store *store, cs_problems *problems);
    void (*free)(cs_store *store);
} cs_store_ops;

struct cs_store {
    const cs_store_ops *ops;
    const cs_catalog *catalog; /* outlives the store */
    int holders;               /* the ranks of a sharded checkpoint; else 1 */
    cs_data_file *files;       /* those that are not in use are zeroed */
    size_t file_count;
    int *next_here; /* optional: from each holder, and one past them, the next that is here */
};

/* The lowest holder from `holder` on that may have a piece of tensor `index`, or `holders`. */
int cs_store_next_holder(const cs_store *store, size_t index, int holder, bool must_be_here);
/* A flat range of the tensor outside which none of its values are here. */
cs_range cs_store_span(const cs_store *store, size_t index, cs_role role);

/* Applies cs_path_restrict to each of its files. */
cs_status cs_store_restrict(const cs_store *store, mode_t allowed);
cs_status cs_store_sync(cs_store *store, const cs_context *context);
void cs_store_remember(cs_store *store, cs_memo *memo);
/* After a failure, releases the threads that wait for their turn to write. */
void cs_store_abandon(cs_store *store);
void cs_store_free(cs_store *store);

#endif
