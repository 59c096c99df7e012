#include "ranks/comm/group.h"

#include "base/clock.h"
#include "base/context.h"
#include "base/crc32c.h"
#include "base/memory.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

typedef struct {
    uint64_t machine, value;
} addend;

_Static_assert(CS_GROUP_SCRATCH_SIZE >= CS_MAX_RANKS * sizeof(addend),
               "a gather has room for a value from every rank");

int cs_group_rank(const cs_group *group) {
    return group->rank;
}

bool cs_group_is_broken(const cs_group *group) {
    return group->broken;
}

static cs_status check_alive(const cs_group *group) {
    if (group->comm)
        return CS_OK;
    cs_set_error("%s", group->failure_message);
    return group->failure != CS_OK ? group->failure : CS_SYSTEM;
}

cs_status cs_group_break_on(cs_group *group, cs_status status) {
    if (status == CS_OK || group->broken)
        return status;
    if (group->size > 1)
        cs_prefix_error("rank %d", group->rank);
    group->broken = true;
    group->failure = status;
    snprintf(group->failure_message, sizeof group->failure_message, "%s", cs_last_error());
    /* At once, so that no transfer is left using memory that its owner is about to free. */
    group->comm->collectives->close(group->comm, true);
    group->comm = NULL;
    return check_alive(group);
}

static cs_status put_in_scratch(cs_group *group, size_t offset, const void *data, size_t size) {
    cs_device *device = group->device;
    memcpy(group->mirror, data, size);
    return device->kernels->upload(device, (char *)group->scratch + offset, group->mirror, size);
}

/* Waits for the collective under way, then copies the start of the scratch to the mirror. */
static cs_status mirror_result(cs_group *group, size_t size) {
    cs_device *device = group->device;
    CS_TRY(group->comm->collectives->wait(group->comm));
    CS_TRY(device->kernels->download(device, group->mirror, group->scratch, size));
    return device->kernels->finish(device);
}

/* Leaves every rank's `size` bytes in the mirror, in the order of the ranks. */
static cs_status gather_chunk(cs_group *group, const void *own, size_t size) {
    if (group->size == 1) { /* a trip to the device would only hold up the work queued there */
        memcpy(group->mirror, own, size);
        return CS_OK;
    }
    CS_TRY(put_in_scratch(group, (size_t)group->rank * size, own, size));
    CS_TRY(CS_COLLECTIVE(group, all_gather, group->scratch, size));
    return mirror_result(group, (size_t)group->size * size);
}

static cs_status broadcast_chunk(cs_group *group, void *data, size_t size, int root) {
    if (group->rank == root)
        CS_TRY(put_in_scratch(group, 0, data, size));
    CS_TRY(CS_COLLECTIVE(group, broadcast, group->scratch, size, root));
    CS_TRY(mirror_result(group, size));
    if (group->rank != root)
        memcpy(data, group->mirror, size);
    return CS_OK;
}

cs_status cs_group_broadcast(cs_group *group, void *data, size_t size, int root) {
    CS_TRY(check_alive(group));
    for (size_t done = 0; done < size; done += CS_GROUP_SCRATCH_SIZE) {
        size_t step = CS_MIN(size - done, CS_GROUP_SCRATCH_SIZE);
        CS_TRY(cs_group_break_on(group, broadcast_chunk(group, (char *)data + done, step, root)));
    }
    return CS_OK;
}

/* A rank that reports progress during a long task sends this now and then in place of a status. The
 * ranks that wait in cs_group_agree then gather again, which renews their deadline. */
#define BUSY UINT8_MAX

static cs_status gather_statuses(cs_group *group, uint8_t own) {
    CS_TRY(check_alive(group));
    CS_TRY(cs_group_break_on(group, gather_chunk(group, &own, 1)));
    group->last_agreed = cs_now();
    return CS_OK;
}

static bool relay_progress(void *user, const char *activity, uint64_t done, uint64_t total) {
    cs_group *group = user;
    if (done != group->last_done && cs_now() - group->last_agreed > group->context.timeout / 4)
        gather_statuses(group, BUSY);
    group->last_done = done;
    return cs_progress(&group->caller, activity, done, total) == CS_OK && !group->broken;
}

static void relay_note(void *user, const char *text) {
    cs_note(&((cs_group *)user)->caller, "%s", text);
}

void cs_group_set_context(cs_group *group, const cs_context *caller) {
    group->context = group->caller = cs_context_resolve(caller);
    group->threads = caller ? caller->threads : 0;
    group->context.progress = relay_progress;
    group->context.note = relay_note;
    group->context.user = group;
    group->last_agreed = cs_now();
}

