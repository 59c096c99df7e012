/* Choosing a group's back ends, joining it and leaving it. */

#include "base/memory.h"
#include "cpu/paths.h"
#include "ranks/comm/group.h"
#include "ranks/comm/rendezvous.h"

cs_status cs_find_cuda(const cs_device_module **cuda) {
    const void *table;
    CS_TRY(cs_module_find(&table, "cuda", "cs_device_backend", CS_MODULE_GLOBAL));
    *cuda = table;
    return CS_OK;
}

static cs_status find_gpus(const cs_device_module **cuda, int *count) {
    CS_TRY(cs_find_cuda(cuda));
    return (*cuda)->count(count, cs_set_error);
}

static cs_status find_collectives(const cs_comm_module **module, cs_device_kind kind) {
    const void *table;
    cs_status status = cs_module_find(&table, kind == CS_CUDA ? "nccl" : "mpi", "cs_comm_backend",
                                      CS_MODULE_GLOBAL);
    if (status != CS_OK && kind == CS_CUDA)
        return cs_fail(status, "several GPUs need NCCL, though one does not: %s", cs_last_error());
    CS_TRY(status);
    *module = table;
    return CS_OK;
}

static cs_status check_gpu_count(int ranks) {
    const cs_device_module *cuda;
    int count;
    CS_TRY(find_gpus(&cuda, &count));
    if (ranks > count)
        return cs_fail(CS_UNSUPPORTED,
                       "%d ranks need a GPU each, and this machine shows %d; choose a smaller "
                       "mesh, or start the ranks on several machines with a launcher",
                       ranks, count);
    return CS_OK;
}

cs_status cs_device_probe(cs_device_kind kind, int ranks) {
    if (kind == CS_CUDA)
        CS_TRY(check_gpu_count(ranks));
    const cs_comm_module *module;
    return ranks > 1 ? find_collectives(&module, kind) : CS_OK;
}

static cs_status open_device(cs_group *group, cs_device_kind kind, const cs_launch *launch) {
    if (kind == CS_CPU) {
        group->device = cs_cpu_device();
        return CS_OK;
    }
    const cs_device_module *cuda;
    int count;
    CS_TRY(find_gpus(&cuda, &count));
    return cuda->open(&group->device, launch->local_rank % count, group->context.timeout,
                      cs_set_error);
}

static cs_status open_comm(cs_group *group, cs_device_kind kind, const cs_launch *launch) {
    if (launch->size == 1)
        return cs_single_comm_open(&group->comm, group->device);
    const cs_comm_module *module;
    CS_TRY(find_collectives(&module, kind));
    double timeout = group->context.timeout;
    cs_comm_id id = {0};
    if (module->make_id)
        CS_TRY(cs_rendezvous(&id, module, launch, timeout));
    return module->open(&group->comm, group->device, launch, &id, timeout, cs_set_error);
}

static cs_status allocate_scratch(cs_group *group) {
    cs_device *device = group->device;
    CS_TRY(device->kernels->alloc(device, &group->scratch, CS_GROUP_SCRATCH_SIZE));
    return device->kernels->alloc_pinned(device, &group->mirror, CS_GROUP_SCRATCH_SIZE);
}

/* Meets the other ranks last, so that nothing can fail on one rank alone after that. */
static cs_status open_group(cs_group *group, cs_device_kind kind, const cs_launch *launch) {
    CS_TRY(open_device(group, kind, launch));
    CS_TRY(allocate_scratch(group));
    return open_comm(group, kind, launch);
}

cs_status cs_group_join(cs_group **group, cs_device_kind kind, const cs_context *context) {
    *group = NULL;
    cs_launch launch;
    CS_TRY(cs_launch_detect(&launch));
    cs_group *joining;
    CS_TRY(CS_NEW(joining, 1));
    cs_group_set_context(joining, context);
    joining->rank = launch.rank;
    joining->size = launch.size;
    joining->kind = kind;
    cs_status status = open_group(joining, kind, &launch);
    if (status != CS_OK) {
        cs_group_leave(joining);
        return launch.size > 1 ? cs_blame(status, "rank %d", launch.rank) : status;
    }
    *group = joining;
    return CS_OK;
}

cs_status cs_group_adopt(cs_group **group, const cs_transport *transport,
                         const cs_context *context) {
    *group = NULL;
    if (transport->rank < 0 || transport->rank >= transport->size || transport->size > CS_MAX_RANKS)
        return cs_fail(CS_INVALID, "there is no rank %d of %d", transport->rank, transport->size);
    cs_group *adopted;
    CS_TRY(CS_NEW(adopted, 1));
    *adopted = (cs_group){.rank = transport->rank,
                          .size = transport->size,
                          .kind = CS_CPU,
                          .device = cs_cpu_device()};
    cs_group_set_context(adopted, context);
    cs_status status = allocate_scratch(adopted);
    if (status == CS_OK)
        status = cs_transport_comm_open(&adopted->comm, transport);
    if (status == CS_OK)
        *group = adopted;
    else
        cs_group_leave(adopted);
    return status;
}

void cs_group_leave(cs_group *group) {
    if (!group)
        return;
    if (group->comm)
        group->comm->collectives->close(group->comm, false);
    cs_device *device = group->device;
    if (device) {
        device->kernels->free(device, group->scratch);
        device->kernels->free_pinned(device, group->mirror);
        device->kernels->close(device);
    }
    free(group);
}
