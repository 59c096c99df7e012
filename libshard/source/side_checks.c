#include "source/checkpoint.h"

#include "base/context.h"
#include "base/crc32c.h"
#include "base/json_read.h"
#include "base/memory.h"
#include "safetensors/header.h"
#include "storage/file.h"

#include <string.h>

static cs_status checksum_file(uint32_t *checksum, const char *path) {
    CS_SCOPED_FILE file = {0};
    CS_TRY(cs_file_open(&file, path));
    CS_TRY(cs_file_remainder(checksum, &file, 0, file.size));
    *checksum = cs_crc_finish(*checksum, file.size);
    return CS_OK;
}

cs_status cs_side_files_record(cs_catalog *catalog, const char *folder) {
    free(catalog->side_checksums);
    CS_TRY(CS_NEW(catalog->side_checksums, catalog->side_files.count));
    for (size_t i = 0; i < catalog->side_files.count; i++) {
        cs_path path;
        CS_TRY(cs_path_join(&path, folder, catalog->side_files.items[i]));
        CS_TRY(checksum_file(&catalog->side_checksums[i], path.text));
    }
    return CS_OK;
}

cs_status cs_side_file_has_changed(bool *has_changed, const cs_catalog *catalog, size_t index,
                                   const char *path) {
    uint32_t checksum = 0;
    cs_status status = catalog->side_checksums ? checksum_file(&checksum, path) : CS_OK;
    *has_changed = catalog->side_checksums && checksum != catalog->side_checksums[index];
    return status;
}

/* Only brackets are counted: a parsed tokenizer would take more memory than a whole job may. */
static cs_status check_json_ends(const char *path) {
    CS_SCOPED(cs_text) text = {0};
    CS_TRY(cs_file_load(&text, path, CS_MAX_JSON_FILE));
    const char *mark = text.data + strspn(text.data, " \t\r\n");
    if (*mark == '{' || *mark == '[')
        do
            mark = cs_json_member_end(mark + 1);
        while (*mark == ',');
    if (*mark == '\0')
        return cs_fail(CS_DAMAGED, "%s: the file is cut short; copy or download it again", path);
    return CS_OK;
}

static cs_status check_content(cs_file *file, const char *name, bool has_manifest) {
    if (cs_ends_with(name, CS_SAFETENSORS)) {
        CS_SCOPED(cs_header) header = {0};
        return cs_header_read(&header, file);
    }
    char start[64] = "";
    CS_TRY(cs_file_read(file, 0, start, CS_MIN(file->size, sizeof start - 1)));
    bool is_json = cs_is_json_name(name);
    /* A vocabulary or a template may well start as HTML does, with "<unk>" or "<s>". */
    bool may_be_page = is_json || strncasecmp(start, "<!DOCTYPE html", 14) == 0;
    cs_status status = may_be_page || !strchr(start, '<') ? cs_check_download(start) : CS_OK;
    /* The files that a config in UTF-16 refers to cannot be found, unless a manifest lists them. */
    if (status == CS_OK && is_json && !has_manifest)
        status = cs_refuse_utf16((cs_str){start, CS_MIN(file->size, sizeof start)});
    CS_TRY(cs_blame(status, "%s", file->path));
    if (file->size == 0 && !cs_ends_with(name, "merges.txt"))
        return cs_explain_download(CS_DAMAGED, file->path);
    return is_json ? check_json_ends(file->path) : CS_OK;
}

/* A model that was not downloaded has no files fetched for this. */
static cs_status check_plausible(const cs_checkpoint *checkpoint, const char *name,
                                 const char *path) {
    cs_file_kind kind = cs_file_kind_of(name);
    if (kind != CS_SETTINGS_FILE && kind != CS_WEIGHTS_FILE)
        return CS_OK;
    CS_SCOPED_FILE file = {0};
    CS_TRY(cs_file_open(&file, path));
    if (checkpoint->hub_mount && file.opened.is_remote)
        return CS_OK;
    return check_content(&file, name, checkpoint->contents.catalog.has_fingerprints);
}

/* Nobody edits a vocabulary's list, a SentencePiece model or weights by hand. */
static bool is_editable(const char *name) {
    cs_file_kind kind = cs_file_kind_of(name);
    return kind == CS_SETTINGS_FILE ? cs_is_json_name(name) || cs_ends_with(name, ".jinja")
                                    : kind != CS_WEIGHTS_FILE;
}

/* A file that came from a base, or from inside an archive, is not where the manifest put it. */
static cs_status compare_with_manifest(bool *has_changed, const cs_contents *contents,
                                       const char *name, const char *path) {
    const cs_catalog *catalog = &contents->catalog;
    size_t index = cs_names_find(&catalog->side_files, name);
    cs_path own;
    if (index == catalog->side_files.count || !contents->side_folder ||
        cs_path_join(&own, contents->side_folder, name) != CS_OK || strcmp(own.text, path) != 0)
        return CS_OK;
    return cs_side_file_has_changed(has_changed, catalog, index, path);
}

static cs_status check_file(const cs_checkpoint *checkpoint, const char *name, const char *path,
                            bool allows_edits) {
    cs_status status = check_plausible(checkpoint, name, path);
    if (status != CS_OK && checkpoint->contents.holds_side_files)
        cs_prefix_error("%s: %s", checkpoint->contents.path, name);
    CS_TRY(status);
    bool has_changed = false;
    if (!checkpoint->hub_mount)
        CS_TRY(compare_with_manifest(&has_changed, &checkpoint->contents, name, path));
    if (!has_changed)
        return CS_OK;
    if (!is_editable(name))
        return cs_fail(CS_DAMAGED,
                       "%s: has changed since the checkpoint was written; copy it from the "
                       "original model, or name a folder that has the right one with {base}",
                       path);
    if (!allows_edits)
        return cs_fail(CS_DAMAGED,
                       "%s: has changed since the checkpoint was written; copy it from the "
                       "original model or, if you edited it, record that with `coloshard convert`",
                       path);
    cs_note(&checkpoint->context, "%s has been edited since the checkpoint was written", path);
    return CS_OK;
}

cs_status cs_side_files_check(const cs_side_files *files, const cs_checkpoint *checkpoint,
                              cs_problems *problems) {
    for (size_t i = 0; i < files->names.count; i++)
        CS_TRY(cs_tolerate(problems, check_file(checkpoint, files->names.items[i],
                                                files->paths.items[i], problems == NULL)));
    return CS_OK;
}
