/* What to tell a user whose set-up does not fit. */
#ifndef CS_TRAIN_PLANNER_ADVICE_H
#define CS_TRAIN_PLANNER_ADVICE_H

#include "train/planner/workload.h"

/* Finds the least costly set-up of each kind that fits with headroom. `asked` has been estimated.
 */
cs_status cs_find_remedies(cs_remedy remedies[CS_REMEDY_COUNT], cs_workload *workload,
                           const cs_candidate *asked);

/* By cs_offload, and then NULL. */
extern const char *const cs_offload_words[];

/* Gives each remedy its flags, as changes to `asked`. */
void cs_remedies_write_flags(cs_remedy remedies[CS_REMEDY_COUNT], const cs_strategy *asked,
                             bool always_mesh);

/* Fails with CS_DOES_NOT_FIT, giving the shortfall and the flags that would fit. */
cs_status cs_refuse_footprint(const cs_footprint *footprint, cs_checkpoint *source,
                              const cs_lora *lora, const cs_strategy *strategy,
                              const cs_cluster *cluster);

#endif