/* While all is well, this costs one gather of a byte a rank. */
static cs_status find_first_failure(cs_group *group, cs_status own, char *message,
                                    bool names_rank) {
    const uint8_t *statuses = group->mirror;
    do
        CS_TRY(gather_statuses(group, (uint8_t)own));
    while (memchr(statuses, BUSY, (size_t)group->size));
    int first = 0, failures = 0;
    for (int rank = 0; rank < group->size; rank++)
        if (statuses[rank] != CS_OK && failures++ == 0)
            first = rank;
    if (failures == 0)
        return CS_OK;
    cs_status status = statuses[first];
    CS_TRY(cs_group_broadcast(group, message, CS_MESSAGE_SIZE, first));
    return failures == group->size || !names_rank ? cs_fail(status, "%s", message)
                                                  : cs_fail(status, "rank %d: %s", first, message);
}

static cs_status agree(cs_group *group, cs_status own, bool names_rank) {
    char message[CS_MESSAGE_SIZE] = "";
    if (own != CS_OK)
        snprintf(message, sizeof message, "%s", cs_last_error());
    cs_status status = find_first_failure(group, own, message, names_rank);
    /* A rank's own failure says more than the loss of contact that followed it. */
    return group->broken && own != CS_OK && own != CS_CANCELLED ? cs_fail(own, "%s", message)
                                                                : status;
}

cs_status cs_group_agree(cs_group *group, cs_status own) {
    return agree(group, own, true);
}

cs_status cs_group_agree_with_root(cs_group *group, cs_status own) {
    return agree(group, own, false);
}

cs_status cs_group_reduce(cs_group *group, void *values, size_t count, size_t width,
                          cs_combine_fn *combine) {
    CS_TRY(check_alive(group));
    size_t most = CS_GROUP_SCRATCH_SIZE / width / (size_t)group->size;
    if (most == 0)
        return cs_fail(CS_UNSUPPORTED, "%d ranks are too many for this work", group->size);
    for (size_t done = 0; done < count; done += most) {
        size_t step = CS_MIN(count - done, most), size = step * width;
        char *chunk = (char *)values + done * width;
        CS_TRY(cs_group_break_on(group, gather_chunk(group, chunk, size)));
        memcpy(chunk, group->mirror, size);
        for (int rank = 1; rank < group->size; rank++)
            combine(chunk, (char *)group->mirror + (size_t)rank * size, step);
    }
    return CS_OK;
}

static void xor_into(void *values, const void *others, size_t count) {
    for (size_t i = 0; i < count; i++)
        ((uint32_t *)values)[i] ^= ((const uint32_t *)others)[i];
}

static void add_into(void *values, const void *others, size_t count) {
    for (size_t i = 0; i < count; i++)
        ((uint64_t *)values)[i] += ((const uint64_t *)others)[i];
}

static void keep_largest(void *values, const void *others, size_t count) {
    for (size_t i = 0; i < count; i++)
        ((uint64_t *)values)[i] = CS_MAX(((uint64_t *)values)[i], ((const uint64_t *)others)[i]);
}

cs_status cs_group_max(cs_group *group, uint64_t *values, size_t count) {
    return cs_group_reduce(group, values, count, sizeof *values, keep_largest);
}

cs_status cs_group_xor(cs_group *group, uint32_t *values, size_t count) {
    return cs_group_reduce(group, values, count, sizeof *values, xor_into);
}

cs_status cs_group_sum(cs_group *group, uint64_t *values, size_t count) {
    return cs_group_reduce(group, values, count, sizeof *values, add_into);
}

cs_status cs_group_sum_local(cs_group *group, uint64_t *value) {
    CS_TRY(check_alive(group));
    char name[HOST_NAME_MAX + 1] = "";
    gethostname(name, sizeof name - 1);
    const addend own = {cs_crc32c(name, sizeof name), *value}, *all = group->mirror;
    CS_TRY(cs_group_break_on(group, gather_chunk(group, &own, sizeof own)));
    *value = 0;
    for (int rank = 0; rank < group->size; rank++)
        *value += all[rank].machine == own.machine ? all[rank].value : 0;
    return CS_OK;
}

cs_status cs_group_start_exchange(cs_group *group, const cs_message *sends, size_t send_count,
                                  const cs_message *receives, size_t receive_count) {
    CS_TRY(check_alive(group));
    return cs_group_break_on(
        group, CS_COLLECTIVE(group, exchange, sends, send_count, receives, receive_count));
}

cs_status cs_group_wait(cs_group *group) {
    CS_TRY(check_alive(group));
    return cs_group_break_on(group, group->comm->collectives->wait(group->comm));
}

cs_status cs_group_end_exchange(cs_group *group) {
    CS_TRY(cs_group_wait(group));
    return cs_group_break_on(group, group->comm->collectives->end_exchange(group->comm));
}
