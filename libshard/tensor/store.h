/* Where a catalog's values are.
 *
 * A tensor is a set of pieces. Each is a box of the tensor, and says where the box's values are: in
 * a file, in another tensor, or nowhere until they are computed. A store only describes pieces;
 * stream/reader.h assembles them, and writers fill them. A store whose pieces lie in the tensors of
 * another store wraps that one, as views and transforms do. */
#ifndef CS_TENSOR_STORE_H
#define CS_TENSOR_STORE_H

#include "tensor/catalog.h"
#include "tensor/data_file.h"

typedef struct cs_store cs_store;
typedef struct cs_reader cs_reader;

/* One role of one tensor of a store. */
typedef struct {
    const cs_store *store;
    size_t index;
    cs_role role;
} cs_ref;

/* Memory that a call may use as it likes. */
typedef struct {
    char *memory;
    size_t size;
} cs_scratch;

/* Fills `to` with a flat range of a tensor. `input` has the same range of the piece's source, if it
 * has one, and lies in `scratch`. Any thread may call it. */
typedef cs_status cs_compute_fn(void *to, cs_ref tensor, cs_range range, const void *input,
                                cs_scratch scratch);
/* Likewise, for values that need several sources, or other ranges than their own. It reads those
 * itself, by cs_reader_fill_piece with pieces that are not exclusive. */
typedef cs_status cs_derive_fn(void *to, cs_ref tensor, cs_range range, cs_reader *reader,
                               cs_scratch scratch);

typedef struct {
    const cs_shape *shape; /* the tensor's own, or any reshaping of it */
    cs_box box;            /* within that shape */

    /* The values are in `file` from `offset` on, or else in `source` from its element `first` on.
     * There they lie `strides` elements apart along each dimension, or row-major if that is NULL. A
     * piece that has neither, and is not computed, belongs to a rank whose files are not here. */
    cs_data_file *file;
    uint64_t offset; /* after the file's header */
    cs_ref source;
    int64_t first;
    const int64_t *strides;
    /* No other piece takes these elements of `source`, so they can be checked as they pass. */
    bool is_exclusive;
    bool is_box_of_source;  /* with its dimensions in any order, so each box of it is one too */
    cs_compute_fn *compute; /* only for a piece that is the whole tensor */
    cs_derive_fn *derive;   /* likewise, and it has no source */
    const char *verb;       /* what either does, for a dry run to say: "dequantized"; or NULL */

    /* In a sharded checkpoint, the rank that holds it, and its place in that rank's local tensor.
     * Unless that is the first rank to hold these values, the piece is a replica. */
    int rank, first_rank;
    cs_box local;
} cs_piece;

/* Which pieces to list, and what to do with each. */
typedef struct {
    cs_range range; /* a store may leave out the pieces that have nothing in this flat range */
    cs_status (*visit)(void *user, const cs_piece *piece);
    void *user;
    /* These three matter only to a sharded checkpoint. */
    cs_ranks ranks;
    bool skips_absent;     /* leaves out the ranks whose files are not here */
    bool borrows_replicas; /* gives a piece that is not here the file of a replica that is */
} cs_piece_query;

/* Those of a tensor's pieces that are not replicas cover it exactly once. */
typedef cs_status cs_list_fn(cs_ref tensor, const cs_piece_query *query);

typedef struct {
    cs_list_fn *list;
    /* For an output: writes the files that describe the data, once that and the fingerprints are
     * complete. Of the processes that share a folder, one is its owner. */
    cs_status (*seal)(cs_store *store, const char *folder, bool is_owner);
    /* Optional, for an output: writes what `seal` would, as far as it only waits for this tensor's
     * values. Any thread may call it, once they are written. */
    cs_status (*finish_tensor)(cs_store *store, size_t index, cs_role role);
    /* Optional: the checks of structure that are too slow for every open. */
    cs_status (*audit)(cs_store *store, cs_problems *problems);
    /* Optional, for a format whose files repeat values that it lists once: fails if those of this
     * range differ. Any thread of a pass calls it, before it reads the range. */
    cs_status (*compare_copies)(cs_ref tensor, cs_range range, cs_problems *problems);
    void (*free)(cs_store *store);
} cs_store_ops;

struct cs_store {
    const cs_store_ops *ops;
    const cs_catalog *catalog;
    const char *path;    /* of the checkpoint that is read, for messages */
    cs_store *inner;     /* the store that this one wraps, or NULL */
    cs_data_file *files; /* a wrapper has its inner store's; those not in use are zeroed */
    size_t file_count;
    /* Other checkpoints' stores, in which some pieces lie. They are not owned. */
    const cs_store *const *others;
    size_t other_count;
};

static inline const cs_tensor *cs_ref_tensor(cs_ref ref) {
    return &ref.store->catalog->tensors[ref.index];
}

static inline cs_dtype cs_ref_dtype(cs_ref ref) {
    return cs_ref_tensor(ref)->dtype[ref.role];
}

static inline cs_range cs_ref_range(cs_ref ref) {
    return (cs_range){0, cs_shape_count(&cs_ref_tensor(ref)->shape)};
}

static inline cs_status cs_list_pieces(cs_ref tensor, const cs_piece_query *query) {
    return tensor.store->ops->list(tensor, query);
}

/* A piece that is all of the tensor, for the caller to say where its values are. */
cs_piece cs_piece_whole(cs_ref tensor);
/* Likewise, for a wrapper: its values are those of tensor `index` of the inner store. */
cs_piece cs_piece_passed_on(cs_ref tensor, size_t index);

/* Whether two tensors are the same bytes of the same files, as torch.save stores a tied one. It
 * reads no values, so false says nothing about those. */
cs_status cs_refs_share_bytes(bool *are_shared, cs_ref a, cs_ref b);

/* The start of a store that wraps `inner`. */
cs_store cs_store_around(cs_store *inner, const cs_store_ops *ops, const cs_catalog *catalog);
/* For a wrapper that takes over `catalog`, which is `inner`'s: moves the tensors to `kept`, where
 * `inner` then finds them, and leaves `catalog` to get the wrapper's. */
void cs_store_move_catalog(cs_store *inner, cs_catalog *kept, cs_catalog *catalog);
/* The innermost store, which is a format's. */
const cs_store *cs_store_base(const cs_store *store);

/* Applies cs_path_restrict to each of its files. */
cs_status cs_store_restrict(const cs_store *store, mode_t allowed);
cs_status cs_store_sync(cs_store *store, const cs_context *context);
cs_status cs_store_sync_files(cs_store *store, cs_range files, const cs_context *context);
void cs_store_remember(const cs_store *store, cs_memo *memo);
/* After a failure, releases the threads that wait for their turn to write. */
void cs_store_abandon(cs_store *store);
/* Frees the store and those that it wraps, down to but without `kept`, which may be NULL. */
void cs_store_free(cs_store *store, const cs_store *kept);

#endif
