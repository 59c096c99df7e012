/* A word starts as a linked list with one symbol for each character, and neighbours are merged
 * until no pair is among the model's merges. Most words recur, so short ones are cached. A heap
 * gives the pair to merge next: the one of lowest rank, and the leftmost among equals. */
#include "train/tokenizer/bpe.h"

#include "base/memory.h"

enum { CACHE_SLOTS = 1 << 15, CACHED_BYTES = 30, CACHED_IDS = 8, NONE = -1 };

typedef struct {
    uint8_t length, count;
    char text[CACHED_BYTES];
    int32_t ids[CACHED_IDS];
} cached_word;

typedef struct {
    int32_t id; /* NONE once merged into the one before */
    int32_t previous, next;
} symbol;

struct cs_merger {
    const cs_bpe *bpe;
    symbol *symbols;
    uint64_t *heap; /* rank in the high half, the left symbol in the low half */
    size_t heap_count, capacity;
    int32_t symbol_count;
    cached_word cache[CACHE_SLOTS]; /* a new word replaces the one in its slot */
};

cs_status cs_merger_create(cs_merger **merger, const cs_bpe *bpe) {
    CS_TRY(CS_NEW(*merger, 1));
    (*merger)->bpe = bpe;
    return CS_OK;
}

void cs_merger_free(cs_merger *merger) {
    if (!merger)
        return;
    free(merger->symbols);
    free(merger->heap);
    free(merger);
}

cs_status cs_tokens_append(cs_tokens *tokens, const int32_t *ids, size_t count) {
    if (tokens->count + count > tokens->capacity) {
        size_t capacity = CS_MAX(tokens->count + count, 2 * tokens->capacity);
        int32_t *grown = reallocarray(tokens->ids, capacity, sizeof *grown);
        if (!grown)
            return cs_out_of_memory();
        tokens->ids = grown;
        tokens->capacity = capacity;
    }
    for (size_t i = 0; i < count; i++)
        tokens->ids[tokens->count++] = ids[i];
    return CS_OK;
}

/* A byte gives at most one symbol, and a merge adds at most one entry to the heap. */
static cs_status reserve(cs_merger *merger, size_t bytes) {
    if (bytes <= merger->capacity)
        return CS_OK;
    if (bytes > INT32_MAX)
        return cs_fail(CS_UNSUPPORTED, "a word is %s long", cs_size_label(bytes).text);
    free(merger->symbols);
    free(merger->heap);
    merger->heap = NULL;
    merger->capacity = 0;
    CS_TRY(CS_NEW(merger->symbols, bytes));
    CS_TRY(CS_NEW(merger->heap, 2 * bytes));
    merger->capacity = bytes;
    return CS_OK;
}

static void add_symbol(cs_merger *merger, int32_t id) {
    int32_t at = merger->symbol_count++;
    merger->symbols[at] = (symbol){id, at - 1, NONE};
    if (at > 0)
        merger->symbols[at - 1].next = at;
}

static bool add_bytes(cs_merger *merger, cs_str character) {
    for (size_t i = 0; i < character.length; i++)
        if (merger->bpe->byte_ids[(uint8_t)character.data[i]] < 0)
            return false;
    for (size_t i = 0; i < character.length; i++)
        add_symbol(merger, merger->bpe->byte_ids[(uint8_t)character.data[i]]);
    return true;
}

/* Makes a word's first symbols. As in `tokenizers`, the token for an unknown character is added
 * only at the next character that does not fall back to bytes. */
static cs_status make_symbols(cs_merger *merger, cs_str word) {
    const cs_bpe *bpe = merger->bpe;
    bool unknown_waits = false;
    merger->symbol_count = 0;
    for (size_t at = 0; at < word.length; at += cs_char_length(word.data[at])) {
        cs_str character = {word.data + at, cs_char_length(word.data[at])};
        int32_t id = cs_string_map_get(&bpe->vocabulary, character);
        if (id < 0 && (add_bytes(merger, character) || bpe->unknown == CS_NO_UNKNOWN))
            continue;
        if (id < 0 && bpe->unknown == CS_UNKNOWN_NOT_IN_VOCABULARY)
            return cs_fail(CS_DAMAGED, "neither U+%04X nor the unk_token is in the vocabulary",
                           (unsigned)cs_char_at(character.data));
        if (unknown_waits && (id >= 0 || !bpe->fuse_unknown))
            add_symbol(merger, bpe->unknown);
        unknown_waits = id < 0;
        if (id >= 0)
            add_symbol(merger, id);
    }
    if (unknown_waits)
        add_symbol(merger, bpe->unknown);
    return CS_OK;
}

static int32_t rank_at(const cs_merger *merger, int32_t left) {
    const symbol *symbols = merger->symbols;
    if (left == NONE || symbols[left].id == NONE || symbols[left].next == NONE)
        return NONE;
    return cs_pair_map_get(&merger->bpe->ranks, symbols[left].id, symbols[symbols[left].next].id);
}

