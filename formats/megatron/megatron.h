/* Megatron-Core's checkpoints. A run's root has a folder for each saved iteration, and a tracker
 * file that names the last. The tensors keep Megatron's keys here, and dialect/megatron.c
 * translates them. */
#ifndef CS_FORMATS_MEGATRON_H
#define CS_FORMATS_MEGATRON_H

#include "torch/torch.h"

#define CS_MEGATRON_TRACKER "latest_checkpointed_iteration.txt"
#define CS_MEGATRON_RELEASE "release"        /* the folder of weights that have no iteration */
#define CS_MEGATRON_BACKEND "metadata.json"  /* names the format, and is written last */
#define CS_MEGATRON_COMMON "common.pt"       /* what is not sharded */
#define CS_MEGATRON_STATE "optimizer.state." /* then a slot, a dot and a weight's key */

/* ---- The root (root.c) ---- */

cs_probe cs_megatron_probe_root;
/* The folder that the tracker names, or without a tracker the last that is complete. */
cs_status cs_megatron_find_iteration(cs_path *folder, const cs_probed *root);
/* As cs_contents_locate, for an iteration's folder. Its config may be in the root. */
cs_status cs_megatron_locate(cs_contents *contents, const char *folder);

/* ---- The dict around the model, with `args`, `iteration` and `optimizer` (common.c) ---- */

/* Gives the contents their `trainer_args` and, if they have moments by now, their train state. */
cs_status cs_megatron_take_common(cs_contents *contents, const cs_torch_archive *archive,
                                  const cs_py *common);
/* Corrects that state by the count of updates and the loss scale in an optimizer's state dict. */
cs_status cs_megatron_take_updates(cs_train_state *train, const cs_torch_archive *archive,
                                   const cs_py *optimizer);

/* ---- torch_dist: a distributed checkpoint whose tensors are whole, whatever the mesh ---- */

cs_probe cs_megatron_probe;
cs_opener cs_megatron_open;

/* Makes the catalog of the leaves that are not the optimizer's. */
cs_status cs_megatron_take_weights(cs_contents *contents, const cs_reading *reading);
/* As cs_contents_forgo_optimizer, after which none of the optimizer's leaves is taken. */
cs_status cs_megatron_forgo_optimizer(cs_contents *contents, cs_status status);
/* Gives the catalog's weights the masters and moments that are saved under their keys, and marks
 * those leaves as used. (optimizer.c) */
cs_status cs_megatron_take_optimizer(cs_contents *contents, const cs_reading *reading);

/* ---- The per-rank form: a folder mp_rank_TT[_PPP][_EEE] for each rank (per_rank.c) ---- */

cs_probe cs_megatron_probe_ranks;
cs_opener cs_megatron_open_ranks;

#endif
