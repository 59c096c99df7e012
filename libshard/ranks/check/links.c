/* Checking and timing the ways by which data reaches a device: copies, and collectives. */
#include "base/clock.h"
#include "base/dtype.h"
#include "base/memory.h"
#include "cpu/cast.h"
#include "random.h"
#include "ranks/check/checks.h"
#include "ranks/comm/group.h"

#include <math.h>
#include <string.h>

/* A transfer is large enough to reach its link's rate and to outgrow a GPU's cache, unless memory
 * is short. The best of a few rounds counts, since the first pays for setting the link up. */
#define MOST_BYTES (256 * CS_MIB)
#define SHARE_OF_FREE 32
#define ROUNDS 3
#define TRANSFERS_A_ROUND 4

typedef struct {
    cs_device *device;
    size_t size;     /* of each of the three arrays */
    void *host;      /* pinned */
    void *from, *to; /* on the device */

    cs_group *group; /* NULL for copies */
    cs_subgroup *everyone;
    size_t shard;   /* a rank's elements in a collective's array */
    cs_dtype dtype; /* of those elements */
} link_test;

typedef cs_status transfer_fn(const link_test *self);

static cs_status find_size(uint64_t *size, cs_device *device) {
    cs_device_usage usage;
    CS_TRY(device->kernels->measure(device, &usage));
    *size = CS_MAX(CS_MIN(usage.free / SHARE_OF_FREE, MOST_BYTES) / CS_MIB, 1) * CS_MIB;
    return CS_OK;
}

static cs_status allocate(link_test *self) {
    cs_device *device = self->device;
    CS_TRY(device->kernels->alloc_pinned(device, &self->host, self->size));
    CS_TRY(device->kernels->alloc(device, &self->from, self->size));
    return device->kernels->alloc(device, &self->to, self->size);
}

static void release(link_test *self) {
    cs_device *device = self->device;
    device->kernels->finish(device);
    device->kernels->free_pinned(device, self->host);
    device->kernels->free(device, self->from);
    device->kernels->free(device, self->to);
}

static cs_status finish(const link_test *self) {
    if (self->group)
        CS_TRY(self->group->comm->collectives->wait(self->group->comm));
    return self->device->kernels->finish(self->device);
}

/* In bytes a second, where one transfer moves `bytes`. */
static cs_status measure_rate(double *rate, const link_test *self, transfer_fn *transfer,
                              double bytes) {
    *rate = 0;
    for (int round = 0; round < ROUNDS; round++) {
        double start = cs_now();
        for (int i = 0; i < TRANSFERS_A_ROUND; i++)
            CS_TRY(transfer(self));
        CS_TRY(finish(self));
        *rate = fmax(*rate, TRANSFERS_A_ROUND * bytes / (cs_now() - start));
    }
    return CS_OK;
}

/* ---- Copies ---- */

static cs_status upload(const link_test *self) {
    return self->device->kernels->upload(self->device, self->from, self->host, self->size);
}

static cs_status copy(const link_test *self) {
    return self->device->kernels->copy(self->device, self->to, self->from, self->size);
}

static cs_status download(const link_test *self) {
    return self->device->kernels->download(self->device, self->host, self->to, self->size);
}

static cs_status make_round_trip(cs_copy_rates *rates, link_test *self) {
    CS_TRY(allocate(self));
    uint64_t *words = self->host;
    size_t count = self->size / sizeof *words, wrong = 0;
    for (size_t i = 0; i < count; i++)
        words[i] = cs_random(0, i);
    CS_TRY(measure_rate(&rates->upload, self, upload, (double)self->size));
    CS_TRY(measure_rate(&rates->memory, self, copy, 2 * (double)self->size));
    memset(words, 0, self->size);
    CS_TRY(measure_rate(&rates->download, self, download, (double)self->size));
    for (size_t i = 0; i < count; i++)
        wrong += words[i] != cs_random(0, i);
    if (wrong > 0)
        return cs_fail(CS_DAMAGED, "%zu of %zu words changed on their way to the GPU and back",
                       wrong, count);
    return CS_OK;
}

