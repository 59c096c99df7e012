/* Checking a trainer's options, and filling in their defaults. */
#ifndef CS_TRAIN_OPTIONS_H
#define CS_TRAIN_OPTIONS_H

#include "colotrain.h"
#include "source/checkpoint.h"
#include "train/network.h"

/* What can be told without opening anything. */
cs_status cs_train_check_options(const cs_train_options *options);
/* The most steps that the run's folder will hold at once, as far as the options tell. */
int64_t cs_checkpoints_at_once(const cs_train_options *options);
/* Sets the network's model and architecture, if the source is one that can be trained. */
cs_status cs_train_read_model(cs_network *network, const cs_checkpoint *source);
/* The key in a run's record that says that it was never given a --global-batch. */
#define CS_DEFAULT_BATCH "default_batch"
/* Whether the batch is the default, or one that `saved`, which may be NULL, had by default. A
 * resume keeps such a batch, unless the mesh or the micro-batch does not divide it: then this
 * unsets it. */
bool cs_strategy_yield_batch(cs_strategy *strategy, const cs_train_state *saved);
/* For a strategy that has its mesh and precision: fills in the rest, and checks it. */
cs_status cs_strategy_settle(cs_strategy *strategy, const cs_network *network);

#endif
