/* What a format is given and what it fills in. The table of formats is in formats.c, and no format
 * depends on it. */
#ifndef CS_FORMATS_INTERFACE_FORMAT_H
#define CS_FORMATS_INTERFACE_FORMAT_H

#include "folder/side_files.h"
#include "tensor/store.h"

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

#endif
