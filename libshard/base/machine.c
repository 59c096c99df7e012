#include "base/machine.h"

#include "base/memory.h"
#include "base/path.h"

#include <ctype.h>
#include <sched.h>
#include <stdio.h>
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
