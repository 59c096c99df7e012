/* The table of formats. formats/ fills it; a new format is a reader or a writer, and one row. */
#ifndef CS_TENSOR_FORMAT_H
#define CS_TENSOR_FORMAT_H

#include "storage/path.h"
#include "tensor/store.h"
#include "tensor/unpacked.h"

/* What a format's reader finds. */
typedef struct {
    const char *format; /* static */
    char *path;         /* the file or folder that is the checkpoint */
    char *side_folder;  /* where its config and tokenizer are, or NULL */
    cs_catalog catalog; /* sorted */
    cs_store *store;    /* NULL for a config alone */
    cs_names absent;    /* the records of ranks that were asked for and are not in the folder */
    /* The format records no shapes, so a lost last rank leaves tensors that look whole. */
    bool has_inferred_shapes;
    int ranks_found;      /* in such a format, the ranks whose files are there */
    bool splits_all_rows; /* and whether each matrix is divided by rows, as FSDP divides them */
    /* It is a state dict as a trainer saved it, so its names may not be transformers'. */
    bool has_trainers_names;
    bool omits_frozen; /* the trainer was told to leave out any weights that it did not train */
    /* One file of whole tensors with a manifest. Its mesh and splits are only remembered. */
    bool is_archive;
    cs_unpacked unpacked; /* the side files that it holds */
    uint64_t memory;      /* the part of the budget that the store keeps for decoding */
} cs_contents;

typedef struct {
    const cs_context *context;
    cs_ranks ranks;
    cs_problems *problems; /* if not NULL, report each bad file and go on without it */
    const char *entry;     /* as in cs_open_options */
} cs_reading;

/* Detects the format by content, and reads its headers. `contents` starts initialised, and the
 * caller frees it even after a failure. */
cs_status cs_format_open(cs_contents *contents, const char *path, const cs_reading *reading);

/* Creates, in `folder`, the files of `ranks` with room for their values: a sharded checkpoint or a
 * Hugging Face folder, as the catalog says. The caller frees `*store` even after a failure. */
cs_status cs_format_create(cs_store **store, const cs_catalog *catalog, const char *folder,
                           cs_ranks ranks);

/* Likewise an archive: one HDF5 file, which when sealed takes in the side files of `folder`. */
cs_status cs_archive_create(cs_store **store, const cs_catalog *catalog, const char *folder);
/* Fails if this build cannot. */
cs_status cs_archive_check(void);

/* Reads only the manifest of a sharded checkpoint. The caller frees `catalog`, which starts
 * initialised, even after a failure. */
cs_status cs_format_read_manifest(cs_catalog *catalog, const char *folder);

/* Whether a file of this name holds or describes weights, in any format, read here or not. */
bool cs_format_claims(const char *name);
/* Whether `path` is one of several files that make up a model, by its name or by an index beside
 * it. */
bool cs_format_is_part(const char *path);
/* Whether the writers here may give this name to a file of weights, or to one that describes them.
 */
bool cs_format_writes(const char *name);
/* Whether it is the manifest of a sharded checkpoint, or one of its ranks' files. */
bool cs_format_is_sharded_name(const char *name);
/* How the files that cs_format_create makes end: ".safetensors", or ".csz" if compressed. */
const char *cs_tensor_file_suffix(bool is_compressed);
bool cs_is_tensor_file_name(const char *name);
/* Working weights are in the folder itself, and each other role in a folder of its name. */
cs_status cs_role_folder(cs_path *role_folder, const char *folder, cs_role role);

#endif
