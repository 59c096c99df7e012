#include "base/machine.h"

#include "base/memory.h"
#include "base/path.h"
#include "colodoctor.h"

#include <ctype.h>
#include <dlfcn.h>
#include <errno.h>
#include <glob.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CGROUPS "/sys/fs/cgroup"

int cs_machine_cores(int sharers) {
    cpu_set_t cores;
    long allowed = sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
    /* A launcher that binds its ranks has divided the machine already. */
    long online = sysconf(_SC_NPROCESSORS_ONLN);
    return (int)CS_MAX(CS_MIN(allowed, online / sharers), 1);
}

/* What follows `label` on the first line that starts with it; empty if there is none. */
static cs_path read_line(const char *folder, const char *name, const char *label) {
    cs_path path, line, rest = {""};
    FILE *file = cs_path_join(&path, folder, name) == CS_OK ? fopen(path.text, "re") : NULL;
    while (file && !rest.text[0] && fgets(line.text, sizeof line.text, file))
        if (cs_starts_with(line.text, label))
            snprintf(rest.text, sizeof rest.text, "%.*s",
                     (int)strcspn(line.text + strlen(label), "\n"), line.text + strlen(label));
    if (file)
        fclose(file);
    return rest;
}

static uint64_t read_number(const char *folder, const char *name, const char *label,
                            uint64_t fallback) {
    cs_path rest = read_line(folder, name, label);
    const char *digits = rest.text + strspn(rest.text, " \t");
    if (!isdigit((unsigned char)*digits))
        return fallback;
    return strtoull(digits, NULL, 10) * (cs_ends_with(digits, "kB") ? CS_KIB : 1);
}

/* Any group above this process's may have the limit. Its page cache would be given up. */
static uint64_t cgroup_free_memory(void) {
    uint64_t least = UINT64_MAX;
    cs_path group;
    if (cs_path_printf(&group, CGROUPS "%s", read_line("/proc/self", "cgroup", "0::").text) !=
        CS_OK)
        return least;
    for (; cs_starts_with(group.text, CGROUPS); *strrchr(group.text, '/') = '\0') {
        uint64_t limit = read_number(group.text, "memory.max", "", UINT64_MAX);
        uint64_t used = read_number(group.text, "memory.stat", "anon ", 0) +
                        read_number(group.text, "memory.stat", "shmem ", 0);
        least = CS_MIN(least, limit - CS_MIN(used, limit));
    }
    return least;
}

uint64_t cs_machine_free_memory(void) {
    uint64_t machine = read_number("/proc", "meminfo", "MemAvailable:", 0);
    uint64_t group = cgroup_free_memory();
    return CS_MIN(machine, group);
}

/* Not from getrusage, whose figure can be that of the program that started this one. */
uint64_t cs_process_peak_memory(void) {
    return read_number("/proc/self", "status", "VmHWM:", 0);
}

/* ---- Finding a GPU without the CUDA module, which may be what is broken ---- */

/* CUDA uses the GPUs before the first entry that names none, such as "", "-1" or Slurm's
 * "NoDevFiles". An entry is an index or a UUID. */
static bool are_all_hidden(void) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    if (!visible)
        return false;
    visible += strspn(visible, " ");
    return strspn(visible, "0123456789") == 0 && strncmp(visible, "GPU-", 4) != 0 &&
           strncmp(visible, "MIG-", 4) != 0;
}

/* A control group refuses the GPUs that a job was not given with EPERM. Wrong permissions on the
 * node give EACCES, and are a fault that the user should hear of. */
static bool has_device_node(void) {
    glob_t nodes;
    bool found = false;
    if (glob("/dev/nvidia[0-9]*", GLOB_NOSORT, NULL, &nodes) == 0)
        for (size_t i = 0; i < nodes.gl_pathc && !found; i++)
            found = access(nodes.gl_pathv[i], R_OK | W_OK) == 0 || errno == EACCES;
    globfree(&nodes);
    return found;
}

/* WSL has no such nodes, and elsewhere the driver may make them only when it is first started.
 * Its library stays loaded, since it has threads. */
static bool driver_counts_a_gpu(void) {
    void *driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_LOCAL);
    if (!driver)
        return false;
    int (*start)(unsigned flags), (*count)(int *devices), devices = 0;
    *(void **)&start = dlsym(driver, "cuInit");
    *(void **)&count = dlsym(driver, "cuDeviceGetCount");
    return start && count && start(0) == 0 && count(&devices) == 0 && devices > 0;
}

bool cs_machine_has_gpu(void) {
    return !are_all_hidden() && (has_device_node() || driver_counts_a_gpu());
}
