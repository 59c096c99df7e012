#include "tensor/members.h"

#include "base/memory.h"

#include <inttypes.h>
#include <isa-l/crc.h>
#include <string.h>

#define ONE 0x80000000u
#define POLYNOMIAL 0xedb88320u
/* Reads that are shorter or more scattered than this are left for the end of the pass. */
#define MIN_STRETCH 4096
#define MAX_STRETCHES 4096

typedef struct {
    uint64_t begin, end;
} stretch;

typedef struct cs_member {
    stretch extent;
    uint32_t crc;
    _Atomic uint32_t remainder; /* of the stretches seen */
    stretch *seen;              /* in order, with gaps between them */
    size_t seen_count;
    atomic_bool is_touched;
    bool is_sound;
} member;

static pthread_mutex_t seen_lock = PTHREAD_MUTEX_INITIALIZER;

static uint32_t multiply(uint32_t a, uint32_t b) {
    uint32_t product = 0;
    for (; a != 0; a <<= 1, b = (b >> 1) ^ (POLYNOMIAL & (0u - (b & 1))))
        product ^= b & (0u - (a >> 31));
    return product;
}

/* As cs_crc_shift, for this polynomial. */
static uint32_t shift(uint32_t remainder, uint64_t bytes) {
    for (uint32_t square = ONE >> 8; bytes != 0; bytes >>= 1, square = multiply(square, square))
        if (bytes & 1)
            remainder = multiply(remainder, square);
    return remainder;
}

uint32_t cs_crc32_part(const void *data, size_t size, uint64_t bytes_after) {
    return shift(~crc32_gzip_refl(~0u, data, size), bytes_after);
}

uint32_t cs_crc32_finish(uint32_t remainder, uint64_t size) {
    return ~(remainder ^ shift(~0u, size));
}

static void add_share(member *self, stretch part, const void *data) {
    self->remainder ^= cs_crc32_part(data, part.end - part.begin, self->extent.end - part.end);
}

static uint32_t crc_of(const member *self) {
    return cs_crc32_finish(self->remainder, self->extent.end - self->extent.begin);
}

