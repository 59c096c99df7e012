/* The model as one rank trains it: its parameters after tensor parallelism, grouped into the units
 * that are gathered and computed with together. It describes memory, and holds none. */
#ifndef CS_TRAIN_MODEL_NETWORK_H
#define CS_TRAIN_MODEL_NETWORK_H

#include "models/architecture.h"
#include "source/checkpoint.h"

/* This tp rank's part of a tensor, as [rows, columns], whose rows dp divides. Counts are elements.
 */
typedef struct {
    size_t tensor; /* in the catalog */
    int64_t rows, columns;
    int64_t shard;  /* the size of each dp rank's shard, padded to be equal */
    cs_range own;   /* this rank's shard, without padding */
    int64_t offset; /* of its shard among those of all parameters; dp times that, of its whole */
    bool decays;
    bool is_frozen;  /* it is not updated, and its gradient does not count */
    bool is_replica; /* another tp rank counts it towards the gradient's norm */
    int sharers;     /* the tp ranks that each compute a part of its gradient */
} cs_parameter;

typedef struct {
    cs_parameter *parameter;
    cs_slot slot;
    bool is_bias;
    int64_t offset; /* of its padded whole in the unit's buffer */
} cs_member;

/* The embeddings, a layer, or the head. A tied table is a member of the first and the last. */
typedef struct {
    cs_member members[2 * CS_SLOT_COUNT];
    int count;
    int64_t size;
} cs_unit;

#define CS_FOR_EACH_MEMBER(member, unit)                                                           \
    for (const cs_member *(member) = (unit)->members; (member) < (unit)->members + (unit)->count;  \
         (member)++)

typedef struct {
    cs_model model;
    cs_architecture architecture;
    cs_mesh mesh;
    int dp_index, tp_index;

    cs_parameter *parameters; /* in the order that forward uses them */
    size_t parameter_count;
    cs_parameter **by_tensor; /* NULL for a buffer */
    int64_t shard_size;       /* all shards together */
    cs_unit *units;
    int unit_count;
    bool tied;

    int64_t heads, kv_heads, mlp, vocab; /* on this rank */
    int64_t first_id;
    int64_t embedding; /* the width of the token table */
    int kv_sharers;
} cs_network;

/* Sets the network's model and architecture, if the source is one that can be trained. */
cs_status cs_network_read_model(cs_network *network, const cs_checkpoint *source);
/* `network` starts zeroed but for its model and architecture. Free it even after a failure. */
cs_status cs_network_build(cs_network *network, const cs_catalog *catalog, int rank);
void cs_network_free(cs_network *network);

/* The weight in that slot, or NULL. */
const cs_parameter *cs_unit_weight(const cs_unit *unit, cs_slot slot);
/* The most elements that two neighbouring units have together. */
int64_t cs_network_largest_pair(const cs_network *network);

#endif
