/* DeepSpeed's ZeRO checkpoints. A tag's folder has a file of optimizer states for each rank, with
 * its partitions of the masters and moments, and model states that say what is in them. */
#ifndef CS_FORMATS_DEEPSPEED_H
#define CS_FORMATS_DEEPSPEED_H

#include "interface/format.h"
#include "torch/archive.h"

/* What DeepSpeed leaves beside its tags. */
#define CS_DEEPSPEED_FILES "@(latest|latest_universal|zero_to_*.py)"

/* A tag's folder, or the folder whose `latest` names one. */
cs_probe cs_deepspeed_probe;
cs_opener cs_deepspeed_open;
/* For a torch.save file that is read on its own. Fails if it is DeepSpeed's and has only a part of
 * each weight, and tells `contents` if frozen weights were left out. Any other file passes. */
cs_status cs_deepspeed_check_file(cs_contents *contents, const cs_torch_archive *archive);

#endif
