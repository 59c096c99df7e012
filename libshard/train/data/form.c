#include "train/data/form.h"

#include "base/memory.h"
#include "storage/bad_download.h"
#include "storage/path.h"
#include "train/data/npy.h"

#include <string.h>
#include <strings.h>

#define KNOWN_FORMS ".bin, .npy, .txt or .jsonl"

static const struct {
    const char *extension;
    cs_data_form form;
} forms[] = {
    {".bin", CS_DATA_BIN},     {".npy", CS_DATA_NPY},    {".txt", CS_DATA_TXT},
    {".jsonl", CS_DATA_JSONL}, {".json", CS_DATA_JSONL}, {".ndjson", CS_DATA_JSONL},
};

/* What people find in place of their data. A raw .bin has no signature of its own, so these are
 * long enough not to occur as its first tokens. */
static const cs_impostor impostors[] = {
    {CS_SIGNATURE("version https://git-lfs"), CS_DAMAGED,
     "a Git LFS pointer, not the data; run `git lfs pull`"},
    {CS_SIGNATURE("\x1f\x8b\x08"), CS_UNSUPPORTED, "a gzip file; unpack it first"},
    {CS_SIGNATURE("\x28\xb5\x2f\xfd"), CS_UNSUPPORTED, "a Zstandard file; unpack it first"},
    {CS_SIGNATURE("\xfd\x37zXZ"), CS_UNSUPPORTED, "an xz file; unpack it first"},
    {CS_SIGNATURE("PK\x03\x04"), CS_UNSUPPORTED,
     "a zip archive, as numpy.savez and torch.save write; save the data as " KNOWN_FORMS},
    {CS_SIGNATURE("PAR1\x15"), CS_UNSUPPORTED, "a Parquet file; export it as .jsonl"},
    {CS_SIGNATURE("\xff\xfe\0\0"), CS_UNSUPPORTED, "text in UTF-32; save it as UTF-8"},
    {CS_SIGNATURE("\0\0\xfe\xff"), CS_UNSUPPORTED, "text in UTF-32; save it as UTF-8"},
};

static cs_status form_by_name(cs_data_form *form, const char *path) {
    const char *extension = strrchr(cs_path_name(path), '.');
    for (size_t i = 0; extension && i < CS_LENGTH(forms); i++) {
        if (strcasecmp(extension, forms[i].extension) == 0) {
            *form = forms[i].form;
            return CS_OK;
        }
    }
    return cs_fail(CS_UNSUPPORTED, "%s: unknown form of data; the extension must be " KNOWN_FORMS,
                   path);
}

cs_status cs_data_identify(cs_file *file, cs_data_form *form, const char *path) {
    if (cs_path_is_folder(path))
        return cs_fail(CS_UNSUPPORTED, "%s: a folder; name one " KNOWN_FORMS " file", path);
    CS_TRY(cs_file_open(file, path));
    if (file->size == 0)
        return cs_fail(CS_INVALID, "%s: too little data: the file is empty", path);

    char start[32] = "";
    size_t length = CS_MIN(file->size, sizeof start - 1);
    CS_TRY(cs_file_read(file, 0, start, length));
    cs_status status = cs_check_impostors(start, length, impostors, CS_LENGTH(impostors));
    CS_TRY(cs_blame(status, "%s", path));
    if (!cs_starts_with(start, CS_NPY_MAGIC))
        return form_by_name(form, path);
    *form = CS_DATA_NPY;
    return CS_OK;
}
