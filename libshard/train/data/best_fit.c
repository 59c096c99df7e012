/* From the largest item down, each goes to the fullest bin that has room for it. The bins with the
 * same room form a stack, and a bitmap tells which stacks have any. */
#include "train/data/best_fit.h"

#include "base/memory.h"

enum { NONE = -1, WORD_BITS = 64 };

typedef struct {
    int32_t capacity;
    uint64_t *has_bins;    /* a bit for each amount of room */
    int32_t *tops;         /* by room */
    int32_t *below;        /* by bin */
    int32_t *order, *bins; /* the items from the largest down, and the bin of each item */
} bin_stacks;

static uint64_t bit_of(int32_t room) {
    return (uint64_t)1 << room % WORD_BITS;
}

/* The least room of at least `size` that some bin has, or NONE. */
static int32_t find_room(const bin_stacks *self, int32_t size) {
    uint64_t wanted = ~(bit_of(size) - 1);
    for (int32_t word = size / WORD_BITS; word <= self->capacity / WORD_BITS; word++) {
        if (self->has_bins[word] & wanted)
            return word * WORD_BITS + __builtin_ctzll(self->has_bins[word] & wanted);
        wanted = UINT64_MAX;
    }
    return NONE;
}

static void push(bin_stacks *self, int32_t room, int32_t bin) {
    uint64_t *word = &self->has_bins[room / WORD_BITS];
    self->below[bin] = *word & bit_of(room) ? self->tops[room] : NONE;
    self->tops[room] = bin;
    *word |= bit_of(room);
}

static int32_t pop(bin_stacks *self, int32_t room) {
    int32_t bin = self->tops[room];
    self->tops[room] = self->below[bin];
    if (self->tops[room] == NONE)
        self->has_bins[room / WORD_BITS] &= ~bit_of(room);
    return bin;
}

/* Equal sizes keep their order, so that the result does not depend on the C library. */
static int compare_items(const void *a, const void *b, void *all_sizes) {
    const int32_t *sizes = all_sizes;
    int32_t first = *(const int32_t *)a, second = *(const int32_t *)b;
    return sizes[first] != sizes[second] ? sizes[second] - sizes[first] : first - second;
}

static void fill_bins(int32_t *next, bin_stacks self, const int32_t *sizes, int32_t count) {
    for (int32_t i = 0; i < count; i++)
        self.order[i] = i;
    qsort_r(self.order, (size_t)count, sizeof *self.order, compare_items, (void *)sizes);

    int32_t bin_count = 0;
    for (const int32_t *item = self.order; item < self.order + count; item++) {
        int32_t room = find_room(&self, sizes[*item]);
        self.bins[*item] = room == NONE ? bin_count++ : pop(&self, room);
        push(&self, (room == NONE ? self.capacity : room) - sizes[*item], self.bins[*item]);
    }

    int32_t *firsts = self.below; /* the stacks are done with */
    for (int32_t bin = 0; bin < bin_count; bin++)
        firsts[bin] = NONE;
    for (int32_t item = count - 1; item >= 0; item--) {
        next[item] = firsts[self.bins[item]];
        firsts[self.bins[item]] = item;
    }
}

cs_status cs_best_fit(int32_t *next, const int32_t *sizes, int32_t count, int32_t capacity) {
    bin_stacks self = {.capacity = capacity};
    cs_status status = CS_NEW(self.has_bins, capacity / WORD_BITS + 1);
    if (status == CS_OK)
        status = CS_NEW(self.tops, (size_t)capacity + 1 + 3 * (size_t)count);
    if (status == CS_OK) {
        self.below = self.tops + capacity + 1;
        self.order = self.below + count;
        self.bins = self.order + count;
        fill_bins(next, self, sizes, count);
    }
    free(self.has_bins);
    free(self.tops);
    return status;
}
