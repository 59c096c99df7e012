/* Where a run starts from: its model, a step that it saved, or another trainer's checkpoint. */
#ifndef CS_TRAIN_RESUME_H
#define CS_TRAIN_RESUME_H

#include "colotrain.h"
#include "ranks/comm/group.h"
#include "storage/path.h"

typedef struct {
    cs_path path;
    bool resumes;
    cs_init init;
    cs_path base;    /* unless empty, the folder with the config and tokenizer that `path` lacks */
    const char *run; /* the folder whose newest step `path` is, or NULL */
    int64_t step;    /* that step */
    bool is_in_out;  /* that folder is the one that the run writes to */
} cs_origin;

static inline const char *cs_origin_base(const cs_origin *origin) {
    return origin->base.text[0] ? origin->base.text : NULL;
}

/* Of a run, the newest step that every rank has. Collective, unless `group` is NULL. */
cs_status cs_origin_find(cs_origin *origin, const cs_train_options *options, cs_group *group);
/* Opens it for its headers alone, and downloads nothing. */
cs_status cs_origin_open(cs_checkpoint **checkpoint, const cs_origin *origin,
                         const cs_context *context);
/* If the origin is a step of a LoRA run, opens it and gives the model that it needs. Otherwise
 * `*step` is NULL. Close it even after a failure. */
cs_status cs_origin_open_adapter(cs_checkpoint **step, cs_path *base, const cs_origin *origin,
                                 const cs_train_options *options, const cs_context *context);
/* Returns `status`, which came of reading the origin. If it says that a run's newest step is
 * damaged, the message gains the way to resume from the step before. */
cs_status cs_origin_advise(cs_status status, const cs_origin *origin);

#endif
