/* Whether this machine has a GPU, found without the CUDA module, which may be what is broken. */
#ifndef CS_BASE_GPU_PRESENCE_H
#define CS_BASE_GPU_PRESENCE_H

#include <stdbool.h>

/* True if there is an NVIDIA GPU that this process is meant to have, even one that it cannot use.
 * GPUs that CUDA_VISIBLE_DEVICES, a container or a batch system keeps from it do not count.
 * It may start the driver, after which a forked child cannot use CUDA. */
bool cs_machine_has_gpu(void);

#endif