cs_status cs_check_copies(cs_copy_rates *rates, cs_device *device) {
    uint64_t size;
    CS_TRY(find_size(&size, device));
    link_test self = {device, .size = size};
    cs_status status = make_round_trip(rates, &self);
    release(&self);
    return status;
}

/* ---- Collectives ----
 *
 * Each rank starts with its own values in both `from` and `to`, a shard for every rank, and the
 * result lands in `to`. */

#define CHECKED_ELEMENTS ((size_t)1 << 17) /* at most, in all shards together */
#define ADDENDS 8

/* Whole numbers below 16, and at any one index only ADDENDS ranks have more than 0. So every sum is
 * exact in bf16, in whatever order it is taken and however many ranks there are. */
static float value_at(const link_test *self, size_t rank, size_t index) {
    bool adds = (rank + index) % (size_t)self->group->size < ADDENDS;
    return adds ? (float)(1 + cs_random(rank, index) % 15) : 0;
}

static size_t elements_of(const link_test *self) {
    return self->shard * (size_t)self->group->size;
}

static size_t bytes_of(const link_test *self, size_t elements) {
    return cs_dtype_bytes(self->dtype, (int64_t)elements);
}

static cs_status broadcast(const link_test *self) {
    return CS_COLLECTIVE(self->group, broadcast, self->to, bytes_of(self, elements_of(self)), 0);
}

static cs_status all_gather(const link_test *self) {
    return CS_COLLECTIVE(self->group, all_gather, self->to, bytes_of(self, self->shard));
}

/* Between all pairs, as when a checkpoint is loaded: each rank sends its own shard to everyone. */
static cs_status exchange(const link_test *self) {
    size_t ranks = (size_t)self->group->size, size = bytes_of(self, self->shard);
    cs_message *messages;
    CS_TRY(CS_NEW(messages, 2 * ranks));
    char *own = (char *)self->from + (size_t)self->group->rank * size;
    for (size_t peer = 0; peer < ranks; peer++) {
        messages[peer] = (cs_message){(int)peer, own, size};
        messages[ranks + peer] = (cs_message){(int)peer, (char *)self->to + peer * size, size};
    }
    cs_status status =
        CS_COLLECTIVE(self->group, exchange, messages, ranks, messages + ranks, ranks);
    free(messages);
    return status;
}

static cs_status all_gather_shards(const link_test *self) {
    cs_sharded_array array = {self->to, self->shard};
    return CS_COLLECTIVE(self->group, all_gather_shards, self->everyone, &array, 1, self->dtype);
}

static cs_status reduce_scatter(const link_test *self) {
    cs_sharded_array array = {self->to, self->shard};
    return CS_COLLECTIVE(self->group, reduce_scatter, self->everyone, &array, 1);
}

static cs_status all_reduce(const link_test *self) {
    return CS_COLLECTIVE(self->group, all_reduce, self->everyone, self->to, elements_of(self),
                         self->dtype);
}

static cs_status send_to_next(const link_test *self) {
    int rank = self->group->rank, ranks = self->group->size;
    cs_message send = {(rank + 1) % ranks, self->from, self->size};
    cs_message receive = {(rank + ranks - 1) % ranks, self->to, self->size};
    return CS_COLLECTIVE(self->group, exchange, &send, 1, &receive, 1);
}

/* What a collective leaves in each shard: rank 0's values, those of the shard's owner, or sums. */
typedef enum { ROOT_VALUES, OWNER_VALUES, SUMS, SUMS_IN_OWN_SHARD } outcome;

typedef struct {
    const char *name;
    transfer_fn *start;
    cs_dtype dtype;
    outcome leaves;
} collective;

static const collective collectives[] = {
    {"broadcast", broadcast, CS_F32, ROOT_VALUES},
    {"all_gather", all_gather, CS_F32, OWNER_VALUES},
    {"exchange", exchange, CS_F32, OWNER_VALUES},
    {"all_gather_shards", all_gather_shards, CS_BF16, OWNER_VALUES},
    {"reduce_scatter", reduce_scatter, CS_F32, SUMS_IN_OWN_SHARD},
    {"all_reduce", all_reduce, CS_F32, SUMS},
    {"all_reduce", all_reduce, CS_BF16, SUMS},
    {"all_reduce", all_reduce, CS_F16, SUMS},
};

