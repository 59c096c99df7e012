#include "tensor/unpacked.h"

#include "base/memory.h"

#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define MAX_FILES 256
#define MAX_BYTES (256 * CS_MIB)

cs_status cs_unpacked_check_room(size_t count, uint64_t bytes) {
    if (count <= MAX_FILES && bytes <= MAX_BYTES)
        return CS_OK;
    return cs_fail(CS_UNSUPPORTED, "one file has room for %d side files, of %s together", MAX_FILES,
                   cs_size_label(MAX_BYTES).text);
}

cs_status cs_unpacked_add(cs_unpacked *files, const char *name, uint64_t size) {
    if (!cs_is_side_file_name(name))
        return cs_fail(CS_DAMAGED, "\"%s\" cannot be the name of a side file", name);
    size_t number = files->names.count;
    CS_TRY(cs_unpacked_check_room(number + 1, files->bytes += size));
    CS_TRY(CS_GROW(files->descriptors, number));
    CS_TRY(cs_names_add(&files->names, name));
    files->descriptors[number] = memfd_create("side file", MFD_CLOEXEC);
    if (files->descriptors[number] < 0 || fchmod(files->descriptors[number], files->mode) != 0)
        return cs_fail_errno("cannot unpack %s", name);
    return CS_OK;
}

cs_status cs_unpacked_append(cs_unpacked *files, const void *data, size_t size) {
    size_t last = files->names.count - 1;
    if (write(files->descriptors[last], data, size) != (ssize_t)size)
        return cs_fail(CS_SYSTEM, "no room to unpack %s", files->names.items[last]);
    return CS_OK;
}

cs_status cs_unpacked_list(cs_side_files *list, const cs_unpacked *files) {
    cs_side_files_make_way(list, &files->names);
    for (size_t i = 0; i < files->names.count; i++)
        CS_TRY(cs_side_files_put(list, files->names.items[i],
                                 cs_label_printf("/proc/self/fd/%d", files->descriptors[i]).text));
    return CS_OK;
}

void cs_unpacked_free(cs_unpacked *files) {
    for (size_t i = 0; i < files->names.count; i++)
        if (files->descriptors[i] >= 0)
            close(files->descriptors[i]);
    free(files->descriptors);
    cs_names_free(&files->names);
}
