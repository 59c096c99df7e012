/* DeepSpeed's ZeRO checkpoints. A tag's folder has a file of optimizer states for each rank, with
 * its partitions of the masters and moments, and model states that say what is in them. */
#ifndef CS_FORMATS_DEEPSPEED_H
#define CS_FORMATS_DEEPSPEED_H

#include "tensor/format.h"
#include "torch/archive.h"

/* A tag's folder, or the folder whose `latest` names one. */
bool cs_deepspeed_recognises(const char *path);
cs_status cs_deepspeed_open(cs_contents *contents, const char *path, const cs_reading *reading);
/* For a torch.save file that is read on its own. Fails if it is DeepSpeed's and has only a part of
 * each weight, and tells `contents` if frozen weights were left out. Any other file passes. */
cs_status cs_deepspeed_check_file(cs_contents *contents, const cs_torch_archive *archive);
/* Whether this is one of the files that DeepSpeed leaves beside its tags. */
bool cs_deepspeed_claims(const char *name);

#endif
