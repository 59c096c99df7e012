/* The tokenizer's hash tables. All start zeroed. */
#ifndef CS_TOKENIZER_TABLES_H
#define CS_TOKENIZER_TABLES_H

#include "base/text.h"

#include <string.h>

static inline uint64_t cs_hash_number(uint64_t value) {
    value = (value ^ value >> 32) * 0x9e3779b97f4a7c15u;
    return value ^ value >> 32;
}

static inline uint32_t cs_hash_str(cs_str str) {
    uint64_t hash = str.length, word;
    size_t at = 0;
    for (; at + sizeof word <= str.length; at += sizeof word) {
        memcpy(&word, str.data + at, sizeof word);
        hash = cs_hash_number(hash ^ word);
    }
    for (word = 0; at < str.length; at++)
        word = word << 8 | (uint8_t)str.data[at];
    return (uint32_t)cs_hash_number(hash ^ word << 8);
}

/* From two numbers to one. No number is negative. */
typedef struct {
    struct cs_pair_slot *slots;
    size_t count, capacity;
} cs_pair_map;

cs_status cs_pair_map_put(cs_pair_map *map, int32_t first, int32_t second, int32_t value);
/* -1 if absent. */
int32_t cs_pair_map_get(const cs_pair_map *map, int32_t first, int32_t second);
void cs_pair_map_free(cs_pair_map *map);

/* From strings, which it copies, to numbers that are not negative. */
typedef struct {
    struct cs_string_map_slot *slots;
    size_t count, capacity;
    cs_text keys;
} cs_string_map;

cs_status cs_string_map_put(cs_string_map *map, cs_str key, int32_t value);
/* -1 if absent. */
int32_t cs_string_map_get(const cs_string_map *map, cs_str key);
void cs_string_map_free(cs_string_map *map);

#endif
