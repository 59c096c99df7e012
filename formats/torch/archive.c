#include "torch/torch.h"

#include "storage/file.h"
#include "torch/zip.h"

#include <assert.h>
#include <string.h>

/* The number that the legacy form's first pickle holds, as the opcode LONG1. */
#define LEGACY_MAGIC "\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"

/* What torch.save writes when it is told not to compute them. */
#define NO_CRC 0

typedef enum { NEITHER, ZIP, LEGACY } form;

static cs_status read_form(form *found, cs_file *file, uint64_t begin, uint64_t size) {
    char start[32] = "";
    CS_TRY(cs_file_read(file, begin, start, CS_MIN(size, sizeof start)));
    bool is_legacy = start[0] == '\x80' && memmem(start, sizeof start, LEGACY_MAGIC, 12);
    /* A safetensors header can have any length, but then its ninth byte is a brace. */
    bool is_zip = memcmp(start, CS_ZIP_SIGNATURE, 4) == 0 && start[8] != '{';
    *found = is_zip ? ZIP : is_legacy ? LEGACY : NEITHER;
    return CS_OK;
}

cs_status cs_torch_probe_file(bool *matches, const char *path) {
    CS_SCOPED_FILE file = {0};
    form found = NEITHER;
    cs_status status = cs_file_open(&file, path);
    if (status == CS_OK)
        status = read_form(&found, &file, 0, file.size);
    *matches = found != NEITHER;
    return cs_unless_damaged(status);
}

cs_torch_storage *cs_torch_storage_find(const cs_torch_archive *archive, const char *key) {
    if (!key || archive->storage_count == 0)
        return NULL;
    return bsearch(&key, archive->storages, archive->storage_count, sizeof *archive->storages,
                   cs_by_name);
}

static cs_status add_storage(cs_torch_archive *archive, const char *key, uint64_t offset,
                             uint64_t size) {
    CS_TRY(CS_GROW(archive->storages, archive->storage_count));
    cs_torch_storage *storage = &archive->storages[archive->storage_count++];
    *storage = (cs_torch_storage){.offset = offset, .size = size};
    return cs_copy_string(&storage->key, key);
}

static cs_status sort_storages(cs_torch_archive *archive) {
    cs_torch_storage *storages = archive->storages;
    if (archive->storage_count > 1)
        qsort(storages, archive->storage_count, sizeof *storages, cs_by_name);
    for (size_t i = 1; i < archive->storage_count; i++)
        if (cs_by_name(&storages[i - 1], &storages[i]) == 0)
            return cs_fail(CS_DAMAGED, "it has the storage %s twice", storages[i].key);
    return CS_OK;
}

static cs_status refuse_big_endian(void) {
    return cs_fail(CS_UNSUPPORTED, "its values are big-endian; load and save it with PyTorch on a "
                                   "little-endian machine");
}

/* ---- The zip form ---- */

/* The name within the archive's one top folder. */
static const char *inner_name(const cs_zip_member *member) {
    const char *slash = strchr(member->name, '/');
    return slash ? slash + 1 : "";
}

static const cs_zip_member *find_member(const cs_zip *zip, const char *name) {
    for (size_t i = 0; i < zip->count; i++)
        if (strcmp(inner_name(&zip->members[i]), name) == 0)
            return &zip->members[i];
    return NULL;
}

static cs_status check_byte_order(const cs_zip *zip) {
    const cs_zip_member *member = find_member(zip, "byteorder");
    if (!member)
        return CS_OK;
    char order[8] = "";
    uint64_t offset;
    CS_TRY(cs_zip_locate(&offset, zip, member));
    CS_TRY(cs_file_read(zip->file, offset, order, CS_MIN(member->size, sizeof order - 1)));
    if (strcmp(order, "big") == 0)
        return refuse_big_endian();
    return strcmp(order, "little") == 0 ? CS_OK : cs_fail(CS_DAMAGED, "its byteorder is damaged");
}

static cs_status read_zip(cs_torch_archive *archive, const cs_zip *zip) {
    const cs_zip_member *pickle = find_member(zip, "data.pkl");
    if (!pickle)
        return cs_fail(CS_UNSUPPORTED, "a zip archive without data.pkl, so not from torch.save");
    if (find_member(zip, "constants.pkl"))
        return cs_fail(CS_UNSUPPORTED, "a TorchScript program; save its state_dict() instead");
    uint64_t offset;
    CS_TRY(cs_zip_locate(&offset, zip, pickle));
    CS_TRY(check_byte_order(zip));
    if (pickle->crc != NO_CRC) {
        cs_status status = cs_member_check_now(zip->file, offset, pickle->size, pickle->crc);
        if (status == CS_DAMAGED)
            return cs_fail(status, "CRC-32 mismatch in data.pkl; restore the file from a copy");
        CS_TRY(status);
    }
    CS_TRY(cs_pickle_read(&archive->root, &archive->pickle, zip->file, &offset,
                          offset + pickle->size));

    for (const cs_zip_member *member = zip->members; member < zip->members + zip->count; member++) {
        if (!cs_starts_with(inner_name(member), "data/"))
            continue;
        CS_TRY(cs_zip_locate(&offset, zip, member));
        CS_TRY(add_storage(archive, inner_name(member) + strlen("data/"), offset, member->size));
        if (member->crc != NO_CRC)
            CS_TRY(cs_members_add(&archive->file->members, offset, member->size, member->crc));
    }
    return sort_storages(archive);
}

