/* Which files are a model's own. A model's folder is often a working folder too, with keys, logs
 * and data in it, so a file counts only if loaders know its name or the model refers to it. */
#ifndef CS_TENSOR_MODEL_FILES_H
#define CS_TENSOR_MODEL_FILES_H

#include "tensor/side_files.h"

typedef enum {
    CS_OTHER_FILE,
    CS_SETTINGS_FILE, /* a config, a chat template, or a tokenizer's or processor's file */
    CS_CODE_FILE,     /* Python, under a name that transformers gives to a model's modules */
    CS_NOTICE_FILE,   /* a licence, a notice or the model card */
    CS_WEIGHTS_FILE,  /* weights or their index, under a name that loaders look for */
} cs_file_kind;

/* `name` is relative to the model's folder. */
cs_file_kind cs_file_kind_of(const char *name);

/* Adds to the sorted list `own` the names, relative to `folder`, of the model's files apart from
 * its main weights. A subfolder counts, with its weights, if the model loads a part from it. */
cs_status cs_model_files_find(cs_names *own, const char *folder);
/* Likewise among files that need not lie in one folder. One whose path is empty is not at hand,
 * so what it refers to is not found. */
cs_status cs_model_files_choose(cs_names *own, const cs_side_files *files);

#endif
