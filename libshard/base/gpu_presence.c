/* Whether this machine has a GPU, found without the CUDA module, which may be what is broken. */
#include "colodoctor.h"

#include <dlfcn.h>
#include <errno.h>
#include <glob.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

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
