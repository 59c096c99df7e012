/* doctor: what this machine has for coloshard, and whether its GPUs compute and talk correctly.
 * This file has the report, and what needs no GPU. */
#include "doctor.h"

#include "base/memory.h"
#include "common/openblas.h"
#include "common/processes.h"

#include <fnmatch.h>
#include <stdarg.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/utsname.h>
#include <unistd.h>

void show(const char *topic, const char *format, ...) {
    char text[CS_MESSAGE_SIZE];
    va_list values;
    va_start(values, format);
    vsnprintf(text, sizeof text, format, values);
    va_end(values);
    print_news("%-12s %s", topic, text);
}

void show_problem(doctor *self, const char *topic, const char *format, ...) {
    char text[CS_MESSAGE_SIZE];
    va_list values;
    va_start(values, format);
    vsnprintf(text, sizeof text, format, values);
    va_end(values);
    show(topic, "FAILED: %s", text);
    cs_set_error("%s: %s", topic, text);
    if (!self->has_problems)
        snprintf(self->own.problem, sizeof self->own.problem, "%s", cs_last_error());
    self->has_problems = true;
    cs_names_add(&self->problems, cs_last_error());
    if (self->launch.rank > 0)
        cs_prefix_error("rank %d on %s", self->launch.rank, self->own.host);
    if (self->is_quiet)
        print_error();
}

#ifdef __clang__
#define COMPILER __VERSION__
#else
#define COMPILER "GCC " __VERSION__
#endif

static void report_build(doctor *self) {
    struct utsname names = {0};
    uname(&names);
    char c_library[64] = "an unknown C library";
    confstr(_CS_GNU_LIBC_VERSION, c_library, sizeof c_library);
    cs_label system =
        cs_label_printf("%s %s %s, %s", names.sysname, names.release, names.machine, c_library);
    cs_host_description host = cs_host_describe();
    show("coloshard", CS_VERSION ", built with " COMPILER);
    show("host", "%s: %s", self->own.host, system.text);
    show("cpu", "%s cores, %s kernels, %s of memory free",
         cs_count_label((uint64_t)host.cores).text, host.cpu_kernels,
         cs_size_label(host.free_memory).text);
    cs_json_put_string(&self->json, "version", CS_VERSION);
    cs_json_put_string(&self->json, "compiler", COMPILER);
    cs_json_put_string(&self->json, "host", self->own.host);
    cs_json_put_string(&self->json, "system", system.text);
    cs_json_put_count(&self->json, "cores", (uint64_t)host.cores);
    cs_json_put_string(&self->json, "cpu_kernels", host.cpu_kernels);
    cs_json_put_count(&self->json, "free_memory", host.free_memory);
}

/* ---- The launcher ---- */

static bool find_on_path(char found[PATH_MAX], const char *program) {
    for (const char *rest = getenv("PATH"); rest && *rest; rest += *rest == ':') {
        int length = (int)strcspn(rest, ":");
        struct stat facts;
        if (snprintf(found, PATH_MAX, "%.*s/%s", length, rest, program) < PATH_MAX &&
            access(found, X_OK) == 0 && stat(found, &facts) == 0 && !S_ISDIR(facts.st_mode))
            return true;
        rest += length;
    }
    return false;
}

static void report_launcher(doctor *self) {
    static const char *const programs[] = {"mpirun", "srun", "torchrun"};
    cs_launch launch;
    if (cs_launch_detect(&launch) != CS_OK)
        show_problem(self, "launcher", "%s", cs_last_error());
    else if (launch.launcher)
        show("launcher", "started by %s, as rank %d of %d", launch.launcher, launch.rank,
             launch.size);
    else
        show("launcher", "none started this process");
    cs_json_begin_object(&self->json, "launcher");
    cs_json_put_string(&self->json, "name", self->launch.launcher);
    cs_json_put_count(&self->json, "ranks", (uint64_t)self->launch.size);
    cs_json_begin_object(&self->json, "on_path");
    for (size_t i = 0; i < CS_LENGTH(programs); i++) {
        char path[PATH_MAX];
        bool is_found = find_on_path(path, programs[i]);
        if (is_found)
            show("", "%s is %s", programs[i], path);
        else if (strcmp(programs[i], "mpirun") == 0)
            show("", "mpirun is not on PATH; for several CPU ranks, install Open MPI (openmpi-bin "
                     "on Debian and Ubuntu)");
        cs_json_put_string(&self->json, programs[i], is_found ? path : NULL);
    }
    cs_json_end_object(&self->json);
    cs_json_end_object(&self->json);
}

/* ---- The variables ---- */

/* People paste the report in public, so it shows only what is listed here. */
static const char *const shown_variables[] = {
    /* where libraries are found */
    "COLOSHARD_MODULES", "LD_LIBRARY_PATH", "LD_PRELOAD",
    /* how they work */
    "CUDA_*", "CUBLAS_*", "NCCL_*", "NVIDIA_VISIBLE_DEVICES", "NVIDIA_DRIVER_CAPABILITIES",
    "NVIDIA_TF32_OVERRIDE", "FI_PROVIDER", "OPENBLAS_*", "HF_HUB_OFFLINE",
    /* what launchers set */
    "MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE", "RANK", "LOCAL_RANK", "OMPI_COMM_WORLD_*",
    "PMI_SIZE", "PMI_RANK", "SLURM_JOB_NUM_NODES", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID",
    "SLURM_LOCALID", NULL};
/* Anyone may make up a name under one of those prefixes, so the values of these stay hidden. */
static const char *const secret_variables[] = {"*TOKEN*", "*KEY*",        "*SECRET*", "*PASS*",
                                               "*AUTH*",  "*CREDENTIAL*", NULL};

