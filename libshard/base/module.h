/* Plug-in modules: the MPI, CUDA, NCCL, HDF5 and Hub back ends, loaded only when used. */
#ifndef CS_BASE_MODULE_H
#define CS_BASE_MODULE_H

#include "base/status.h"
#include "colodoctor.h"

/* A module links to nothing of ours. It is handed this function to set the error message with. */
typedef void cs_error_fn(const char *format, ...) CS_PRINTF(1, 2);

#define CS_MODULE_EXPORT __attribute__((visibility("default")))

/* Whether the symbols of a module's libraries are seen by what is loaded later. MPI's own plug-ins
 * look for them, whereas HDF5 and OpenSSL must not shadow the copies that Python brings. */
typedef enum { CS_MODULE_PRIVATE, CS_MODULE_GLOBAL } cs_module_scope;

/* The table `symbol` in lib/coloshard/NAME.so, under the prefix that holds this code (the shared
 * library or the program, links followed), or in the folder that COLOSHARD_MODULES names. Modules
 * are never unloaded. */
cs_status cs_module_find(const void **table, const char *name, const char *symbol,
                         cs_module_scope scope);

#endif
