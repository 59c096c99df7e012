#include "sharded/sharded.h"

#include "base/memory.h"

#include <string.h>

static cs_status note_who_is_here(cs_sharded_store *sharded) {
    int ranks = cs_mesh_size(sharded->store.catalog->mesh);
    CS_TRY(CS_NEW(sharded->next_here, ranks + 1));
    sharded->next_here[ranks] = ranks;
    for (int rank = ranks - 1; rank >= 0; rank--) {
        cs_shard_file files[CS_MAX_RANK_FILES];
        sharded->next_here[rank] = sharded->next_here[rank + 1];
        for (int i = cs_shard_files(files, sharded, rank); i-- > 0;)
            if (files[i].file->file.path)
                sharded->next_here[rank] = rank;
    }
    return CS_OK;
}

cs_status cs_sharded_probe(bool *matches, const cs_probed *probed) {
    *matches = probed->is_folder ? cs_names_contain(&probed->entries, CS_MANIFEST_NAME)
                                 : strcmp(cs_path_name(probed->path), CS_MANIFEST_NAME) == 0;
    return CS_OK;
}

cs_status cs_sharded_open(cs_contents *contents, const char *path, const cs_reading *reading) {
    static const cs_store_ops ops = {
        .list = cs_sharded_list, .audit = cs_sharded_audit, .free = cs_sharded_store_free};
    cs_path folder, file;
    CS_TRY(cs_path_is_folder(path) ? cs_path_printf(&folder, "%s", path)
                                   : cs_path_parent(&folder, path));
    contents->has_manifest = contents->has_rank_files = true;
    CS_TRY(cs_copy_string(&contents->path, folder.text));
    CS_TRY(cs_copy_string(&contents->side_folder, folder.text));

    uint32_t id;
    CS_TRY(cs_path_join(&file, folder.text, CS_MANIFEST_NAME));
    CS_TRY(cs_manifest_read(&contents->catalog, &id, file.text));
    CS_TRY(cs_sharded_store_create(&contents->store, &ops, &contents->catalog, folder.text,
                                   reading->ranks));

    cs_sharded_store *sharded = (cs_sharded_store *)contents->store;
    for (int rank = sharded->ranks.first; cs_ranks_contain(sharded->ranks, rank); rank++) {
        CS_TRY(cs_rank_record_path(&file, folder.text, rank));
        if (cs_path_exists(file.text))
            CS_TRY(cs_tolerate(reading->problems,
                               cs_rank_record_read(sharded, rank, id, reading->problems)));
        else
            CS_TRY(cs_names_add(&contents->absent, cs_path_name(file.text)));
    }
    return note_who_is_here(sharded);
}
