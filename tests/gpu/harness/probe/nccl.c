/* For two ranks. Rank 1 makes the mistake where only one does. */
#include "probe.h"

#include "base/clock.h"

#include <nccl.h>
#include <stdio.h>
#include <stdlib.h>

/* The test holds MASTER_PORT while the ranks run, so no other job has an id with that number. */
static ncclComm_t join_as(int blocking) {
    ncclUniqueId id = {{0}};
    ncclComm_t comm;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = blocking;
    snprintf(id.internal, sizeof id.internal, "%s", getenv("MASTER_PORT"));
    ncclResult_t result = ncclCommInitRankConfig(&comm, ranks, id, rank, &config);
    must(result != (blocking ? ncclSuccess : ncclInProgress));
    return comm;
}

static ncclComm_t join(void) {
    return join_as(true);
}

static void settle(ncclComm_t comm) {
    ncclResult_t state;
    double start = cs_now();
    do
        must(ncclCommGetAsyncError(comm, &state));
    while (state == ncclInProgress && cs_keep_waiting(start, 60));
    must(state);
}

static void sum(float *x, size_t count, ncclDataType_t type, ncclComm_t comm) {
    must(ncclAllReduce(x, x, count, type, ncclSum, comm, stream));
}

static bool bytes_as_elements(bool wrong) {
    float *x = device_array(1);
    sum(x, wrong ? BYTES : COUNT, ncclFloat32, join());
    return all_equal(x, COUNT, 2);
}

static bool counts_differ(bool wrong) {
    float *x = device_array(1);
    sum(x, wrong && rank == 1 ? COUNT / 2 : COUNT, ncclFloat32, join());
    return all_equal(x, COUNT, 2);
}

static bool types_differ(bool wrong) {
    float *x = device_array((float)rank);
    must(ncclBroadcast(x, x, COUNT, wrong && rank == 1 ? ncclInt32 : ncclFloat32, 1, join(),
                       stream));
    return all_equal(x, COUNT, 1);
}

static bool orders_differ(bool wrong) {
    ncclComm_t comm = join();
    float *x = device_array(1), *share = x + (size_t)rank * COUNT / 2;
    for (int turn = 0; turn < 2; turn++)
        must(turn == (wrong && rank == 1)
                 ? ncclReduceScatter(x, share, COUNT / 2, ncclFloat32, ncclSum, comm, stream)
                 : ncclAllGather(share, x, COUNT / 2, ncclFloat32, comm, stream));
    return all_equal(x, COUNT, 2);
}

static bool communicators_in_other_order(bool wrong) {
    ncclComm_t comms[2] = {join()};
    must(ncclCommSplit(comms[0], 0, -rank, &comms[1], NULL));
    float *x = device_array(1);
    for (int turn = 0; turn < 2; turn++)
        sum(x, COUNT, ncclFloat32, comms[turn ^ (wrong && rank == 1)]);
    return all_equal(x, COUNT, 4);
}

static bool not_quite_in_place(bool wrong) {
    float *x = device_array(1), *share = wrong ? x : x + (size_t)rank * COUNT / 2;
    must(ncclAllGather(share, x, COUNT / 2, ncclFloat32, join(), stream));
    return all_equal(x, COUNT, 1);
}

static bool receive_without_send(bool wrong) {
    ncclComm_t comm = join();
    float *x = device_array((float)rank);
    if (rank == 0)
        must(ncclRecv(x, COUNT, ncclFloat32, 1, comm, stream));
    else if (!wrong)
        must(ncclSend(x, COUNT, ncclFloat32, 0, comm, stream));
    must(ncclCommDestroy(comm));
    return all_equal(x, COUNT, 1);
}

static bool swap_outside_group(bool wrong) {
    ncclComm_t comm = join();
    float *x = device_array((float)rank), *y = unwritten_array();
    must(wrong ? ncclSuccess : ncclGroupStart());
    must(ncclSend(x, COUNT, ncclFloat32, 1 - rank, comm, stream));
    must(ncclRecv(y, COUNT, ncclFloat32, 1 - rank, comm, stream));
    must(wrong ? ncclSuccess : ncclGroupEnd());
    return all_equal(y, COUNT, (float)(1 - rank));
}

static bool two_messages_in_a_group(bool wrong) {
    ncclComm_t comm = join();
    float *x = device_array((float)rank);
    must(wrong ? ncclGroupStart() : ncclSuccess);
    for (float *half = x; half < x + COUNT; half += COUNT / 2)
        must(rank == 0 ? ncclRecv(half, COUNT / 2, ncclFloat32, 1, comm, stream)
                       : ncclSend(half, COUNT / 2, ncclFloat32, 0, comm, stream));
    must(wrong ? ncclGroupEnd() : ncclSuccess);
    return all_equal(x, COUNT, 1);
}

static bool sum_without_blocking(bool settle_before, bool settle_after) {
    ncclComm_t comm = join_as(false);
    float *x = device_array(1);
    if (settle_before)
        settle(comm);
    must(ncclAllReduce(x, x, COUNT, ncclFloat32, ncclSum, comm, stream) != ncclInProgress);
    if (settle_after)
        settle(comm);
    return all_equal(x, COUNT, 2);
}

static bool call_while_in_progress(bool wrong) {
    return sum_without_blocking(!wrong, true);
}

static bool in_progress_taken_for_queued(bool wrong) {
    return sum_without_blocking(true, !wrong);
}

static bool redirected_by_variable(bool wrong) {
    if (wrong)
        setenv("NCCL_COMM_ID", "127.0.0.1:1", true);
    float *x = device_array(1);
    sum(x, COUNT, ncclFloat32, join());
    return all_equal(x, COUNT, 2);
}

/* Rank 1 never takes part, so rank 0's stream is busy until it aborts. */
static bool stuck_until_aborted(bool wrong) {
    ncclComm_t comm = join();
    if (rank == 1)
        return true;
    sum(device_array(1), COUNT, ncclFloat32, comm);
    must(cudaStreamQuery(stream) != cudaErrorNotReady);
    if (!wrong)
        must(ncclCommAbort(comm));
    return cudaStreamQuery(stream) == cudaSuccess;
}

const probe nccl_probes[] = {
    {"bytes_as_elements", bytes_as_elements},
    {"counts_differ", counts_differ},
    {"types_differ", types_differ},
    {"orders_differ", orders_differ},
    {"communicators_in_other_order", communicators_in_other_order},
    {"not_quite_in_place", not_quite_in_place},
    {"two_messages_in_a_group", two_messages_in_a_group},
    {"receive_without_send", receive_without_send},
    {"swap_outside_group", swap_outside_group},
    {"call_while_in_progress", call_while_in_progress},
    {"in_progress_taken_for_queued", in_progress_taken_for_queued},
    {"redirected_by_variable", redirected_by_variable},
    {"stuck_until_aborted", stuck_until_aborted},
    {0},
};