static bool matches_any(const char *name, const char *const *patterns) {
    for (; *patterns; patterns++)
        if (fnmatch(*patterns, name, FNM_CASEFOLD) == 0)
            return true;
    return false;
}

static void report_variables(doctor *self) {
    CS_SCOPED(cs_names) names = {0};
    for (char **entry = environ; *entry; entry++) {
        cs_label name = cs_label_printf("%.*s", (int)strcspn(*entry, "="), *entry);
        if (matches_any(name.text, shown_variables) && getenv(name.text))
            cs_sorted_names_insert(&names, name.text);
    }
    if (names.count == 0)
        show("variables", "none that matters is set");
    cs_json_begin_object(&self->json, "variables");
    for (size_t i = 0; i < names.count; i++) {
        const char *name = names.items[i], *value = getenv(name);
        if (matches_any(name, secret_variables) || fnmatch("*://*@*", value, 0) == 0)
            value = "(hidden)";
        show(i == 0 ? "variables" : "", "%s=%s", name, value);
        cs_json_put_string(&self->json, name, value);
    }
    cs_json_end_object(&self->json);
}

/* ---- The modules, and the two libraries that are loaded only for training ---- */

typedef struct {
    const char *name;
    const char *module; /* the one that must have been built, if any */
    const char *purpose;
    const char *to_build; /* what to install first */
    /* A module that is there and does not load is a fault. Two kinds of part are excused: those for
     * GPUs, which fail the checks of GPUs where there are any, and OpenBLAS, which is not ours. */
    bool is_excused;
} part;

static const part parts[] = {
    {"mpi", "mpi", "several CPU ranks", "libopenmpi-dev", false},
    {"cuda", "cuda", "GPUs", "the CUDA Toolkit", true},
    {"nccl", "nccl", "several GPU ranks", "the CUDA Toolkit and NCCL", true},
    {"hdf5", "hdf5", "HDF5 files", "libhdf5-dev", false},
    {"hub", "hub", "Hub names", "libcurl4-openssl-dev and libssl-dev", false},
    {"s3", "s3", "s3:// paths", "libcurl4-openssl-dev, libssl-dev and libexpat1-dev", false},
    {"openblas", .is_excused = true},
    {"cublas", "cuda", "training on a GPU", "the CUDA Toolkit", true},
};

typedef struct {
    const part *chosen;
    cs_label version;
} part_probe;

static cs_status probe_part(void *data) {
    part_probe *probe = data;
    announce("loading it");
    set_openblas_environment(); /* in this child alone, to show the kernels that colotrain gets */
    return cs_library_version(&probe->version, probe->chosen->name);
}

static void report_part(doctor *self, const part *chosen) {
    part_probe probe = {.chosen = chosen};
    bool is_built = !chosen->module || cs_module_exists(chosen->module);
    bool works =
        is_built && run_isolated(probe_part, &probe, sizeof probe, self->context->timeout) == CS_OK;
    if (!is_built)
        cs_set_error("this build has no %s module; for %s, install %s and build again",
                     chosen->module, chosen->purpose, chosen->to_build);
    char detail[CS_MESSAGE_SIZE];
    snprintf(detail, sizeof detail, "%s", works ? probe.version.text : cs_last_error());
    if (is_built && !works && !chosen->is_excused)
        show_problem(self, chosen->name, "%s", detail);
    else
        show(chosen->name, "%s%s", works ? "" : "not available: ", detail);

    cs_json_begin_object(&self->json, chosen->name);
    cs_json_put_string(&self->json, "state", works ? "ok" : is_built ? "unloadable" : "absent");
    cs_json_put_string(&self->json, works ? "version" : "reason", detail);
    cs_json_end_object(&self->json);
}

static void report_modules(doctor *self) {
    cs_json_begin_object(&self->json, "modules");
    for (size_t i = 0; i < CS_LENGTH(parts); i++)
        report_part(self, &parts[i]);
    cs_json_end_object(&self->json);
}

/* ---- The whole ---- */

static exit_code sum_up(doctor *self, bool as_json) {
    cs_json_writer *json = &self->json;
    cs_json_begin_array(json, "problems");
    for (size_t i = 0; i < self->problems.count; i++)
        cs_json_put_string(json, NULL, self->problems.items[i]);
    cs_json_end_array(json);
    cs_json_put_bool(json, "ok", !self->has_problems);
    if (as_json && print_json(json) != EXIT_DONE)
        return EXIT_FAILED;
    if (!self->has_problems) {
        show("result", "ok");
        return EXIT_DONE;
    }
    /* A launcher ends the job when any rank fails, which would cut rank 0's report short. */
    if (self->told_rank_0)
        return EXIT_DONE;
    fflush(stdout);
    if (!self->is_quiet) {
        cs_set_error("%zu of the checks failed; a bug report needs all of this output",
                     self->problems.count);
        print_error();
    }
    return EXIT_SAID_NO;
}

exit_code run_doctor(arguments *parsed) {
    doctor self = {&parsed->common.context, .json = begin_json(4)};
    /* Variables that describe no job are a finding, and the rest is then checked as if alone. */
    if (cs_launch_detect(&self.launch) != CS_OK)
        self.launch = (cs_launch){.size = 1};
    bool speaks = self.launch.rank == 0;
    self.is_quiet = parsed->common.quiet || !speaks;
    if (!speaks)
        console_mute();
    gethostname(self.own.host, sizeof self.own.host - 1);

    report_build(&self);
    report_launcher(&self);
    report_variables(&self);
    report_modules(&self);
    check_gpus(&self);
    check_ranks(&self);
    exit_code code = sum_up(&self, parsed->common.json && speaks);
    cs_text_free(&self.json.text);
    cs_names_free(&self.problems);
    return code;
}
