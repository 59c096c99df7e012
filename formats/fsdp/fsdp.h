/* One file a rank, as verl and SkyRL save under FSDP. Each rank gives its own state_dict() to
 * torch.save, as KIND_world_size_W_rank_R.pt, for the kinds `model`, `optim` and `extra_state`. */
#ifndef CS_FORMATS_FSDP_H
#define CS_FORMATS_FSDP_H

#include "torch/positions.h"

/* It takes one of the files, their folder, or the folder of the step or of the run above it. */
cs_probe cs_fsdp_probe;
cs_opener cs_fsdp_open;

/* ---- Between this folder's files ---- */

typedef struct {
    cs_state_dict *state;
    const cs_reading *reading;
    const char *folder;
    int world_size;
    /* The parameters in the order of the state dict, which is that of their registration. */
    cs_catalog registered;
    bool is_distributed; /* its parameters are DTensors or ShardedTensors, unlike its buffers */
    int shard_count;     /* the ranks after this many hold only replicas */
    bool has_two_saves;  /* the last failure shows that, so no file can be trusted */
} cs_fsdp_reader;

static inline cs_label cs_fsdp_file_name(const cs_fsdp_reader *reader, const char *kind, int rank) {
    return cs_label_printf("%s_world_size_%d_rank_%d.pt", kind, reader->world_size, rank);
}

/* Sets `folder` to the one that has the files, and reads their number from their names. (find.c) */
cs_status cs_fsdp_find(cs_path *folder, int *world_size, const cs_probed *probed,
                       const cs_context *context);

/* Adds a rank's file to the store. The caller frees `archive` even after a failure. (read.c) */
cs_status cs_fsdp_open_file(cs_torch_archive *archive, const cs_fsdp_reader *self, const char *kind,
                            int rank);

/* Whether it is a DTensor or a ShardedTensor. (shards.c, as are the next two) */
bool cs_fsdp_is_distributed(const cs_py *tensor);
/* Adds what `rank` holds of such a tensor, or of a plain one, to the leaf. A replica is compared
 * with the first copy instead. The caller adds the names of the file and the leaf to a message. */
cs_status cs_fsdp_add_shard(cs_fsdp_reader *reader, cs_leaf *leaf, const cs_torch_archive *archive,
                            const cs_py *tensor, int rank);
/* Fails, for a file that differs in `what` from that of `other_rank`. */
cs_status cs_fsdp_refuse_mixture(cs_fsdp_reader *reader, const char *what, int other_rank);

/* Reads the optimizer's files into leaves, and identifies their parameters. (optimizer.c) */
cs_status cs_fsdp_read_optimizer(cs_positions *positions, cs_fsdp_reader *reader);

#endif
