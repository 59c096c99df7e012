#include "base/module.h"

#include "base/path.h"

#include <dlfcn.h>
#include <link.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* The file that this code was loaded from: the shared library, or else the program. */
static cs_status own_file(cs_path *file) {
    static const char anchor = 0;
    Dl_info info;
    struct link_map *object;
    if (!dladdr1(&anchor, &info, (void **)&object, RTLD_DL_LINKMAP) || !object->l_name[0])
        return cs_path_printf(file, "/proc/self/exe");
    /* The name may be relative to a folder that the process has left. The origin is absolute. */
    cs_path origin;
    void *self = dlopen(object->l_name, RTLD_LAZY | RTLD_NOLOAD);
    bool has_origin = self && dlinfo(self, RTLD_DI_ORIGIN, origin.text) == 0;
    if (self)
        dlclose(self);
    if (!has_origin)
        return cs_fail(CS_SYSTEM, "cannot tell where %s was loaded from", object->l_name);
    return cs_path_join(file, origin.text, cs_path_name(object->l_name));
}

static cs_status module_path(cs_path *path, const char *name) {
    const char *chosen = getenv("COLOSHARD_MODULES");
    if (chosen)
        return cs_path_printf(path, "%s/%s.so", chosen, name);
    cs_path loaded, file, folder, above;
    CS_TRY(own_file(&loaded));
    if (!realpath(loaded.text, file.text))
        return cs_fail_errno("%s", loaded.text);
    CS_TRY(cs_path_parent(&folder, file.text));
    CS_TRY(cs_path_parent(&above, folder.text));
    CS_TRY(cs_path_join(&folder, above.text, "lib/coloshard"));
    /* A multiarch folder such as lib/x86_64-linux-gnu lies one level deeper. */
    if (access(folder.text, F_OK) != 0 && strcmp(cs_path_name(above.text), "lib") == 0)
        CS_TRY(cs_path_join(&folder, above.text, "coloshard"));
    return cs_path_printf(path, "%s/%s.so", folder.text, name);
}

cs_status cs_module_find(const void **table, const char *name, const char *symbol,
                         cs_module_scope scope) {
    cs_path path;
    CS_TRY(module_path(&path, name));
    if (access(path.text, F_OK) != 0)
        return cs_fail(CS_UNSUPPORTED,
                       "this build has no %s back end (%s is absent); install its development "
                       "files and build again",
                       name, path.text);
    void *module =
        dlopen(path.text, RTLD_NOW | (scope == CS_MODULE_GLOBAL ? RTLD_GLOBAL : RTLD_LOCAL));
    *table = module ? dlsym(module, symbol) : NULL;
    if (!*table)
        return cs_fail(CS_UNSUPPORTED,
                       "cannot load the %s back end: %s; install what it lacks, or add that "
                       "library's folder to LD_LIBRARY_PATH",
                       name, dlerror());
    return CS_OK;
}

bool cs_module_exists(const char *name) {
    cs_path path;
    return module_path(&path, name) == CS_OK && access(path.text, F_OK) == 0;
}