/* The index of the first member that ends after `offset`. */
static size_t first_after(const cs_members *members, uint64_t offset) {
    size_t low = 0;
    for (size_t high = members->count; low < high;) {
        size_t middle = (low + high) / 2;
        if (members->items[middle].extent.end > offset)
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

bool cs_members_find(cs_summed_extent *extent, const cs_members *members, uint64_t offset) {
    size_t at = first_after(members, offset);
    if (at == members->count)
        return false;
    const member *found = &members->items[at];
    *extent = (cs_summed_extent){found->extent.begin, found->extent.end, found->crc};
    return true;
}

cs_status cs_members_add(cs_members *members, uint64_t offset, uint64_t size, uint32_t crc) {
    if (size == 0)
        return CS_OK;
    size_t at = first_after(members, offset);
    if (at < members->count && members->items[at].extent.begin < offset + size) {
        const member *other = &members->items[at];
        if (other->extent.begin == offset && other->extent.end == offset + size &&
            other->crc == crc)
            return CS_OK;
        return cs_fail(CS_DAMAGED, "two members overlap at byte %" PRIu64, offset);
    }
    CS_TRY(CS_GROW(members->items, members->count));
    member *place = &members->items[at];
    memmove(place + 1, place, (members->count++ - at) * sizeof *place);
    *place = (member){.extent = {offset, offset + size}, .crc = crc};
    return CS_OK;
}

void cs_members_free(cs_members *members) {
    for (size_t i = 0; i < members->count; i++)
        free(members->items[i].seen);
    free(members->items);
    *members = (cs_members){0};
}

/* Records `part` as seen, unless some of it has been or there is no room to. */
static bool claim(member *self, stretch part) {
    size_t at = self->seen_count;
    while (at > 0 && self->seen[at - 1].begin >= part.end)
        at--;
    if (at > 0 && self->seen[at - 1].end > part.begin)
        return false;
    bool joins_left = at > 0 && self->seen[at - 1].end == part.begin;
    bool joins_right = at < self->seen_count && self->seen[at].begin == part.end;
    if (!joins_left && !joins_right &&
        (self->seen_count == MAX_STRETCHES || CS_GROW(self->seen, self->seen_count) != CS_OK))
        return false;
    size_t first = at - joins_left, rest = at + joins_right;
    stretch joined = {joins_left ? self->seen[first].begin : part.begin,
                      joins_right ? self->seen[at].end : part.end};
    memmove(self->seen + first + 1, self->seen + rest, (self->seen_count - rest) * sizeof joined);
    self->seen[first] = joined;
    self->seen_count = self->seen_count + 1 - joins_left - joins_right;
    return true;
}

void cs_members_tally(cs_members *members, uint64_t offset, const void *data, size_t size) {
    for (size_t i = first_after(members, offset); size > 0 && i < members->count; i++) {
        member *self = &members->items[i];
        if (self->extent.begin >= offset + size)
            break;
        stretch part = {CS_MAX(offset, self->extent.begin),
                        CS_MIN(offset + size, self->extent.end)};
        if (!self->is_touched)
            self->is_touched = true;
        if (part.end - part.begin < CS_MIN(MIN_STRETCH, self->extent.end - self->extent.begin))
            continue;
        pthread_mutex_lock(&seen_lock);
        bool is_new = !self->is_sound && claim(self, part);
        pthread_mutex_unlock(&seen_lock);
        if (is_new)
            add_share(self, part, (const char *)data + (part.begin - offset));
    }
}

void cs_members_tally_written(cs_members *members, uint64_t offset, const void *data, size_t size) {
    size_t at = first_after(members, offset);
    if (at < members->count)
        add_share(&members->items[at], (stretch){offset, offset + size}, data);
}

uint32_t cs_members_written(const cs_members *members, uint64_t offset) {
    return crc_of(&members->items[first_after(members, offset)]);
}

void cs_members_remember(cs_members *members, cs_memo *memo) {
    for (member *self = members->items; self != members->items + members->count; self++) {
        for (size_t i = 0; CS_MEMO_HAS(memo, self->seen, self->seen_count, i); i++)
            CS_MEMO(memo, self->seen[i]);
        CS_MEMO(memo, self->remainder);
        CS_MEMO(memo, self->is_touched);
        CS_MEMO(memo, self->is_sound);
    }
}

void cs_members_touch_all(cs_members *members) {
    for (size_t i = 0; i < members->count; i++)
        members->items[i].is_touched = true;
}

static cs_status read_gap(member *self, cs_file *file, stretch gap) {
    CS_SCOPED(cs_text) buffer = {0};
    CS_TRY(cs_text_allocate(&buffer, CS_MIN(gap.end - gap.begin, CS_MIB)));
    for (uint64_t at = gap.begin; at < gap.end; at += CS_MIB) {
        stretch part = {at, CS_MIN(at + CS_MIB, gap.end)};
        CS_TRY(cs_file_read(file, at, buffer.data, part.end - at));
        add_share(self, part, buffer.data);
    }
    return CS_OK;
}

/* Settles `is_sound`, and forgets what was seen. */
static cs_status complete(member *self, cs_file *file) {
    cs_status status = CS_OK;
    for (size_t i = 0; status == CS_OK && i <= self->seen_count; i++)
        status = read_gap(self, file,
                          (stretch){i > 0 ? self->seen[i - 1].end : self->extent.begin,
                                    i < self->seen_count ? self->seen[i].begin : self->extent.end});
    uint32_t crc = crc_of(self);
    free(self->seen);
    *self = (member){self->extent, self->crc, .is_sound = status == CS_OK && crc == self->crc};
    return status;
}

cs_status cs_members_check(cs_members *members, cs_file *file) {
    size_t bad = 0;
    stretch first = {0, 0};
    for (size_t i = 0; i < members->count; i++) {
        member *self = &members->items[i];
        if (!self->is_touched || self->is_sound)
            continue;
        CS_TRY(complete(self, file));
        if (!self->is_sound && bad++ == 0)
            first = self->extent;
    }
    if (bad == 0)
        return CS_OK;
    cs_label more = cs_label_printf(" and in %zu more members", bad - 1);
    return cs_fail(CS_DAMAGED,
                   "%s: CRC-32 mismatch in bytes %" PRIu64 "..%" PRIu64
                   "%s; the file is damaged, so restore it from a copy",
                   file->path, first.begin, first.end, bad > 1 ? more.text : "");
}

cs_status cs_member_check_now(cs_file *file, uint64_t offset, uint64_t size, uint32_t crc) {
    member only = {{offset, offset + size}, crc, .is_touched = true};
    return cs_members_check(&(cs_members){&only, 1}, file);
}