static void offer_pair(cs_merger *merger, int32_t left) {
    int32_t rank = rank_at(merger, left);
    if (rank == NONE)
        return;
    uint64_t *heap = merger->heap, entry = (uint64_t)rank << 32 | (uint32_t)left;
    size_t at = merger->heap_count++;
    for (; at > 0 && heap[(at - 1) / 2] > entry; at = (at - 1) / 2)
        heap[at] = heap[(at - 1) / 2];
    heap[at] = entry;
}

static uint64_t take_pair(cs_merger *merger) {
    size_t count = --merger->heap_count, at = 0;
    uint64_t *heap = merger->heap, top = heap[0], last = heap[count];
    for (size_t child = 1; child < count; at = child, child = 2 * at + 1) {
        child += child + 1 < count && heap[child + 1] < heap[child];
        if (heap[child] >= last)
            break;
        heap[at] = heap[child];
    }
    heap[at] = last;
    return top;
}

static cs_status merge(cs_tokens *tokens, cs_merger *merger, cs_str word) {
    CS_TRY(reserve(merger, word.length));
    CS_TRY(make_symbols(merger, word));
    symbol *symbols = merger->symbols;
    const int32_t *merged = merger->bpe->merged;
    for (int32_t left = 0; left < merger->symbol_count; left++)
        offer_pair(merger, left);
    while (merger->heap_count > 0) {
        uint64_t entry = take_pair(merger);
        int32_t left = (int32_t)(entry & UINT32_MAX), rank = rank_at(merger, left);
        if (rank == NONE || merged[rank] != merged[entry >> 32])
            continue; /* one of the two has been merged since */
        symbol *right = &symbols[symbols[left].next];
        symbols[left].id = merged[rank];
        symbols[left].next = right->next;
        right->id = NONE;
        if (right->next != NONE)
            symbols[right->next].previous = left;
        offer_pair(merger, symbols[left].previous);
        offer_pair(merger, left);
    }
    for (int32_t at = merger->symbol_count > 0 ? 0 : NONE; at != NONE; at = symbols[at].next)
        CS_TRY(cs_tokens_append(tokens, &symbols[at].id, 1));
    return CS_OK;
}

static cs_status merge_cached(cs_tokens *tokens, cs_merger *merger, cs_str word) {
    if (word.length > CACHED_BYTES)
        return merge(tokens, merger, word);
    cached_word *slot = &merger->cache[cs_hash_str(word) % CACHE_SLOTS];
    if (slot->length == word.length && memcmp(slot->text, word.data, word.length) == 0)
        return cs_tokens_append(tokens, slot->ids, slot->count);
    size_t first = tokens->count;
    CS_TRY(merge(tokens, merger, word));
    size_t count = tokens->count - first;
    if (count > 0 && count <= CACHED_IDS) {
        slot->length = (uint8_t)word.length;
        slot->count = (uint8_t)count;
        memcpy(slot->text, word.data, word.length);
        memcpy(slot->ids, tokens->ids + first, count * sizeof *slot->ids);
    }
    return CS_OK;
}

static bool is_token(const cs_bpe *bpe, cs_char code) {
    char bytes[4];
    return cs_string_map_get(&bpe->vocabulary, (cs_str){bytes, cs_char_write(bytes, code)}) >= 0;
}

/* A character that is neither a token nor given as bytes may be dropped or fused. */
bool cs_bpe_separates(const cs_bpe *bpe, cs_char left, cs_char right) {
    return cs_pair_map_get(&bpe->bigrams, left, right) < 0 &&
           (bpe->bytes_stand_alone || (is_token(bpe, left) && is_token(bpe, right)));
}

/* A long word, which is a whole text if nothing has split it, goes in parts that can be cached. */
static cs_status merge_in_parts(cs_tokens *tokens, cs_merger *merger, cs_str word) {
    size_t start = 0;
    cs_char left = cs_char_at(word.data);
    for (size_t at = cs_char_length(*word.data); at < word.length;
         at += cs_char_length(word.data[at])) {
        cs_char right = cs_char_at(word.data + at);
        if (cs_bpe_separates(merger->bpe, left, right)) {
            CS_TRY(merge_cached(tokens, merger, (cs_str){word.data + start, at - start}));
            start = at;
        }
        left = right;
    }
    return merge_cached(tokens, merger, (cs_str){word.data + start, word.length - start});
}

cs_status cs_merge_word(cs_tokens *tokens, cs_merger *merger, cs_str word) {
    int32_t id =
        merger->bpe->ignore_merges ? cs_string_map_get(&merger->bpe->vocabulary, word) : NONE;
    if (id != NONE)
        return cs_tokens_append(tokens, &id, 1);
    return (word.length > CACHED_BYTES ? merge_in_parts : merge_cached)(tokens, merger, word);
}
