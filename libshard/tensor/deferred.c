#include "tensor/deferred.h"

#include "base/crc32c.h"
#include "base/memory.h"
#include "tensor/data_file.h"

/* A file that is read in more stretches than this is not worth every process's memory. */
#define MAX_POOLED_READS 65536

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

/* The first block or member that ends after `offset`. False if there is none. */
static bool find_extent(cs_summed_extent *extent, const cs_data_file *file, uint64_t offset) {
    if (!file->checksums)
        return cs_members_find(extent, &file->members, offset);
    uint64_t block = (offset - file->header_size) / CS_BLOCK_SIZE;
    uint64_t begin = file->header_size + block * CS_BLOCK_SIZE;
    *extent = (cs_summed_extent){begin, CS_MIN(begin + CS_BLOCK_SIZE, file->file.size),
                                 file->checksums[block]};
    return true;
}

static uint32_t remainder_of(const cs_data_file *file, const void *data, size_t size,
                             uint64_t bytes_after) {
    return (file->checksums ? cs_crc_part : cs_crc32_part)(data, size, bytes_after);
}

static cs_status record(cs_deferred *self, cs_partial_checksum read) {
    pthread_mutex_lock(&lock);
    cs_status status = CS_GROW(self->reads, self->count);
    if (status == CS_OK)
        self->reads[self->count++] = read;
    pthread_mutex_unlock(&lock);
    return status;
}

cs_status cs_deferred_add(cs_data_file *file, uint64_t offset, const void *data, size_t size) {
    cs_summed_extent extent;
    for (uint64_t at = offset, end = offset + size;
         at < end && find_extent(&extent, file, at) && extent.begin < end; at = extent.end) {
        cs_partial_checksum read = {CS_MAX(at, extent.begin), .end = CS_MIN(end, extent.end)};
        read.remainder = remainder_of(file, (const char *)data + (read.begin - offset),
                                      read.end - read.begin, extent.end - read.end);
        CS_TRY(record(&file->deferred, read));
    }
    return CS_OK;
}

bool cs_deferred_is_useful(const cs_data_file *file, size_t read) {
    const cs_partial_checksum *part = &file->deferred.reads[read];
    cs_summed_extent extent;
    return file->deferred.count <= MAX_POOLED_READS && find_extent(&extent, file, part->begin) &&
           part->end - part->begin < extent.end - extent.begin;
}

/* Of two that start together, the longer comes first. */
static int compare_places(const void *left, const void *right) {
    const cs_partial_checksum *a = left, *b = right;
    if (a->file != b->file)
        return a->file < b->file ? -1 : 1;
    if (a->begin != b->begin)
        return a->begin < b->begin ? -1 : 1;
    return (a->end < b->end) - (a->end > b->end);
}

void cs_partial_checksums_sort(cs_partial_checksum *items, size_t count) {
    if (count > 1)
        qsort(items, count, sizeof *items, compare_places);
}

/* Sorted records, which are taken from the front. */
typedef struct {
    const cs_partial_checksum *next;
    size_t count;
} queue;

static queue take_before(queue *from, uint64_t offset) {
    queue taken = {from->next, 0};
    for (; from->count > 0 && from->next->begin < offset; from->next++, from->count--)
        taken.count++;
    return taken;
}

/* The remainder of an extent's bytes before `at`. */
typedef struct {
    cs_data_file *file;
    cs_summed_extent extent;
    uint64_t at;
    uint32_t remainder;
} running_sum;

static cs_status read_up_to(running_sum *sum, uint64_t end) {
    if (sum->at == end)
        return CS_OK;
    CS_SCOPED(cs_text) buffer = {0};
    CS_TRY(cs_text_allocate(&buffer, CS_MIN(end - sum->at, CS_MIB)));
    while (sum->at < end) {
        size_t size = CS_MIN(end - sum->at, CS_MIB);
        CS_TRY(cs_file_read(&sum->file->file, sum->at, buffer.data, size));
        sum->at += size;
        sum->remainder ^= remainder_of(sum->file, buffer.data, size, sum->extent.end - sum->at);
    }
    return CS_OK;
}

/* A record that overlaps those before it is left out, since its remainder cannot be divided. */
static cs_status add_record(running_sum *sum, const cs_partial_checksum *part) {
    if (part->begin < sum->at)
        return CS_OK;
    CS_TRY(read_up_to(sum, part->begin));
    sum->remainder ^= part->remainder;
    sum->at = part->end;
    return CS_OK;
}

/* Adds the pooled records that lie between two of this process's own reads. */
static cs_status bridge(running_sum *sum, queue *pooled, uint64_t begin, uint64_t end) {
    queue taken = take_before(pooled, end);
    for (size_t i = 0; i < taken.count; i++) {
        const cs_partial_checksum *part = &taken.next[i];
        if (begin <= part->begin && part->begin < part->end && part->end <= end)
            CS_TRY(add_record(sum, part));
    }
    return CS_OK;
}

static cs_status check_extent(bool *is_sound, cs_data_file *file, cs_summed_extent extent,
                              queue own, queue pooled) {
    running_sum sum = {file, extent, .at = extent.begin};
    uint64_t own_end = extent.begin;
    for (size_t i = 0; i < own.count; i++) {
        CS_TRY(bridge(&sum, &pooled, own_end, own.next[i].begin));
        CS_TRY(add_record(&sum, &own.next[i]));
        own_end = CS_MAX(own_end, own.next[i].end);
    }
    CS_TRY(bridge(&sum, &pooled, own_end, extent.end));
    CS_TRY(read_up_to(&sum, extent.end));
    uint64_t size = extent.end - extent.begin;
    *is_sound =
        (file->checksums ? cs_crc_finish : cs_crc32_finish)(sum.remainder, size) == extent.checksum;
    return CS_OK;
}

static cs_status check_all(cs_data_file *file, queue own, queue pooled) {
    cs_summed_extent extent;
    while (own.count > 0 && find_extent(&extent, file, own.next->begin)) {
        queue reads = take_before(&own, extent.end), theirs = take_before(&pooled, extent.end);
        bool is_sound;
        CS_TRY(check_extent(&is_sound, file, extent, reads, theirs));
        if (!is_sound && theirs.count > 0) /* the fault may be in another process's copy */
            CS_TRY(check_extent(&is_sound, file, extent, reads, (queue){0}));
        if (!is_sound)
            return cs_data_file_refuse(file, extent.begin, extent.end);
    }
    return CS_OK;
}

cs_status cs_deferred_complete(cs_data_file *file, const cs_partial_checksum *pooled,
                               size_t count) {
    cs_deferred *self = &file->deferred;
    cs_partial_checksums_sort(self->reads, self->count);
    cs_status status = check_all(file, (queue){self->reads, self->count}, (queue){pooled, count});
    free(self->reads);
    *self = (cs_deferred){0};
    return status;
}
