/* A PyTorch state dict, flattened into leaves, as a store. torch.save and Distributed Checkpoint
 * both fill one: create it, add files, leaves and their parts, then let it make the catalog. */
#ifndef CS_FORMATS_TORCH_STATE_H
#define CS_FORMATS_TORCH_STATE_H

#include "interface/format.h"
#include "torch/view.h"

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
    cs_leaf_part *parts;
    size_t part_count;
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
} cs_state_dict;

/* Sets `contents` up with an empty state as its store. */
cs_status cs_state_create(cs_state_dict **state, cs_contents *contents, const char *path);
bool cs_is_state(const cs_store *store);
/* Each pointer is valid until the next of its kind is added. A file that fails to open stays. */
cs_status cs_state_add_file(cs_data_file **file, cs_state_dict *state, const char *folder,
                            const char *name);
cs_status cs_state_add_leaf(cs_leaf **leaf, cs_state_dict *state, const char *name, size_t nesting);
/* With NULL `offsets`, the view is the whole leaf. */
cs_status cs_state_add_part(cs_state_dict *state, cs_leaf *leaf, const cs_torch_view *view,
                            const cs_shape *offsets);
/* Keeps a failure and its message for later, and returns CS_OK unless the system has failed. */
cs_status cs_leaf_defer(cs_leaf *leaf, cs_status status);
bool cs_leaf_is_step(const char *name);
/* Checks that the parts cover the leaf exactly once. The message does not name it. */
cs_status cs_leaf_check_coverage(cs_leaf *leaf, const cs_store *store);

/* Picks out the weights, Adam's moments and its step, and notes what is left. */
cs_status cs_state_catalog(cs_contents *contents, const cs_reading *reading);

#endif