static float expected_at(const link_test *self, outcome leaves, size_t index) {
    if (leaves == ROOT_VALUES || leaves == OWNER_VALUES)
        return value_at(self, leaves == OWNER_VALUES ? index / self->shard : 0, index);
    size_t ranks = (size_t)self->group->size;
    float sum = 0;
    for (size_t addend = 0; addend < CS_MIN(ranks, ADDENDS); addend++)
        sum += value_at(self, (addend + ranks - index % ranks) % ranks, index);
    return sum;
}

/* Leaves the result in `host`. */
static cs_status run_collective(const link_test *self, const collective *chosen) {
    cs_device *device = self->device;
    size_t size = bytes_of(self, elements_of(self));
    for (size_t i = 0; i < elements_of(self); i++) {
        float value = value_at(self, (size_t)self->group->rank, i);
        cs_cast((char *)self->host + bytes_of(self, i), chosen->dtype, &value, CS_F32, 1, false,
                &(cs_cast_counts){0});
    }
    CS_TRY(device->kernels->upload(device, self->from, self->host, size));
    CS_TRY(device->kernels->upload(device, self->to, self->host, size));
    CS_TRY(chosen->start(self));
    CS_TRY(finish(self));
    CS_TRY(device->kernels->download(device, self->host, self->to, size));
    return device->kernels->finish(device);
}

static cs_status check_result(const link_test *self, const collective *chosen) {
    for (size_t i = 0; i < elements_of(self); i++) {
        if (chosen->leaves == SUMS_IN_OWN_SHARD && i / self->shard != (size_t)self->group->rank)
            continue;
        float got, expected = expected_at(self, chosen->leaves, i);
        cs_cast(&got, CS_F32, (char *)self->host + bytes_of(self, i), chosen->dtype, 1, false,
                &(cs_cast_counts){0});
        if (got != expected)
            return cs_fail(CS_DAMAGED, "%s in %s gives %g in place of %g, at element %zu",
                           chosen->name, cs_dtype_torch_name(chosen->dtype), (double)got,
                           (double)expected, i);
    }
    return CS_OK;
}

static cs_status time_collectives(cs_collective_rates *rates, link_test *self) {
    size_t ranks = (size_t)self->group->size;
    self->shard = self->size / sizeof(float) / ranks;
    self->dtype = CS_F32;
    CS_TRY(self->device->kernels->zero(self->device, self->from, self->size));
    CS_TRY(measure_rate(&rates->send, self, send_to_next, (double)self->size));
    CS_TRY(self->group->comm->collectives->end_exchange(self->group->comm));
    return measure_rate(&rates->all_reduce, self, all_reduce,
                        (double)(2 * (ranks - 1) * self->shard * sizeof(float)));
}

static cs_status try_collectives(cs_collective_rates *rates, link_test *self) {
    cs_group *group = self->group;
    CS_TRY(cs_group_agree(group, allocate(self)));
    CS_TRY(cs_group_break_on(group,
                             CS_COLLECTIVE(self->group, split, &self->everyone, group->size, 1)));
    /* One less often makes the size odd, so that the shards are not aligned. */
    self->shard = CS_MAX(CHECKED_ELEMENTS / (size_t)group->size, 2) - 1;
    for (const collective *each = collectives; each < collectives + CS_LENGTH(collectives);
         each++) {
        self->dtype = each->dtype;
        CS_TRY(cs_group_break_on(group, cs_blame(run_collective(self, each), "%s", each->name)));
        CS_TRY(cs_group_agree(group, check_result(self, each)));
    }
    return cs_group_break_on(group, time_collectives(rates, self));
}

cs_status cs_check_collectives(cs_collective_rates *rates, cs_group *group) {
    uint64_t size = 0;
    CS_TRY(cs_group_agree(group, find_size(&size, group->device)));
    uint64_t lack = MOST_BYTES - size; /* its maximum gives the size that fits all ranks */
    CS_TRY(cs_group_max(group, &lack, 1));
    link_test self = {group->device, MOST_BYTES - lack, .group = group};
    cs_status status = try_collectives(rates, &self);
    release(&self);
    return status;
}
