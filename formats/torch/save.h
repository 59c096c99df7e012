/* An output whose files hold what torch.save writes. A writer describes them in order:
 *
 *     cs_saver_create(&saver, store, catalog);
 *     cs_saver_add_file(saver, "zero/wte.weight/fp32.pt");
 *     cs_pickler *pickler = cs_saver_begin_archive(saver);
 *     cs_pickle_begin_dict(pickler, NULL);
 *     cs_saver_put_tensor(saver, "param", &(cs_saved_tensor){index, CS_MASTER});
 *     cs_pickle_end_dict(pickler);
 *     cs_saver_end_archive(saver);
 *     ...
 *     cs_saver_open(saver, folder);
 *
 * The job then fills in the tensors, whose CRC-32s add up as they pass, and sealing writes all that
 * lies around them. A tensor may be put any number of times. */
#ifndef CS_FORMATS_TORCH_SAVE_H
#define CS_FORMATS_TORCH_SAVE_H

#include "interface/format.h"
#include "pickle/pickler.h"

typedef struct cs_saver cs_saver;

/* The saver is `*store`, which the caller frees even after a failure. */
cs_status cs_saver_create(cs_saver **saver, cs_store **store, const cs_catalog *catalog);
/* Starts the file to which the following archives go. Its name may have folders in it. */
cs_status cs_saver_add_file(cs_saver *saver, const char *name);
/* Adds a whole file that is no archive, such as a tag. It takes `content`, and zeroes that. */
cs_status cs_saver_add_text(cs_saver *saver, const char *name, cs_text *content);
/* Of the current file, so far. */
uint64_t cs_saver_file_size(const cs_saver *saver);

/* Gives the pickler in which to put the one value that is saved. */
cs_pickler *cs_saver_begin_archive(cs_saver *saver);
cs_status cs_saver_end_archive(cs_saver *saver);

typedef struct {
    size_t index; /* in the catalog */
    cs_role role;
    const cs_box *box;     /* NULL: all of it */
    const cs_shape *shape; /* in which to save those values; NULL: the box's */
} cs_saved_tensor;

cs_status cs_saver_put_tensor(cs_saver *saver, const char *key, const cs_saved_tensor *tensor);
/* A small tensor whose values are at hand, such as Adam's step. They are copied. */
cs_status cs_saver_put_values(cs_saver *saver, const char *key, cs_dtype dtype,
                              const cs_shape *shape, const void *values);

/* Creates the files, or takes over those of an interrupted job. */
cs_status cs_saver_open(cs_saver *saver, const char *folder);

/* ---- Values of PyTorch's own ---- */

void cs_pickle_put_size(cs_pickler *pickler, const char *key, const int64_t *dims, int ndim);
void cs_pickle_put_dtype(cs_pickler *pickler, const char *key, cs_dtype dtype);

#endif
