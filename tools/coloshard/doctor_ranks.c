/* The GPUs together: the collectives of a launcher's ranks, or else of one rank for each GPU. */
#include "doctor.h"

#include "common/processes.h"

#include <stdatomic.h>
#include <stdlib.h>

/* Ranks have deadlines of their own, with better messages. That for meeting allows this long for
 * the GPU to start. */
#define SLACK_SECONDS 30

typedef struct {
    const doctor *report;
    int ranks;
    atomic_bool has_failure;
    char failure[CS_MESSAGE_SIZE]; /* the first that any rank met */
    cs_collective_rates rates;
    bool has_summaries;
    rank_summary summaries[]; /* one for each rank of a launcher's job */
} ranks_probe;

static bool is_launched(const doctor *self) {
    return self->launch.size > 1;
}

static cs_status work_as_rank(ranks_probe *probe, cs_group *group) {
    if (is_launched(probe->report)) {
        announce("gathering the ranks' findings");
        probe->summaries[cs_group_rank(group)] = probe->report->own;
        for (int rank = 0; rank < probe->ranks; rank++)
            CS_TRY(cs_group_broadcast(group, &probe->summaries[rank], sizeof(rank_summary), rank));
        probe->has_summaries = true;
    }
    announce("running the collectives");
    cs_collective_rates rates;
    CS_TRY(cs_check_collectives(&rates, group));
    if (cs_group_rank(group) == 0)
        probe->rates = rates;
    return CS_OK;
}

static exit_code run_rank(void *data) {
    ranks_probe *probe = data;
    cs_group *group = NULL;
    announce("waiting for the ranks to meet");
    cs_status status = join_ranks(&group, CS_CUDA, probe->report->context);
    if (status == CS_OK)
        status = work_as_rank(probe, group);
    if (status != CS_OK && !atomic_exchange(&probe->has_failure, true))
        snprintf(probe->failure, sizeof probe->failure, "%s", cs_last_error());
    return group ? leave_ranks(group, exit_code_for(status)) : EXIT_FAILED;
}

static cs_status run_ranks(void *data) {
    ranks_probe *probe = data;
    double timeout = probe->report->context->timeout;
    watchdog_start(timeout);
    exit_code code;
    if (is_launched(probe->report)) {
        code = run_rank(probe);
    } else {
        CS_TRY(probe_gpus(probe->ranks, timeout));
        code = launch_ranks(&(local_job){CS_CUDA, probe->ranks, timeout, run_rank, probe,
                                         .catch_signals = catch_interrupts});
    }
    if (probe->has_failure)
        return cs_fail(CS_SYSTEM, "%s", probe->failure);
    return code == EXIT_DONE ? CS_OK : cs_fail(CS_SYSTEM, "a rank was lost; stderr says how");
}

static void report_summaries(doctor *self, const ranks_probe *probe) {
    cs_json_writer *json = &self->json;
    cs_json_begin_array(json, "ranks");
    for (int rank = 0; rank < probe->ranks; rank++) {
        const rank_summary *each = &probe->summaries[rank];
        cs_label topic = cs_label_printf("rank %d", rank);
        show(topic.text, "GPU %d of %s, %s%s%s", each->gpu, each->host, each->description.name,
             each->copies.upload > 0 ? ": " : "",
             each->copies.upload > 0 ? copies_label(&each->copies).text : "");
        if (rank > 0 && each->problem[0])
            show_problem(self, topic.text, "on %s: %s", each->host, each->problem);
        cs_json_begin_object(json, NULL);
        cs_json_put_string(json, "host", each->host);
        cs_json_put_count(json, "gpu", (uint64_t)each->gpu);
        cs_json_put_string(json, "name", each->description.name);
        put_copies(json, &each->copies);
        cs_json_put_bool(json, "ok", !each->problem[0]);
        cs_json_end_object(json);
    }
    cs_json_end_array(json);
}

static const char *remedy_for(const doctor *self, cs_status status) {
    if (status == CS_UNSUPPORTED) /* such as a missing module, whose message has its own */
        return "";
    if (self->launch.local_rank >= self->gpus && !getenv("NCCL_HOSTID"))
        return "; this host has more ranks than GPUs, so start fewer, or give each its own "
               "NCCL_HOSTID";
    return "; NCCL_DEBUG=INFO shows what NCCL does";
}

static void report_collectives(doctor *self, const ranks_probe *probe, cs_status status) {
    cs_json_writer *json = &self->json;
    if (status == CS_OK)
        show("collectives",
             "correct on %d ranks; %.1f GB/s to the next rank, %.1f GB/s in all_reduce",
             probe->ranks, probe->rates.send / 1e9, probe->rates.all_reduce / 1e9);
    else
        show_problem(self, "collectives", "%s%s", cs_last_error(), remedy_for(self, status));
    cs_json_begin_object(json, "collectives");
    cs_json_put_count(json, "ranks", (uint64_t)probe->ranks);
    cs_json_put_bool(json, "ok", status == CS_OK);
    if (status == CS_OK) {
        cs_json_begin_object(json, "bytes_per_s");
        cs_json_put_count(json, "send", (uint64_t)probe->rates.send);
        cs_json_put_count(json, "all_reduce", (uint64_t)probe->rates.all_reduce);
        cs_json_end_object(json);
    }
    cs_json_end_object(json);
}

void check_ranks(doctor *self) {
    int ranks = is_launched(self) ? self->launch.size : self->gpus;
    if (self->gpus == 0 || ranks == 1) {
        show("collectives", "not checked: that takes several ranks on GPUs");
        cs_json_put_string(&self->json, "collectives", NULL);
        if (self->launch.rank > 0) { /* if the others have GPUs, they will wait for it in vain */
            cs_set_error("rank %d on %s has no GPU, so it joins no check of the collectives",
                         self->launch.rank, self->own.host);
            print_error();
        }
        return;
    }
    size_t size = sizeof(ranks_probe) + (size_t)ranks * sizeof(rank_summary);
    ranks_probe *probe = calloc(1, size);
    if (!probe) {
        show_problem(self, "collectives", "out of memory");
        return;
    }
    probe->report = self;
    probe->ranks = ranks;
    show("collectives", "starting on %d ranks", ranks);
    cs_status status = run_isolated(run_ranks, probe, size, self->context->timeout + SLACK_SECONDS);
    self->told_rank_0 = self->launch.rank > 0 && probe->has_summaries;
    report_collectives(self, probe, status);
    if (self->launch.rank == 0 && probe->has_summaries)
        report_summaries(self, probe);
    free(probe);
}
