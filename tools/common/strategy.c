/* The options that decide how much memory training takes, and the words for that memory. */
#include "common/training.h"

#define FIELD(member) offsetof(cs_strategy, member)

static const char *const offload_words[] = {"none", "cpu", "disk", "auto", NULL};

static cs_status parse_stage(void *field, const char *text) {
    return parse_int_within(field, text, 0, 3);
}

static cs_status parse_offload(void *field, const char *text) {
    return parse_choice(field, text, offload_words);
}

const option strategy_options[] = {
    {"--zero", "STAGE", ANY, parse_stage, FIELD(zero_stage), "the ZeRO stage, 0 to 3 (default 3)"},
    {"--precision", "TYPE", ANY, parse_dtype, FIELD(precision),
     "fp32, bf16 or fp16 (default: the best that the device has)"},
    {"--global-batch", "N", ANY, parse_positive_count, FIELD(global_batch),
     "samples a step (default: one micro-batch for each dp rank)"},
    {"--micro-batch", "N", ANY, parse_positive_count, FIELD(micro_batch),
     "samples a pass on each rank (default 1)"},
    {"--seq-len", "N", ANY, parse_positive_count, FIELD(seq_len),
     "tokens a sample (default 512, or the model's limit if lower)"},
    {"--recompute", NULL, ANY, NULL, FIELD(recompute),
     "keep only each layer's input for backward: less memory, more time"},
    {"--no-recompute", NULL, ANY, parse_off, FIELD(recompute), "undo --recompute in a resumed run"},
    {"--offload", "WHERE", ANY, parse_offload, FIELD(offload),
     "keep the model's state on: none (default), cpu, disk, or auto"},
    {"--offload-dir", "DIR", ANY, parse_text, FIELD(offload_dir),
     "the disk to offload to (default: RUN; auto uses none unless given)"},
    {"--device-memory", "SIZE", ANY, parse_size, FIELD(device_memory),
     "the budget of each rank's device (default: what is free; none in a plan)"},
    {"--host-memory", "SIZE", ANY, parse_size, FIELD(host_memory),
     "the budget of each machine (default: what is free; none in a plan)"},
    {0},
};

void put_strategy(cs_json_writer *json, const cs_strategy *strategy, cs_device_kind device) {
    cs_json_put_string(json, "device", device_word(device));
    cs_json_put_count(json, "zero", (uint64_t)strategy->zero_stage);
    cs_json_put_string(json, "precision", dtype_word(strategy->precision));
    cs_json_put_count(json, "global_batch", (uint64_t)strategy->global_batch);
    cs_json_put_count(json, "micro_batch", (uint64_t)strategy->micro_batch);
    cs_json_put_count(json, "seq_len", (uint64_t)strategy->seq_len);
    cs_json_put_bool(json, "recompute", strategy->recompute);
}

const char *item_name(memory_item item) {
    static const char *const names[] = {"working",     "master",  "moments", "gradients",
                                        "activations", "buffers", "runtime"};
    return names[item];
}

uint64_t item_bytes(const cs_train_memory *memory, memory_item item) {
    const uint64_t bytes[] = {memory->working,   memory->master,      memory->moments,
                              memory->gradients, memory->activations, memory->buffers,
                              memory->runtime};
    return bytes[item];
}

const char *const tier_names[] = {"device", "host", "disk"};

void put_tiers(cs_json_writer *json, const char *key, const uint64_t bytes[CS_TIER_COUNT]) {
    cs_json_begin_object(json, key);
    for (cs_tier tier = 0; tier < CS_TIER_COUNT; tier++) {
        if (bytes[tier] == CS_UNLIMITED)
            cs_json_put_string(json, tier_names[tier], NULL);
        else
            cs_json_put_count(json, tier_names[tier], bytes[tier]);
    }
    cs_json_end_object(json);
}

void put_tier_items(cs_json_writer *json, const char *key,
                    const cs_train_memory items[CS_TIER_COUNT]) {
    cs_json_begin_object(json, key);
    for (cs_tier tier = 0; tier < CS_TIER_COUNT; tier++) {
        cs_json_begin_object(json, tier_names[tier]);
        for (memory_item item = 0; item < MEMORY_ITEM_COUNT; item++)
            cs_json_put_count(json, item_name(item), item_bytes(&items[tier], item));
        cs_json_end_object(json);
    }
    cs_json_end_object(json);
}

void put_offload(cs_json_writer *json, const cs_footprint *footprint) {
    cs_json_put_string(json, "offload", offload_words[footprint->offload]);
    cs_json_put_count(json, "chunk_bytes", footprint->chunk_size);
}
