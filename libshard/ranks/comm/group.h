/* The ranks of a job: a device, its collectives, and agreement on small values in host memory. */
#ifndef CS_COMM_GROUP_H
#define CS_COMM_GROUP_H

#include "base/text.h"
#include "ranks/comm/comm.h"

#define CS_GROUP_SCRATCH_SIZE ((size_t)1 << 20)

struct cs_group {
    cs_context caller;
    /* The caller's, except that reporting progress also tells the other ranks to keep waiting.
     * So work that uses it must be on the group's thread, and end in cs_group_agree. */
    cs_context context;
    double last_agreed; /* when */
    uint64_t last_done;
    int rank, size;
    cs_device_kind kind;
    int threads; /* as the caller gave them, so possibly 0 */
    cs_device *device;
    cs_comm *comm;
    bool broken;   /* a collective failed; every later one fails at once, keeping its message */
    void *scratch; /* device memory that host values pass through */
    void *mirror;  /* its pinned twin: a copy to other host memory could block past the deadline */
    cs_status failure; /* what broke the group */
    char failure_message[CS_MESSAGE_SIZE];
};

cs_status cs_find_cuda(const cs_device_module **cuda);
void cs_group_set_context(cs_group *group, const cs_context *caller);

/* Ends the group if `status` is a failure that the other ranks cannot be told of, because they are
 * in the middle of other collectives. */
cs_status cs_group_break_on(cs_group *group, cs_status status);

/* Every other function here is collective, and complete when it returns unless it says so. */

typedef void cs_combine_fn(void *values, const void *others, size_t count);
/* Combines the ranks' values of `width` bytes in the order of the ranks, so all get the same. */
cs_status cs_group_reduce(cs_group *group, void *values, size_t count, size_t width,
                          cs_combine_fn *combine);
/* Each value becomes the XOR, the sum, or the largest of that value on all ranks. */
cs_status cs_group_xor(cs_group *group, uint32_t *values, size_t count);
cs_status cs_group_sum(cs_group *group, uint64_t *values, size_t count);
cs_status cs_group_max(cs_group *group, uint64_t *values, size_t count);

/* The value becomes its sum over the ranks on this machine. */
cs_status cs_group_sum_local(cs_group *group, uint64_t *value);

/* Copies `names` from rank 0's `folder` to that of each other rank that gives one, with the same
 * permissions, and syncs them. */
cs_status cs_relay_files(cs_group *group, const cs_names *names, const char *folder);

/* The messages are in device memory. They are still under way when this returns, until
 * cs_group_wait. */
cs_status cs_group_start_exchange(cs_group *group, const cs_message *sends, size_t send_count,
                                  const cs_message *receives, size_t receive_count);
cs_status cs_group_wait(cs_group *group);
/* Waits, and gives back the memory that the exchanges made the back end keep. */
cs_status cs_group_end_exchange(cs_group *group);

#endif