/* ---- The legacy form ---- */

/* Only the references tell how wide a storage's elements are. That width stands in for its size
 * until its count has been read. */
static cs_status list_legacy_storages(cs_torch_archive *archive, const cs_py *keys) {
    for (size_t i = 0; i < cs_py_length(keys); i++) {
        const char *key = cs_py_string(cs_py_item(keys, i));
        if (!key)
            return cs_fail(CS_DAMAGED, "its list of storages is damaged");
        CS_TRY(add_storage(archive, key, 0, 0));
    }
    CS_TRY(sort_storages(archive));
    for (size_t i = 0; i < archive->pickle.references.count; i++) {
        const cs_py *id = archive->pickle.references.items[i]->arguments, *type = cs_py_item(id, 1);
        cs_torch_storage *storage = cs_torch_storage_find(archive, cs_py_string(cs_py_item(id, 2)));
        if (storage && (storage->size = cs_dtype_bytes(cs_torch_dtype(type), 1)) == 0)
            return cs_fail(CS_UNSUPPORTED, "it has a storage whose type is %s",
                           cs_py_label(type).text);
    }
    return CS_OK;
}

static cs_status open_legacy(cs_torch_archive *archive, uint64_t offset, uint64_t end) {
    enum { MAGIC, VERSION, SYSTEM, OBJECT, KEYS, PICKLES };
    const cs_py *values[PICKLES];
    cs_file *file = &archive->file->file;
    for (int i = 0; i < PICKLES; i++)
        CS_TRY(cs_pickle_read(&values[i], &archive->pickle, file, &offset, end));
    int64_t is_little;
    if (cs_py_integer(cs_py_get(values[SYSTEM], "little_endian"), &is_little) && !is_little)
        return refuse_big_endian();
    archive->root = values[OBJECT];

    CS_TRY(list_legacy_storages(archive, values[KEYS]));
    for (size_t i = 0; i < archive->storage_count; i++) {
        cs_torch_storage *storage =
            cs_torch_storage_find(archive, cs_py_string(cs_py_item(values[KEYS], i)));
        if (storage->size == 0)
            return cs_fail(CS_DAMAGED, "nothing refers to its storage %s", storage->key);
        uint64_t count = 0;
        storage->offset = offset + sizeof count;
        if (storage->offset <= end)
            CS_TRY(cs_file_read(file, offset, &count, sizeof count));
        if (storage->offset > end || count > (end - storage->offset) / storage->size)
            return cs_fail(CS_DAMAGED, "truncated within the storage %s; copy or download it again",
                           storage->key);
        storage->size *= count;
        offset = storage->offset + storage->size;
    }
    return CS_OK;
}

static cs_status open_either(cs_torch_archive *archive, uint64_t begin, uint64_t size) {
    cs_file *file = &archive->file->file;
    if (begin > file->size || size > file->size - begin)
        return cs_fail(CS_DAMAGED, "truncated: it ends before byte %s; copy or download it again",
                       cs_count_label(begin + size).text);
    form found;
    CS_TRY(read_form(&found, file, begin, size));
    if (found == NEITHER)
        return cs_fail(CS_DAMAGED, "not what torch.save writes, at byte %s",
                       cs_count_label(begin).text);
    if (found == LEGACY)
        return open_legacy(archive, begin, begin + size);
    CS_SCOPED(cs_zip) zip = {0};
    CS_TRY(cs_zip_open(&zip, file, begin, size));
    return read_zip(archive, &zip);
}

cs_status cs_torch_archive_open(cs_torch_archive *archive, cs_data_file *file, uint64_t begin,
                                uint64_t size) {
    assert(file->header_size == 0);
    *archive = (cs_torch_archive){.file = file};
    return cs_explain_download(cs_blame(open_either(archive, begin, size), "%s", file->file.path),
                               file->file.path);
}

void cs_torch_archive_free(cs_torch_archive *archive) {
    for (size_t i = 0; i < archive->storage_count; i++)
        free(archive->storages[i].key);
    free(archive->storages);
    cs_pickle_free(&archive->pickle);
    *archive = (cs_torch_archive){0};
}
