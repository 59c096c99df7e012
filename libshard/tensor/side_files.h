/* The files that travel with the weights: config, tokenizer, licence and so on. */
#ifndef CS_TENSOR_SIDE_FILES_H
#define CS_TENSOR_SIDE_FILES_H

#include "models/config_edit.h"
#include "storage/path.h"

#define CS_CONFIG_NAME "config.json"
#define CS_MISTRAL_CONFIG_NAME "params.json"

typedef struct {
    cs_names names; /* relative to the output folder */
    cs_names paths;
    uint64_t bytes;
} cs_side_files;

/* Whether a file of this name stays inside an output, and cannot be taken for its weights. */
bool cs_is_side_file_name(const char *name);

/* Removes the weights of each subfolder for which `names` has others. The source's files are added
 * after a base's, which has only the untrained weights. */
void cs_side_files_make_way(cs_side_files *files, const cs_names *names);
/* Makes way for the model's own files in `folder` (see model_files.h), and adds each unless one of
 * that name is listed already. */
cs_status cs_side_files_add(cs_side_files *files, const char *folder, cs_problems *problems);
/* Adds those of `names`, as a manifest lists them, that are in `folder`. */
cs_status cs_side_files_add_listed(cs_side_files *files, const char *folder, const cs_names *names,
                                   cs_problems *problems);
/* Likewise adds one file, under any name. */
cs_status cs_side_files_put(cs_side_files *files, const char *name, const char *path);
/* Does nothing if there is no such file. */
void cs_side_files_remove(cs_side_files *files, const char *name);
/* The path of the file with that name, or NULL. */
const char *cs_side_files_find(const cs_side_files *files, const char *name);
const char *cs_side_files_config(const cs_side_files *files);
void cs_side_files_free(cs_side_files *files);

/* Copies them into `folder`, durably, and open to nobody whom the originals shut out. The config
 * becomes plain UTF-8 and, unless `dtype` is CS_NO_DTYPE, its dtype field is updated; nothing else
 * in it changes but by `edits`. */
cs_status cs_side_files_write(const cs_side_files *files, const char *folder, cs_dtype dtype,
                              cs_config_edits edits);

#endif
