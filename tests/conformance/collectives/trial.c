#include "trial.h"

#include "base/memory.h"
#include "cpu/cast.h"
#include "cpu/paths.h"

#include <string.h>

#define GUARD 256
#define POISON 0xff /* a NaN in every dtype */

static const char *const names[] = {"broadcast",         "all_gather",     "exchange",
                                    "all_gather_shards", "reduce_scatter", "all_reduce"};

static size_t width_of(const trial *self) {
    return (size_t)cs_dtype_bytes(self->dtype, 1);
}

/* The arrays of a list differ in length, and every third is empty. */
static size_t shard_of(const trial *self, size_t array) {
    if (self->kind == EXCHANGE)
        return self->length;
    return array % 3 == 1 ? 0 : self->length + array;
}

static size_t length_of(const trial *self, size_t array) {
    bool has_shards = self->kind != BROADCAST && self->kind != ALL_REDUCE;
    return shard_of(self, array) * (size_t)(has_shards ? self->subgroup->size : 1);
}

static int root_of(const trial *self) {
    return (int)(self->seed % (uint32_t)self->subgroup->size);
}

static uint32_t hash(const trial *self, int member, size_t array, size_t index) {
    int rank = self->subgroup->first + member * self->subgroup->stride;
    uint64_t bits = (uint64_t)self->seed << 48 ^ (uint64_t)rank << 36 ^ array << 28 ^ index;
    bits *= 0x9e3779b97f4a7c15u;
    return (uint32_t)((bits ^ bits >> 31) * 0xd6e8feb86659fd93u >> 32);
}

/* Small whole numbers, whose sums are exact in fp32. A GPU may round every partial sum to 16 bits,
 * so there they are exact in bf16 too; a CPU rounds once. */
static float term(const trial *self, int member, size_t array, size_t index) {
    uint32_t bits = hash(self, member, array, index);
    if (self->inexact)
        return (float)bits * 0x1p-32f;
    bool rounds_once = self->dtype == CS_F32 || self->group->device == cs_cpu_device();
    int most = rounds_once ? 256 : CS_MAX(256 / self->subgroup->size, 1);
    return (float)((int)(bits % (uint32_t)(2 * most + 1)) - most);
}

/* Writes, for elements `start` up to `end`, the sums of the terms of `members` from `first`. */
static void write_sums(const trial *self, char *data, size_t array, size_t start, size_t end,
                       int first, int members) {
    float sums[1024];
    for (; start < end; start += CS_LENGTH(sums)) {
        size_t count = CS_MIN(end - start, CS_LENGTH(sums));
        for (size_t i = 0; i < count; i++) {
            sums[i] = 0;
            for (int member = first; member < first + members; member++)
                sums[i] += term(self, member, array, start + i);
        }
        cs_cast(data + start * width_of(self), self->dtype, sums, CS_F32, (int64_t)count, false,
                &(cs_cast_counts){0});
    }
}

/* Shard `place` of `data` gets the bytes that `member` starts with in its shard `origin`. */
static void write_bytes(const trial *self, char *data, size_t array, int place, int member,
                        int origin) {
    size_t size = shard_of(self, array) * width_of(self);
    for (size_t i = 0; i < size; i++)
        data[(size_t)place * size + i] = (char)hash(self, member, array, (size_t)origin * size + i);
}

/* An exchange sends shard m of its first array to rank m, and receives into the second. */
static void write_inputs(const trial *self, char *data, size_t array) {
    int own = self->subgroup->member;
    switch (self->kind) {
    case BROADCAST:
        if (own == root_of(self))
            write_bytes(self, data, array, 0, own, 0);
        break;
    case ALL_GATHER:
    case ALL_GATHER_SHARDS: write_bytes(self, data, array, own, own, own); break;
    case EXCHANGE:
        for (int peer = 0; array == 0 && peer < self->subgroup->size; peer++)
            write_bytes(self, data, 0, peer, own, peer);
        break;
    case REDUCE_SCATTER:
    case ALL_REDUCE: write_sums(self, data, array, 0, length_of(self, array), own, 1); break;
    }
}

/* Over the inputs. What may be anything is copied from the actual results. */
static void write_results(const trial *self, char *data, size_t array) {
    int own = self->subgroup->member, size = self->subgroup->size;
    size_t shard = shard_of(self, array);
    if (self->kind == REDUCE_SCATTER || self->inexact)
        memcpy(data, self->after + self->starts[array], length_of(self, array) * width_of(self));
    switch (self->kind) {
    case BROADCAST: write_bytes(self, data, array, 0, root_of(self), 0); break;
    case ALL_GATHER:
    case ALL_GATHER_SHARDS:
        for (int member = 0; member < size; member++)
            write_bytes(self, data, array, member, member, member);
        break;
    case EXCHANGE:
        for (int peer = 0; array == 1 && peer < size; peer++)
            write_bytes(self, data, 0, peer, peer, own);
        break;
    case REDUCE_SCATTER:
        write_sums(self, data, array, (size_t)own * shard, (size_t)(own + 1) * shard, 0, size);
        break;
    case ALL_REDUCE:
        if (!self->inexact)
            write_sums(self, data, array, 0, shard, 0, size);
        break;
    }
}

