/* The CPU as a device, and the instruction sets that its `math` is built for. `start_math` takes
 * the best that the processor has; tests must reach each of them. */
#ifndef CS_CPU_PATHS_H
#define CS_CPU_PATHS_H

#include "kernels.h"

typedef enum { CS_MATH_PORTABLE, CS_MATH_AVX2, CS_MATH_AVX512, CS_MATH_PATHS } cs_math_path;

bool cs_math_path_available(cs_math_path path);
cs_math_path cs_best_math_path(void);
/* Of a path that is available. */
const cs_math *cs_math_on(cs_math_path path);

/* Host memory as a device. It defers nothing. Any thread may use it, but only one its `math`. */
cs_device *cs_cpu_device(void);
/* Another CPU device, with threads of its own and its `math` started on `path`. Close it. */
cs_status cs_cpu_open(cs_device **device, cs_math_path path, int threads);
/* One for checking a GPU against. It has one thread and does not load OpenBLAS, so it works on any
 * host, but suits only small sizes. Close it. */
cs_status cs_cpu_open_reference(cs_device **device);

#endif
