/* distribute: alone, or as one of a job's ranks. */
#include "base/clock.h"
#include "commands.h"
#include "common/interrupts.h"
#include "common/launcher.h"
#include "common/watchdog.h"

#include <libgen.h>
#include <limits.h>
#include <string.h>

/* ./NAME-MESH. Only the text of the source's path counts, since not every rank may see it. */
static cs_status default_output(char output[PATH_MAX], const arguments *parsed) {
    const char *source = parsed->sources[0];
    cs_mesh mesh = parsed->plan.mesh;
    char path[PATH_MAX];
    if (snprintf(path, sizeof path, "%s", source) >= PATH_MAX)
        return cs_fail(CS_UNSUPPORTED, "%.200s...: the path is too long", source);
    const char *name = basename(path);
    if (name[strspn(name, "./")] == '\0')
        return cs_fail(CS_INVALID, "no output can be named after \"%s\"; give one with -o", source);
    bool has_suffix =
        cs_is_tensor_file_name(name) || (parsed->init.enabled && cs_ends_with(name, ".json"));
    size_t length = has_suffix ? (size_t)(strrchr(name, '.') - name) : strlen(name);
    cs_label shape =
        mesh.tp == 1 ? cs_label_printf("%d", mesh.dp) : cs_label_printf("%dx%d", mesh.dp, mesh.tp);
    snprintf(output, PATH_MAX, "./%.*s-%s", (int)length, name, shape.text);
    return CS_OK;
}

static exit_code load_and_save(arguments *parsed, cs_group *group, bool speaks, double start) {
    cs_load_options options = {
        parsed->plan, parsed->root_reads, parsed->output, parsed->write.overwrite,
        parsed->init, parsed->base,       parsed->entry};
    cs_shard *shard;
    cs_report report;
    double joined = cs_now();
    cs_status status = cs_shard_load(&shard, &report, group, parsed->sources[0], &options);
    double loading = cs_now() - joined;
    if (status == CS_OK && parsed->output)
        status = cs_shard_save(shard, parsed->output, parsed->write.overwrite);

    exit_code code = exit_code_for(status);
    if (status != CS_OK && (speaks || cs_group_is_broken(group)))
        conclude(status);
    else if (speaks)
        code = report_output(parsed, cs_shard_catalog(shard), &report,
                             (job_times){cs_now() - start, loading});
    cs_shard_free(shard);
    return code;
}

static exit_code run_as_rank(void *data) {
    arguments *parsed = data;
    double start = cs_now();
    cs_launch launch;
    cs_group *group;
    cs_status status = cs_launch_detect(&launch);
    if (status == CS_OK && launch.rank != 0)
        console_mute();
    if (status == CS_OK)
        status = join_ranks(&group, parsed->device, &parsed->common.context);
    if (status != CS_OK)
        return conclude(status);
    catch_interrupts();
    return leave_ranks(group, load_and_save(parsed, group, launch.rank == 0, start));
}

static exit_code rehearse(arguments *parsed, const cs_launch *launch) {
    cs_mesh mesh = parsed->plan.mesh;
    cs_status status = launch->size > 1 ? cs_mesh_check_job(mesh, launch->size) : CS_OK;
    if (status == CS_OK)
        status = cs_device_probe(parsed->device, launch->size > 1 ? 1 : cs_mesh_size(mesh));
    return status == CS_OK ? write_alone(parsed, CS_DISTRIBUTE) : conclude(status);
}

static exit_code distribute(arguments *parsed, const cs_launch *launch) {
    bool on_ranks = launch->size > 1 || parsed->device == CS_CUDA;
    if (on_ranks && parsed->write.ranks.count > 0)
        return conclude(cs_fail(CS_INVALID, "--ranks is for a single process on the CPU; the "
                                            "ranks of a job each write their own files"));
    if (!on_ranks)
        return write_alone(parsed, CS_DISTRIBUTE);
    if (parsed->write.dry_run)
        return launch->rank == 0 ? rehearse(parsed, launch) : EXIT_DONE;
    int ranks = cs_mesh_size(parsed->plan.mesh);
    if (launch->size == 1 && ranks > 1)
        return launch_ranks(&(local_job){CS_CUDA, ranks, parsed->common.context.timeout,
                                         run_as_rank, parsed, .catch_signals = catch_interrupts});
    return run_as_rank(parsed);
}

exit_code run_distribute(arguments *parsed) {
    static char output[PATH_MAX];
    cs_launch launch;
    cs_status status = cs_launch_detect(&launch);
    if (status == CS_OK && !parsed->output && (parsed->device == CS_CPU || parsed->write.dry_run)) {
        status = default_output(output, parsed);
        parsed->output = output;
    }
    return status == CS_OK ? distribute(parsed, &launch) : conclude(status);
}
