#include "ranks/comm/nccl/environment.h"

#include <nccl.h>
#include <net/if.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* To us, NCCL_COMM_ID names the rendezvous. NCCL would use it in place of the id: rank 0 would
 * listen on whatever the name resolves to, and the others would have to share its subnet. */
static bool hide_comm_id(cs_nccl_environment *changes) {
    const char *value = getenv("NCCL_COMM_ID");
    return !value || ((changes->comm_id = strdup(value)) && unsetenv("NCCL_COMM_ID") == 0);
}

/* A user who has chosen the interface or the address family knows better. */
static bool set_interface(cs_nccl_environment *changes, const char *interface) {
    changes->sets_interface =
        *interface && !getenv("NCCL_SOCKET_IFNAME") && !getenv("NCCL_SOCKET_FAMILY");
    char exactly[IF_NAMESIZE + 1];
    snprintf(exactly, sizeof exactly, "=%s", interface);
    return !changes->sets_interface || setenv("NCCL_SOCKET_IFNAME", exactly, true) == 0;
}

/* With NVLS, an NVSwitch adds the terms of a sum in an order that may differ from run to run, so a
 * resumed run would not repeat the original. Each communicator reads NCCL_ALGO anew, whereas
 * NCCL_NVLS_ENABLE is read once, and would hold for the host program's communicators too. */
static bool exclude_nvls(cs_nccl_environment *changes) {
    changes->sets_algorithms = !getenv("NCCL_ALGO");
    return !changes->sets_algorithms || setenv("NCCL_ALGO", "^NVLS,NVLSTree", true) == 0;
}

bool cs_nccl_environment_set(cs_nccl_environment *changes, const char *interface) {
    *changes = (cs_nccl_environment){0};
    /* An empty group makes NCCL copy nccl.conf into the environment now. It skips the variables
     * that are set, so our defaults would otherwise override the site's. */
    ncclGroupStart();
    ncclGroupEnd();
    return hide_comm_id(changes) && set_interface(changes, interface) && exclude_nvls(changes);
}

void cs_nccl_environment_restore(cs_nccl_environment *changes) {
    if (changes->sets_algorithms)
        unsetenv("NCCL_ALGO");
    if (changes->sets_interface)
        unsetenv("NCCL_SOCKET_IFNAME");
    if (changes->comm_id)
        setenv("NCCL_COMM_ID", changes->comm_id, true);
    free(changes->comm_id);
}
