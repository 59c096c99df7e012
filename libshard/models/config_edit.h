/* Changing a model's config so that it describes the weights that are written beside it. */
#ifndef CS_MODELS_CONFIG_EDIT_H
#define CS_MODELS_CONFIG_EDIT_H

#include "base/status.h"

typedef struct {
    bool drops_quantization; /* removes its declarations, from Mistral's config too */
    bool unties;             /* sets tie_word_embeddings to false */
} cs_config_edits;

/* Copies a config as plain UTF-8, open to nobody whom the original shuts out. Unless `dtype` is
 * CS_NO_DTYPE, its dtype fields are updated; nothing else in it changes but by `edits`. */
cs_status cs_config_copy(const char *to, const char *from, cs_dtype dtype, cs_config_edits edits);

#endif
