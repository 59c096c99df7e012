/* The options and the words that colotrain and `coloshard plan` share. */
#ifndef TOOLS_TRAINING_H
#define TOOLS_TRAINING_H

#include "colotrain.h"
#include "common/console.h"

typedef struct {
    bool is_named; /* false for auto, until the choice is made */
    cs_device_kind kind;
} device_choice;

value_parser parse_device_choice;

extern const option job_options[], run_options[]; /* fill a cs_train_options */
extern const option strategy_options[];           /* a cs_strategy */
extern const option optimizer_options[];          /* a cs_optimizer_options */

static inline const char *device_word(cs_device_kind kind) {
    return kind == CS_CUDA ? "cuda" : "cpu";
}

void put_strategy(cs_json_writer *json, const cs_strategy *strategy, cs_device_kind device);

/* The members of a cs_train_memory. */
typedef enum {
    WORKING,
    MASTER,
    MOMENTS,
    GRADIENTS,
    ACTIVATIONS,
    BUFFERS,
    RUNTIME,
    MEMORY_ITEM_COUNT
} memory_item;

extern const char *const item_names[MEMORY_ITEM_COUNT];
uint64_t item_bytes(const cs_train_memory *memory, memory_item item);

extern const char *const tier_names[CS_TIER_COUNT];

/* CS_UNLIMITED becomes null. */
void put_tiers(cs_json_writer *json, const char *key, const uint64_t bytes[CS_TIER_COUNT]);
void put_tier_items(cs_json_writer *json, const char *key,
                    const cs_train_memory items[CS_TIER_COUNT]);
cs_label offload_label(const cs_footprint *footprint); /* "to disk, in chunks of 64 MB" */
void put_offload(cs_json_writer *json, const cs_footprint *footprint);

#endif
