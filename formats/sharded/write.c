#include "sharded/sharded.h"

#include "safetensors/header.h"

/* The tensors that ranks of one size class have in one kind of file, in the order of their data. */
typedef struct {
    bool is_made;
    int size_class;
    size_t *indices, count;
} tensor_list;

static void list_tensors(tensor_list *list, const cs_sharded_store *sharded,
                         const cs_shard_file *file) {
    const cs_role_map *map = &sharded->maps[file->role];
    /* Rank 0 also has the tensors that are empty. */
    int size_class = file->rank == 0 ? -1 : cs_sharded_size_class(sharded, file->rank);
    if (list->is_made && list->size_class == size_class)
        return;
    *list = (tensor_list){true, size_class, list->indices, .count = 0};
    cs_coordinate at = cs_mesh_coordinate(sharded->store.catalog->mesh, file->rank);
    for (size_t i = 0; i < map->count; i++)
        if (cs_home_admits(map->homes[i], at) &&
            cs_shard_file_box(&(cs_box){0}, file, sharded->store.catalog, map->order[i]))
            list->indices[list->count++] = map->order[i];
}

/* PyTorch's reader takes each box's place from this string of JSON. */
static void put_offsets(cs_json_writer *metadata, const cs_catalog *catalog,
                        const cs_shard_file *file, const tensor_list *list) {
    cs_json_writer json = {0};
    cs_json_begin_object(&json, NULL);
    for (size_t i = 0; i < list->count; i++) {
        const cs_tensor *tensor = &catalog->tensors[list->indices[i]];
        cs_box box;
        cs_shard_file_box(&box, file, catalog, list->indices[i]);
        cs_json_begin_object(&json, tensor->name);
        cs_json_put_counts(&json, "saved_offsets", box.offset, tensor->shape.ndim);
        cs_json_end_object(&json);
    }
    cs_json_end_object(&json);
    metadata->text.failed |= json.text.failed;
    cs_json_put_string(metadata, CS_OFFSETS_KEY, json.text.data);
    cs_text_free(&json.text);
}

static cs_status create_file(const cs_sharded_store *sharded, const cs_shard_file *file,
                             tensor_list *list) {
    const cs_catalog *catalog = sharded->store.catalog;
    list_tensors(list, sharded, file);
    cs_path path;
    CS_TRY(cs_path_join(&path, sharded->folder, file->name.text));

    cs_header_writer header;
    cs_header_begin(&header, catalog->is_compressed);
    cs_json_put_string(&header.json, "format", "pt");
    cs_json_put_string(&header.json, CS_SHARD_KEY, "shard");
    cs_json_put_string(&header.json, "DCP_VERSION", "1.0");
    put_offsets(&header.json, catalog, file, list);
    cs_header_begin_entries(&header);
    for (size_t i = 0; i < list->count; i++) {
        const cs_tensor *tensor = &catalog->tensors[list->indices[i]];
        cs_box box;
        cs_shard_file_box(&box, file, catalog, list->indices[i]);
        cs_header_put_entry(&header, tensor, file->role, &box);
    }
    CS_TRY(cs_header_create_file(file->file, path.text, &header));
    return catalog->is_compressed ? CS_OK : cs_data_file_keep_checksums(file->file);
}

static cs_status seal(cs_store *store, const char *folder, bool is_owner) {
    const cs_sharded_store *sharded = (const cs_sharded_store *)store;
    cs_path path;
    CS_TRY(cs_path_join(&path, folder, CS_MANIFEST_NAME));
    CS_SCOPED(cs_text) manifest = {0};
    uint32_t id;
    CS_TRY(cs_manifest_text(&manifest, &id, store->catalog));
    for (int rank = sharded->ranks.first; cs_ranks_contain(sharded->ranks, rank); rank++)
        CS_TRY(cs_rank_record_write(sharded, rank, id));
    return is_owner ? cs_file_save(path.text, &manifest) : CS_OK;
}

static cs_status create_files(cs_sharded_store *sharded, tensor_list lists[CS_MAX_RANK_FILES]) {
    for (int rank = sharded->ranks.first; cs_ranks_contain(sharded->ranks, rank); rank++) {
        cs_sharded_map_rank(sharded, rank);
        cs_shard_file files[CS_MAX_RANK_FILES];
        int count = cs_shard_files(files, sharded, rank);
        for (const cs_shard_file *file = files; file < files + count; file++)
            CS_TRY(
                create_file(sharded, file, &lists[(int)file->role * CS_MAX_SECTIONS + file->part]));
    }
    return CS_OK;
}

cs_status cs_sharded_create(cs_store **store, const cs_catalog *catalog, const char *folder,
                            cs_ranks ranks) {
    static const cs_store_ops ops = {
        .list = cs_sharded_list, .seal = seal, .free = cs_sharded_store_free};
    CS_TRY(cs_sharded_store_create(store, &ops, catalog, folder, ranks));
    size_t *indices; /* the pages of unused kinds of file are never touched */
    tensor_list lists[CS_MAX_RANK_FILES];
    CS_TRY(CS_NEW(indices, CS_LENGTH(lists) * catalog->count));
    for (size_t i = 0; i < CS_LENGTH(lists); i++)
        lists[i] = (tensor_list){.indices = indices + i * catalog->count};
    cs_status status = create_files((cs_sharded_store *)*store, lists);
    free(indices);
    return status;
}
