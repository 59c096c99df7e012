/* An optimizer's own state_dict(), which knows a parameter only by its position in the groups.
 *
 * Trainers fill each group in the order in which the model registered its parameters, and may leave
 * out frozen ones. Given that order, the positions are identified if there is exactly one way to
 * lay each group along it with equal shapes. Shapes alone identify nothing. */
#ifndef CS_FORMATS_TORCH_POSITIONS_H
#define CS_FORMATS_TORCH_POSITIONS_H

#include "torch/torch.h"

/* The parameter at one position. */
typedef struct {
    size_t group;
    char *name;     /* NULL until it is identified */
    bool has_state; /* a parameter that has never had a gradient has none */
    /* Its moments are this leaf and the next. They have the parameter's shape, or are flat. */
    size_t leaf;
} cs_trained;

/* Starts zeroed, but for `state`. */
typedef struct {
    cs_state_dict *state; /* which has the leaves */
    cs_trained *items;
    size_t count, group_count;
    int64_t step; /* Adam's */
    cs_adam_settings adam;
    bool has_names;    /* the groups gave them */
    bool is_ambiguous; /* several ways to identify them fit */
    bool is_identified;
} cs_positions;

void cs_positions_free(cs_positions *self);

/* The messages of these two do not name the file. The first takes the list `param_groups`. */
cs_status cs_positions_read_groups(cs_positions *self, const cs_py *groups);
/* Takes the dict `state`, or one file's share of it, and calls `add` for each moment. It refuses
 * any state that is not Adam's. */
typedef cs_status cs_moment_fn(void *user, cs_leaf *leaf, const cs_py *tensor);
cs_status cs_positions_read_state(cs_positions *self, const cs_torch_archive *archive,
                                  const cs_py *entries, cs_moment_fn *add, void *user);
/* Gives a position its two leaves, which are empty. */
cs_status cs_positions_add_state(cs_positions *self, size_t index);

/* Tries one order of registration, which is that of the unsorted catalog. It may be called for
 * several. (identify.c, as are the next two) */
cs_status cs_positions_try(cs_positions *self, const cs_catalog *registered);
/* Fails, and says why, unless exactly one way has fitted. */
cs_status cs_positions_verdict(const cs_positions *self);
/* Gives the moments to the tensors of the state dict's catalog, and Adam's step to the catalog. A
 * failure changes nothing. */
cs_status cs_positions_assign(const cs_positions *self, cs_catalog *catalog);

/* ---- The files of transformers' Trainer and of ColossalAI (optimizer_files.c) ---- */

/* Sets `found` to the file or folder of the optimizer that belongs to `weights`, which were opened
 * as `source`; or to "". */
cs_status cs_optimizer_find(cs_path *found, const char *source, const cs_contents *weights);
/* Fills `positions`, whose state dict is empty. `*step` is the trainer's count, if it keeps one,
 * and otherwise Adam's. */
cs_status cs_optimizer_read(cs_positions *positions, int64_t *step, const char *path);

#endif
