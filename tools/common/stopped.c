#include "common/stopped.h"

#include "base/memory.h"
#include "storage/path.h"

#include <stdio.h>
#include <string.h>

static FILE *open_detail(pid_t process, const char *name) {
    return fopen(cs_label_printf("/proc/%ld/%s", (long)process, name).text, "re");
}

/* 0 if the process is not stopped. Its `stat` reads "PID (NAME) STATE PARENT ...". */
static pid_t parent_if_stopped(pid_t process) {
    char text[128] = "";
    FILE *file = open_detail(process, "stat");
    if (!file)
        return 0;
    const char *end = fread(text, 1, sizeof text - 1, file) > 0 ? strrchr(text, ')') : NULL;
    fclose(file);
    bool stands_still = end && (cs_starts_with(end, ") T ") || cs_starts_with(end, ") t "));
    return stands_still ? (pid_t)strtol(end + strlen(") T "), NULL, 10) : 0;
}

bool is_stopped(pid_t process) {
    return parent_if_stopped(process) != 0;
}

/* -1 if it has none. */
static int read_number(pid_t process, const char *prefix) {
    FILE *file = open_detail(process, "environ");
    if (!file)
        return -1;
    int number = -1;
    cs_text entry = {0};
    while (getdelim(&entry.data, &entry.capacity, '\0', file) > 0)
        if (cs_starts_with(entry.data, prefix))
            number = (int)strtol(entry.data + strlen(prefix), NULL, 10);
    free(entry.data);
    fclose(file);
    return number;
}

/* Inner launchers first, as in cs_launch_detect. */
static int rank_of(pid_t process) {
    static const char *const prefixes[] = {
        "RANK=", "OMPI_COMM_WORLD_RANK=", "PMI_RANK=", "SLURM_PROCID="};
    int rank = -1;
    for (size_t i = 0; rank < 0 && i < CS_LENGTH(prefixes); i++)
        rank = read_number(process, prefixes[i]);
    return rank;
}

stopped_rank find_stopped_rank(pid_t launcher) {
    stopped_rank found = {0};
    cs_names entries;
    if (cs_folder_list(&entries, "/proc") != CS_OK)
        return found;
    for (size_t i = 0; !found.pid && i < entries.count; i++) {
        pid_t process = (pid_t)strtol(entries.items[i], NULL, 10);
        if (process > 0 && launcher > 0 && parent_if_stopped(process) == launcher &&
            (found.rank = rank_of(process)) >= 0)
            found.pid = process;
    }
    cs_names_free(&entries);
    return found;
}
