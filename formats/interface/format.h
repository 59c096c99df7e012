/* What a format is given and what it fills in. The table of formats is in formats.c, and no format
 * depends on it. */
#ifndef CS_FORMATS_INTERFACE_FORMAT_H
#define CS_FORMATS_INTERFACE_FORMAT_H

#include "folder/side_files.h"
#include "tensor/store.h"

/* What a format's reader finds. */
typedef struct {
    const char *format; /* static: the row's name, unless the reader knows a closer one */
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
    cs_problems *problems;            /* if not NULL, report each bad file and go on without it */
    const char *entry;                /* as in cs_open_options */
    bool (*claims)(const char *name); /* cs_format_claims; the table fills it in */
} cs_reading;

/* A path that exists, and whose format is being sought. */
typedef struct {
    const char *path;
    bool is_folder;
    cs_names entries; /* of a folder, sorted */
    cs_names weights; /* those entries that any format claims */
} cs_probed;

/* Sets `*matches`, which starts false, if the path is of this format. A file that is damaged
 * is no match. One that cannot be read is a failure, since the next format in the table might
 * otherwise take the wrong files for the model. */
typedef cs_status cs_probe(bool *matches, const cs_probed *probed);
/* Reads the headers. The caller frees `contents` even after a failure. */
typedef cs_status cs_opener(cs_contents *contents, const char *path, const cs_reading *reading);

/* What a probe makes of a failure to parse a file. */
static inline cs_status cs_unless_damaged(cs_status status) {
    return status == CS_DAMAGED || status == CS_UNSUPPORTED ? CS_OK : status;
}

#endif
