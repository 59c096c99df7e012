/* Weights that torch.save wrote: one file, an index of several, or a folder with either. */
#ifndef CS_FORMATS_TORCH_H
#define CS_FORMATS_TORCH_H

#include "huggingface/huggingface.h"
#include "torch/archive.h"
#include "torch/state.h"

#define CS_TORCH_FILES "*.@(bin|pt|pth|ckpt)"

/* A folder counts only if it has no safetensors files, which are preferred. */
cs_probe cs_torch_probe;
/* `check` sees each file before its tensors are taken, and may refuse it. */
typedef cs_status cs_torch_check(cs_contents *contents, const cs_torch_archive *archive);
cs_status cs_torch_open(cs_contents *contents, const char *path, const cs_reading *reading,
                        cs_torch_check *check);

/* ---- Shared with the readers of PyTorch's other formats ---- */

/* As cs_weight_files_find. */
cs_status cs_torch_files_find(cs_weight_files *weights, const char *folder, const char *chosen,
                              const cs_reading *reading);
/* Whether transformers would pair a file of this name with the config beside it. */
bool cs_torch_is_standard(const char *name);
/* Adds the leaves of the archive's nested dicts and lists. */
cs_status cs_torch_flatten(cs_state_dict *state, const cs_torch_archive *archive);

#endif
