/* coloshard's own sharded checkpoint; docs/format.md specifies it. */
#ifndef CS_FORMATS_SHARDED_H
#define CS_FORMATS_SHARDED_H

#include "base/json_read.h"
#include "base/json_write.h"
#include "interface/format.h"

/* Version 2 added the axes pp and ep. A mesh without them is still written as version 1, which
 * every release reads. */
#define CS_FORMAT_VERSION 2

/* The folder or its manifest. */
cs_probe cs_sharded_probe;
cs_opener cs_sharded_open;
cs_status cs_sharded_create(cs_store **store, const cs_catalog *catalog, const char *folder,
                            cs_ranks ranks);

/* ---- Shared by this folder's files ---- */

/* A checkpoint's `id` is the checksum of its manifest's text. */
cs_status cs_manifest_read(cs_catalog *catalog, uint32_t *id, const char *folder);
/* An archive's manifest, which may also be that of an unsharded catalog. */
cs_status cs_manifest_parse(cs_catalog *catalog, uint32_t *id, cs_text *text);
/* The caller frees `text`. */
cs_status cs_manifest_text(cs_text *text, uint32_t *id, const cs_catalog *catalog);

/* The one index of pp, and of ep, that has a tensor; or -1. Each rank of a large mesh has few of a
 * mixture's tensors, and a list of these rules the others out without touching the catalog. */
typedef struct {
    int pp, ep;
} cs_home;

static inline bool cs_home_admits(cs_home home, cs_coordinate at) {
    return (home.pp < 0 || home.pp == at.index[CS_PP]) &&
           (home.ep < 0 || home.ep == at.index[CS_EP]);
}

/* One role's files. A piece's offset is the size of those before it, which follows from the
 * layout. Ranks of one size class share their offsets. To bound memory where tensors of many
 * shapes make many classes, only every `stride`-th offset is stored. */
typedef struct {
    size_t *order, count; /* the tensors that have the role, in the order of their data */
    size_t *position;     /* in `order`, by tensor */
    cs_home *homes;       /* by position */
    size_t stride;
    uint64_t *offsets; /* [class][position / stride][part] */
    uint64_t *sizes;   /* of each file's data: [class][part] */
} cs_role_map;

typedef struct {
    cs_store store; /* its files are [rank][role][part] */
    cs_ranks ranks; /* only these have files */
    int parts;
    int *class_of; /* each rank's size class, from the first rank on */
    int classes;
    bool *is_mapped; /* by class */
    cs_role_map maps[CS_ROLE_COUNT];
    char *folder;
    int *next_here; /* for reading: from each rank, and one past them, the next that has files */
} cs_sharded_store;

/* Touches no file. The caller frees `*store` even after a failure. */
cs_status cs_sharded_store_create(cs_store **store, const cs_store_ops *ops,
                                  const cs_catalog *catalog, const char *folder, cs_ranks ranks);
/* Works out a rank's offsets and sizes, which must come before any use of its files. */
void cs_sharded_map_rank(cs_sharded_store *sharded, int rank);
int cs_sharded_size_class(const cs_sharded_store *sharded, int rank);
cs_status cs_sharded_list(cs_ref tensor, const cs_piece_query *query);
/* Where the rank's boxes of a tensor start in its files, by part. The rank is mapped. */
void cs_sharded_offsets(uint64_t offsets[CS_MAX_SECTIONS], cs_ref tensor, int rank);
void cs_sharded_store_free(cs_store *store);

/* A file that a rank must have. */
typedef struct {
    int rank;
    cs_role role;
    int part;      /* from 0, though names count from 1 */
    cs_label name; /* relative to the folder */
    uint64_t data_size;
    cs_data_file *file;
} cs_shard_file;

#define CS_MAX_RANK_FILES (CS_ROLE_COUNT * CS_MAX_SECTIONS)

/* Returns how many there are: none for a rank that is not mapped. */
int cs_shard_files(cs_shard_file files[CS_MAX_RANK_FILES], const cs_sharded_store *sharded,
                   int rank);
/* The box that tensor `index` has in that file; false if it has none. */
bool cs_shard_file_box(cs_box *box, const cs_shard_file *file, const cs_catalog *catalog,
                       size_t index);

/* rank-00005.json. Reading it opens the rank's files; one that is not as recorded stays closed. */
cs_status cs_rank_record_path(cs_path *path, const char *folder, int rank);
cs_status cs_rank_record_read(cs_sharded_store *sharded, int rank, uint32_t id,
                              cs_problems *problems);
cs_status cs_rank_record_write(const cs_sharded_store *sharded, int rank, uint32_t id);

#endif
