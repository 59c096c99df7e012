/* rank-00005.json: which checkpoint a rank's files belong to, and their checksums. */
#include "sharded/sharded.h"

#include "safetensors/header.h"
#include "storage/file.h"

#include <inttypes.h>
#include <string.h>

#define HEX_DIGITS 8

cs_status cs_rank_record_path(cs_path *path, const char *folder, int rank) {
    return cs_path_join(path, folder, cs_label_printf("rank-%05d.json", rank).text);
}

static void write_file(cs_json_writer *json, const cs_shard_file *shard) {
    const cs_data_file *file = shard->file;
    cs_text blocks = {0};
    cs_text_add(&blocks, "");
    for (uint64_t block = 0; file->checksums && block < cs_data_file_blocks(file); block++)
        cs_text_printf(&blocks, "%08" PRIx32, file->checksums[block]);
    json->text.failed |= blocks.failed;
    cs_json_begin_object(json, shard->name.text);
    cs_json_put_count(json, "size", file->file.size);
    cs_json_put_count(json, "header_size", file->header_size);
    cs_json_put_hex(json, "header_checksum", file->header_checksum);
    if (file->checksums)
        cs_json_put_string(json, "block_checksums", blocks.data);
    cs_json_end_object(json);
    cs_text_free(&blocks);
}

cs_status cs_rank_record_write(const cs_sharded_store *sharded, int rank, uint32_t id) {
    cs_path path;
    CS_TRY(cs_rank_record_path(&path, sharded->folder, rank));
    cs_shard_file files[CS_MAX_RANK_FILES];
    int count = cs_shard_files(files, sharded, rank);

    cs_json_writer json = {.line_depth = 3};
    cs_json_begin_object(&json, NULL);
    cs_json_put_hex(&json, "checkpoint", id);
    cs_json_put_count(&json, "rank", (uint64_t)rank);
    cs_json_put_count(&json, "block_size", CS_BLOCK_SIZE);
    cs_json_begin_object(&json, "files");
    for (int i = 0; i < count; i++)
        write_file(&json, &files[i]);
    cs_json_end_object(&json);
    cs_json_end_object(&json);
    CS_SCOPED(cs_text) text = json.text;
    return cs_file_save(path.text, &text);
}

static cs_status malformed(const char *record_path, const cs_shard_file *shard) {
    return cs_fail(CS_DAMAGED, "%s: its entry for %s is missing or malformed", record_path,
                   shard->name.text);
}

/* The header's checksum vouches for the index's, and that for the blocks'. */
static cs_status open_compressed(const cs_shard_file *shard) {
    cs_data_file *file = shard->file;
    uint32_t recorded = file->header_checksum;
    CS_TRY(cs_data_file_open_compressed(file, shard->data_size));
    if (file->header_checksum != recorded)
        return cs_fail(CS_DAMAGED, "%s: is from another checkpoint, or was rewritten",
                       file->file.path);
    return CS_OK;
}

static cs_status check_size(cs_data_file *file, uint64_t recorded) {
    if (file->file.size == recorded)
        return CS_OK;
    CS_SCOPED(cs_header) header = {0}; /* its reader can tell what became of the file */
    CS_TRY(cs_header_read(&header, &file->file));
    if (header.is_compressed) {
        file->header_size = header.size;
        CS_TRY(cs_data_file_open_compressed(file, header.data_size));
    }
    return cs_fail(CS_DAMAGED,
                   "%s: has %" PRIu64 " bytes, not %" PRIu64
                   "; it is from another checkpoint, or was rewritten",
                   file->file.path, file->file.size, recorded);
}

static cs_status open_file(const cs_shard_file *shard, const cs_sharded_store *sharded,
                           const cJSON *entry, const char *record_path) {
    cs_data_file *file = shard->file;
    int64_t size, header_size;
    const char *blocks = cs_json_string(cs_json_get(entry, "block_checksums"));
    if (!cs_json_count(cs_json_get(entry, "size"), &size) ||
        !cs_json_count(cs_json_get(entry, "header_size"), &header_size) ||
        !cs_json_hex(cs_json_get(entry, "header_checksum"), &file->header_checksum))
        return malformed(record_path, shard);
    bool is_compressed = sharded->store.catalog->is_compressed;
    if (!is_compressed &&
        (size - header_size != (int64_t)shard->data_size || !blocks ||
         strlen(blocks) != HEX_DIGITS * CS_CEIL_DIV(shard->data_size, CS_BLOCK_SIZE)))
        return malformed(record_path, shard);
    file->header_size = (uint64_t)header_size;

    cs_path path;
    CS_TRY(cs_path_join(&path, sharded->folder, shard->name.text));
    CS_TRY(cs_file_open(&file->file, path.text));
    CS_TRY(check_size(file, (uint64_t)size));
    if (is_compressed)
        return open_compressed(shard);
    CS_TRY(cs_data_file_keep_checksums(file));
    for (uint64_t block = 0; block < cs_data_file_blocks(file); block++)
        if (!cs_parse_hex(blocks + HEX_DIGITS * block, &file->checksums[block]))
            return malformed(record_path, shard);
    return CS_OK;
}

static cs_status check_identity(const cJSON *record, const char *path, int rank, uint32_t id) {
    uint32_t recorded_id;
    int64_t recorded_rank, block_size;
    if (!cs_json_hex(cs_json_get(record, "checkpoint"), &recorded_id) ||
        !cs_json_count(cs_json_get(record, "rank"), &recorded_rank) || recorded_rank != rank ||
        !cs_json_count(cs_json_get(record, "block_size"), &block_size) ||
        block_size != CS_BLOCK_SIZE)
        return cs_fail(CS_DAMAGED, "%s: not a record of rank %d", path, rank);
    if (recorded_id != id)
        return cs_fail(CS_DAMAGED,
                       "%s: belongs to another checkpoint, or " CS_MANIFEST_NAME
                       " has changed; restore both from one copy",
                       path);
    return CS_OK;
}

cs_status cs_rank_record_read(cs_sharded_store *sharded, int rank, uint32_t id,
                              cs_problems *problems) {
    cs_path path;
    CS_SCOPED_JSON record = NULL;
    CS_TRY(cs_rank_record_path(&path, sharded->folder, rank));
    CS_TRY(cs_json_load_object(&record, path.text));
    CS_TRY(check_identity(record, path.text, rank, id));
    cs_sharded_map_rank(sharded, rank);

    cs_shard_file files[CS_MAX_RANK_FILES];
    int count = cs_shard_files(files, sharded, rank);
    for (int i = 0; i < count; i++) {
        const cJSON *entry = cs_json_get(cs_json_get(record, "files"), files[i].name.text);
        cs_status status = open_file(&files[i], sharded, entry, path.text);
        if (status != CS_OK)
            cs_data_file_close(files[i].file);
        CS_TRY(cs_tolerate(problems, status));
    }
    return CS_OK;
}
