/* Whole tensors in safetensors files: one file, or a Hugging Face folder with or without an index.
 * Roles other than working are folders of the same kind inside it, such as master/. */
#ifndef CS_FORMATS_HUGGINGFACE_H
#define CS_FORMATS_HUGGINGFACE_H

#include "base/json_read.h"
#include "interface/format.h"

#define CS_INDEX_SUFFIX ".index.json" /* follows that of the files */

/* `path` is a folder, an index or a safetensors file. */
cs_opener cs_huggingface_open;
cs_status cs_huggingface_create(cs_store **store, const cs_catalog *catalog, const char *folder,
                                cs_ranks ranks);
/* For an output that is one file. */
cs_status cs_huggingface_check_file(const cs_output *output);

/* Compressed or not, they are preferred to a folder's weights in any other format. */
bool cs_has_safetensors(const cs_names *entries);

/* ---- Shared with the other formats that have whole tensors, or an index ---- */

typedef struct {
    size_t file;
    uint64_t offset;
} cs_weights_location;

typedef struct {
    cs_store store;
    cs_weights_location (
        *locations)[CS_ROLE_COUNT]; /* by a tensor's origin, or its index in a plan */
    bool by_origin;
} cs_whole_store;

cs_status cs_whole_list(cs_ref tensor, const cs_piece_query *query);
void cs_whole_store_free(cs_store *store);

/* The files of a folder that make up one copy of the weights. */
typedef struct {
    cs_names files;
    cs_path index_path;
    cJSON *index; /* NULL without one */
} cs_weight_files;

/* `chosen`, unless NULL, is the name of the index or file that the user gave. The caller frees
 * `weights` even after a failure. */
cs_status cs_weight_files_find(cs_weight_files *weights, const char *folder, const char *chosen,
                               const cs_reading *reading);
void cs_weight_files_free(cs_weight_files *weights);
/* Notes the folder's other files of weights, or refuses the folder if none are in use. */
cs_status cs_weight_files_note_others(const cs_weight_files *weights, const char *folder,
                                      const cs_names *entries, const cs_reading *reading);
/* Holds the index, if any, against the tensors found and each one's `file`. `is_incomplete` excuses
 * those not found. */
cs_status cs_weight_files_check_index(const cs_weight_files *weights, const cs_catalog *tensors,
                                      bool is_incomplete, cs_problems *problems);
/* Only for two names that each stand for all the weights, never for two parts. */
cs_status cs_refuse_ambiguity(const char *folder, const char *one, const char *other);

#endif
