/* Open addressing with linear probing, at most half full. Slots hold their value plus one, so
 * that a zeroed slot is empty. */
#include "train/tokenizer/tables.h"

#include "base/memory.h"

enum { LEAST_CAPACITY = 16 };

struct cs_pair_slot {
    int32_t first, second;
    uint32_t stored;
};

struct cs_string_map_slot {
    uint32_t hash, offset, length, stored;
};

static struct cs_pair_slot *find_pair(const cs_pair_map *map, int32_t first, int32_t second) {
    for (size_t at = cs_hash_number((uint64_t)first << 32 | (uint32_t)second);; at++) {
        struct cs_pair_slot *slot = &map->slots[at & (map->capacity - 1)];
        if (!slot->stored || (slot->first == first && slot->second == second))
            return slot;
    }
}

static cs_status grow_pairs(cs_pair_map *map) {
    cs_pair_map grown = {.count = map->count,
                         .capacity = CS_MAX(2 * map->capacity, LEAST_CAPACITY)};
    CS_TRY(CS_NEW(grown.slots, grown.capacity));
    for (size_t i = 0; i < map->capacity; i++)
        if (map->slots[i].stored)
            *find_pair(&grown, map->slots[i].first, map->slots[i].second) = map->slots[i];
    free(map->slots);
    *map = grown;
    return CS_OK;
}

cs_status cs_pair_map_put(cs_pair_map *map, int32_t first, int32_t second, int32_t value) {
    if (2 * map->count >= map->capacity)
        CS_TRY(grow_pairs(map));
    struct cs_pair_slot *slot = find_pair(map, first, second);
    map->count += !slot->stored;
    *slot = (struct cs_pair_slot){first, second, (uint32_t)value + 1};
    return CS_OK;
}

int32_t cs_pair_map_get(const cs_pair_map *map, int32_t first, int32_t second) {
    return map->count ? (int32_t)((int64_t)find_pair(map, first, second)->stored - 1) : -1;
}

void cs_pair_map_free(cs_pair_map *map) {
    free(map->slots);
    *map = (cs_pair_map){0};
}

static struct cs_string_map_slot *find_key(const cs_string_map *map, cs_str key, uint32_t hash) {
    for (size_t at = hash;; at++) {
        struct cs_string_map_slot *slot = &map->slots[at & (map->capacity - 1)];
        if (!slot->stored || (slot->hash == hash && slot->length == key.length &&
                              memcmp(map->keys.data + slot->offset, key.data, key.length) == 0))
            return slot;
    }
}

static cs_status grow_strings(cs_string_map *map) {
    cs_string_map grown = *map;
    grown.capacity = CS_MAX(2 * map->capacity, LEAST_CAPACITY);
    CS_TRY(CS_NEW(grown.slots, grown.capacity));
    for (size_t i = 0; i < map->capacity; i++) {
        const struct cs_string_map_slot *slot = &map->slots[i];
        if (slot->stored) {
            cs_str key = {map->keys.data + slot->offset, slot->length};
            *find_key(&grown, key, slot->hash) = *slot;
        }
    }
    free(map->slots);
    *map = grown;
    return CS_OK;
}

cs_status cs_string_map_put(cs_string_map *map, cs_str key, int32_t value) {
    if (2 * map->count >= map->capacity)
        CS_TRY(grow_strings(map));
    size_t offset = map->keys.length;
    if (offset + key.length > UINT32_MAX)
        return cs_fail(CS_UNSUPPORTED, "the tokens are too long to be real");
    cs_text_append(&map->keys, key.data, key.length);
    CS_TRY(cs_text_status(&map->keys));
    uint32_t hash = cs_hash_str(key);
    struct cs_string_map_slot *slot = find_key(map, key, hash);
    map->count += !slot->stored;
    *slot = (struct cs_string_map_slot){hash, (uint32_t)offset, (uint32_t)key.length,
                                        (uint32_t)value + 1};
    return CS_OK;
}

int32_t cs_string_map_get(const cs_string_map *map, cs_str key) {
    if (map->count == 0)
        return -1;
    return (int32_t)((int64_t)find_key(map, key, cs_hash_str(key))->stored - 1);
}

void cs_string_map_free(cs_string_map *map) {
    free(map->slots);
    cs_text_free(&map->keys);
    *map = (cs_string_map){0};
}
