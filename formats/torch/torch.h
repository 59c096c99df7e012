/* Weights that torch.save wrote: one file, an index of several, or a folder with either. */
#ifndef CS_FORMATS_TORCH_H
#define CS_FORMATS_TORCH_H

#include "huggingface/huggingface.h"
#include "torch/archive.h"
#include "torch/state.h"

/* A folder counts only if it has no safetensors files, which are preferred. */
bool cs_is_torch(const char *path);
cs_status cs_torch_open(cs_contents *contents, const char *path, const cs_reading *reading);

/* ---- Shared with the readers of PyTorch's other formats ---- */

/* As cs_weight_files_find. */
cs_status cs_torch_files_find(cs_weight_files *weights, const char *folder, const char *chosen,
                              const cs_context *context);
/* Whether transformers would pair a file of this name with the config beside it. */
bool cs_torch_is_standard(const char *name);
/* Adds the leaves of the archive's nested dicts and lists. */
cs_status cs_torch_flatten(cs_state_dict *state, const cs_torch_archive *archive);

#endif