cs_status trial_prepare(trial *self, cs_group *group) {
    self->group = group;
    if (self->kind != ALL_GATHER_SHARDS && self->kind != REDUCE_SCATTER)
        self->count = self->kind == EXCHANGE ? 2 : 1;
    /* Arrays are aligned to their elements, and mostly to no more. */
    self->size = GUARD + self->seed % 4 * width_of(self);
    for (size_t array = 0; array < self->count; array++) {
        self->starts[array] = self->size;
        self->size += length_of(self, array) * width_of(self) + GUARD;
    }
    cs_device *device = group->device;
    CS_TRY(device->kernels->alloc(device, (void **)&self->memory, self->size));
    CS_TRY(device->kernels->alloc_pinned(device, (void **)&self->before, self->size));
    CS_TRY(device->kernels->alloc_pinned(device, (void **)&self->after, self->size));
    memset(self->before, POISON, self->size);
    CS_TRY(device->kernels->upload(device, self->memory, self->before, self->size));
    CS_TRY(device->kernels->finish(device));
    for (size_t array = 0; array < self->count; array++)
        write_inputs(self, self->before + self->starts[array], array);
    return CS_OK;
}

/* Each shard travels as two messages, which must match in order. */
static cs_status start_exchange(const trial *self, cs_comm *comm) {
    size_t most = 2 * (size_t)self->subgroup->size, count = 0, cut = self->length / 2;
    cs_message *sends;
    CS_TRY(CS_NEW(sends, 2 * most));
    cs_message *receives = sends + most;
    for (size_t i = 0; i < most; i++) {
        size_t offset = i / 2 * self->length + i % 2 * cut, size = i % 2 ? self->length - cut : cut;
        if (size == 0)
            continue;
        sends[count] = (cs_message){(int)(i / 2), self->memory + self->starts[0] + offset, size};
        receives[count++] =
            (cs_message){(int)(i / 2), self->memory + self->starts[1] + offset, size};
    }
    cs_status status = comm->collectives->exchange(comm, sends, count, receives, count);
    free(sends);
    return status;
}

static cs_status start_operation(const trial *self, cs_comm *comm) {
    static cs_sharded_array arrays[MAX_ARRAYS]; /* the next trial reuses the list */
    for (size_t array = 0; array < self->count; array++)
        arrays[array] =
            (cs_sharded_array){self->memory + self->starts[array], shard_of(self, array)};
    const cs_collectives *table = comm->collectives;
    cs_subgroup *handle = self->subgroup->handle;
    switch (self->kind) {
    case BROADCAST: return table->broadcast(comm, arrays[0].data, self->length, root_of(self));
    case ALL_GATHER: return table->all_gather(comm, arrays[0].data, self->length);
    case EXCHANGE: return start_exchange(self, comm);
    case ALL_GATHER_SHARDS:
        return table->all_gather_shards(comm, handle, arrays, self->count, self->dtype);
    case REDUCE_SCATTER: return table->reduce_scatter(comm, handle, arrays, self->count);
    default: return table->all_reduce(comm, handle, arrays[0].data, self->length, self->dtype);
    }
}

cs_status trial_start(trial *self) {
    cs_device *device = self->group->device;
    cs_comm *comm = self->group->comm;
    CS_TRY(device->kernels->upload(device, self->memory, self->before, self->size));
    CS_TRY(start_operation(self, comm));
    return comm->collectives->record_event(comm, &self->event);
}

cs_status trial_collect(trial *self) {
    cs_device *device = self->group->device;
    CS_TRY(device->kernels->download(device, self->after, self->memory, self->size));
    return device->kernels->zero(device, self->memory, self->size);
}

cs_status trial_check(trial *self) {
    char *expected = self->before;
    for (size_t array = 0; array < self->count; array++)
        write_results(self, expected + self->starts[array], array);
    if (memcmp(self->after, expected, self->size) == 0)
        return CS_OK;
    size_t at = 0, array = 0;
    while (self->after[at] == expected[at])
        at++;
    while (array + 1 < self->count && self->starts[array + 1] <= at)
        array++;
    return cs_fail(
        CS_INVALID,
        "%s of %zu %s in a subgroup of %d with stride %d: byte %td of array %zu of %zu is "
        "0x%02hhx, not 0x%02hhx",
        names[self->kind], self->length, cs_dtype_name(self->dtype), self->subgroup->size,
        self->subgroup->stride, (ptrdiff_t)at - (ptrdiff_t)self->starts[array], array, self->count,
        (unsigned char)self->after[at], (unsigned char)expected[at]);
}

void trial_free(trial *self) {
    if (!self->group)
        return;
    cs_device *device = self->group->device;
    device->kernels->free(device, self->memory);
    device->kernels->free_pinned(device, self->before);
    device->kernels->free_pinned(device, self->after);
    *self = (trial){0};
}
