/* The parts of the reader of Megatron's per-rank form.
 *
 * Each folder mp_rank_TT[_PPP][_EEE] has what one index of tp, pp and ep holds, under numbers of
 * layers and experts that start from 0 on every rank. The reader gives each tensor the key and the
 * place that torch_dist would, so that all else treats the two forms alike. */
#ifndef CS_FORMATS_MEGATRON_RANK_H
#define CS_FORMATS_MEGATRON_RANK_H

#include "megatron/parameters.h"

#define CS_MEGATRON_RANK_FILE "model_optim_rng.pt"
#define CS_MEGATRON_BUFFER_FILE "distrib_optim.pt"

/* Sizes, or a rank's indices. Experts have a tp of their own, which divides the other. */
typedef struct {
    int tp, pp, ep, expert_tp;
} cs_megatron_mesh;

/* A tensor of one rank, and where it belongs. */
typedef struct {
    const cs_megatron_parameter *row;
    cs_torch_view view;
    size_t leaf;
    int dimension; /* of the view, which tp divides; or -1 */
    int tp, index;
    int expert; /* in the whole model, or -1 */
    bool is_gated, is_replica;
} cs_rank_tensor;

typedef struct {
    cs_state_dict *state;
    const cs_torch_archive *archive;
    cs_megatron_mesh mesh, at;
    bool is_tied;            /* the head is known to be a copy of the embedding */
    cs_rank_tensor *tensors; /* in the order of registration, chunk after chunk */
    size_t count;
} cs_megatron_rank;

static inline void cs_megatron_rank_free(cs_megatron_rank *rank) {
    free(rank->tensors);
}

/* ---- rank_weights.c ---- */

/* The state dict of one of a rank's virtual stages, or NULL past the last. */
const cs_py *cs_rank_chunk(const cs_py *root, int chunk);
int cs_rank_count_layers(const cs_py *chunk);
/* How many experts the model has by its routers, and how many are here. Both are 0 without any. */
void cs_rank_count_experts(int64_t *all, int *local, const cs_py *chunk,
                           const cs_torch_archive *archive);
cs_status cs_rank_add_chunk(cs_megatron_rank *rank, const cs_py *chunk, int first_layer);
/* Adds a master or a moment of one of the rank's tensors. */
cs_status cs_rank_add_role(const cs_megatron_rank *rank, const cs_rank_tensor *tensor, cs_role role,
                           const cs_torch_view *view);

/* ---- rank_optimizer.c. These fail with CS_UNSUPPORTED or CS_DAMAGED if the state cannot be placed
 * for certain, and may have added some of it ---- */

/* Takes the state of an optimizer that is not distributed, from the rank's own file. If it is
 * distributed, this only says so. */
cs_status cs_rank_add_optimizer(bool *is_distributed, const cs_megatron_rank *rank);
/* Takes the buffers of the distributed optimizer's file, as buckets for cs_buckets_unpack. */
cs_status cs_rank_add_buffers(const cs_megatron_rank *rank);

#endif
