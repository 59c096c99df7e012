/* Output that appears whole or not at all: it is written in a staging folder, and then
 * committed. Each job has its own staging folder, so two jobs never mix their files. */
#ifndef CS_STORAGE_STAGING_H
#define CS_STORAGE_STAGING_H

#include "storage/path.h"

typedef struct {
    cs_storage *storage;
    cs_path destination;
    cs_path folder; /* write here */
    bool overwrite, is_file;
    /* Of the processes of a job that share a file system, exactly one owns the folder. */
    bool is_owner;
    int lock; /* on a local folder, or -1 */
    uint64_t lent;
    void *state; /* what another storage keeps for it */
} cs_staging;

/* Fails if `destination` is taken and may not be replaced. An empty folder is not taken. */
cs_status cs_staging_check(const char *destination, bool overwrite);
/* Fails, giving the shortfall, unless `bytes` fit beside `destination`. What dead jobs left there
 * counts as free. Only local storage has such a limit. */
cs_status cs_staging_check_space(const char *destination, uint64_t bytes);

/* Whether `path` is in a staging folder of `destination`. Both must be resolved. */
bool cs_staging_would_clear(const char *destination, const char *path);

/* Removes what killed jobs left for `destination`. */
void cs_staging_clear(const char *destination);

uint64_t cs_staging_new_job(void);
/* Also clears away what killed jobs left for the same destination. Call cs_staging_end after. */
cs_status cs_staging_begin(cs_staging *staging, const char *destination, bool overwrite,
                           uint64_t job);
/* Likewise for one process, but takes over a dead job's folder that holds the file `mark`. */
cs_status cs_staging_resume(cs_staging *staging, const char *destination, bool overwrite,
                            const char *mark);
/* Either of those for an output that is one file. `mark` may be NULL. */
cs_status cs_staging_begin_file(cs_staging *staging, const char *destination, bool overwrite,
                                const char *mark);
/* Adds to the sorted list `names` the files in `folder`, at any depth, that make up the output. */
typedef cs_status cs_output_lister(cs_names *names, const char *folder);

/* For the owner, once every file is synced. The folder becomes the destination, and takes on the
 * owner, group and mode of one that is there. All that `list` does not find in that one is kept. */
cs_status cs_staging_commit(cs_staging *staging, cs_output_lister *list);
/* After cs_staging_begin_file instead: one file in the folder becomes the destination. */
cs_status cs_staging_commit_file(cs_staging *staging, const char *member);
/* An object store takes a file in parts of at least this size, which wait in memory until they are
 * whole. The process has CS_PART_MEMORY for them, and what its jobs lend until they end. Parts
 * beyond that wait in a temporary file. */
#define CS_PART_SIZE ((uint64_t)5 << 20)
#define CS_PART_MEMORY ((uint64_t)24 << 20)
void cs_staging_lend(cs_staging *staging, uint64_t bytes);
/* For the storage: CS_PART_MEMORY and all that is lent. */
uint64_t cs_part_memory(void);

/* Removes what is left: unfinished output, or the old output that a commit replaced. */
void cs_staging_end(cs_staging *staging);
/* Instead leaves the folder as a killed job would. */
void cs_staging_abandon(cs_staging *staging);

#endif
