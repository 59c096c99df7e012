/* The parts of cs_plan_layout. */
#ifndef CS_PLAN_LAYOUT_H
#define CS_PLAN_LAYOUT_H

#include "plan/plan.h"

/* What is already settled about a tensor, and so is not for the rules to decide. */
typedef struct {
    bool has_split;  /* along dp and tp */
    bool has_places; /* along pp and ep */
} cs_override;

/* Sets the split, and `overrides[i]`, of each tensor that the file has a pattern for. */
cs_status cs_layout_file_apply(cs_catalog *catalog, cs_override *overrides, const char *path);

/* The stage of a pipeline that gets what is at that location. */
int cs_stage_of(cs_location location, int64_t layers, int stages);

/* These two are for a model with rules. The first fails if its config cannot say where layers go,
 * and notes the ranks that will go without. The second adds pp and ep to the tensor's split, unless
 * that names them already. */
cs_status cs_plan_check_places(const cs_plan *plan);
cs_status cs_plan_place(const cs_plan *plan, cs_tensor *tensor);

#endif
