/* Where each rank's boxes lie in its files. */
#include "sharded/sharded.h"

#include "safetensors/header.h"

#include <assert.h>
#include <string.h>

/* Adds the sizes of the rank's boxes of the tensors at `positions` to its files' running totals. */
static void add_tensors(uint64_t *totals, const cs_sharded_store *sharded, cs_role role,
                        cs_range positions, int rank) {
    const cs_catalog *catalog = sharded->store.catalog;
    const cs_role_map *map = &sharded->maps[role];
    cs_coordinate at = cs_mesh_coordinate(catalog->mesh, rank);
    for (int64_t position = positions.begin; position < positions.end; position++) {
        if (!cs_home_admits(map->homes[position], at))
            continue;
        const cs_tensor *tensor = &catalog->tensors[map->order[position]];
        cs_holding holding;
        cs_split_holding(&holding, &tensor->split, &tensor->shape, catalog->mesh, rank);
        for (int b = 0; b < holding.count; b++)
            totals[b] += cs_dtype_bytes(tensor->dtype[role],
                                        cs_box_count(&holding.boxes[b].global, tensor->shape.ndim));
    }
}

int cs_sharded_size_class(const cs_sharded_store *sharded, int rank) {
    return sharded->class_of[rank - sharded->ranks.first];
}

static bool is_mapped(const cs_sharded_store *sharded, int rank) {
    return cs_ranks_contain(sharded->ranks, rank) &&
           sharded->is_mapped[cs_sharded_size_class(sharded, rank)];
}

static uint64_t *sizes_of(const cs_sharded_store *sharded, cs_role role, int rank) {
    size_t row = (size_t)cs_sharded_size_class(sharded, rank);
    return &sharded->maps[role].sizes[row * (size_t)sharded->parts];
}

static uint64_t *offsets_of(const cs_sharded_store *sharded, cs_role role, int rank,
                            size_t position) {
    const cs_role_map *map = &sharded->maps[role];
    size_t row =
        (size_t)cs_sharded_size_class(sharded, rank) * CS_CEIL_DIV(map->count, map->stride);
    return &map->offsets[(row + position / map->stride) * (size_t)sharded->parts];
}

static cs_data_file *file_of(const cs_sharded_store *sharded, int rank, cs_role role, int part) {
    size_t row = (size_t)(rank - sharded->ranks.first) * CS_ROLE_COUNT + role;
    return &sharded->store.files[row * (size_t)sharded->parts + (size_t)part];
}

static cs_status find_size_classes(cs_sharded_store *sharded) {
    const cs_catalog *catalog = sharded->store.catalog;
    uint8_t *changes;
    CS_TRY(CS_NEW(sharded->class_of, sharded->ranks.count));
    CS_TRY(CS_NEW(changes, cs_mesh_size(catalog->mesh)));
    for (size_t i = 0; i < catalog->count; i++)
        cs_size_classes_mark(changes, &catalog->tensors[i].split, &catalog->tensors[i].shape,
                             catalog->mesh);
    sharded->classes =
        cs_size_classes_number(sharded->class_of, changes, catalog->mesh, sharded->ranks);
    free(changes);
    return CS_NEW(sharded->is_mapped, sharded->classes);
}

/* A tensor without elements is listed by rank 0, wherever it belongs. */
static int only_index(const cs_tensor *tensor, cs_axis axis) {
    const cs_axis_placement *on = cs_split_placement(&tensor->split, axis);
    bool has_one = on && on->dim == CS_NO_DIM && on->first == on->last;
    return has_one && cs_shape_count(&tensor->shape) > 0 ? on->first : -1;
}

static cs_status prepare_map(cs_sharded_store *sharded, cs_role role) {
    const cs_catalog *catalog = sharded->store.catalog;
    cs_role_map *map = &sharded->maps[role];
    CS_TRY(cs_data_order(&map->order, &map->count, catalog, role));
    CS_TRY(CS_NEW(map->position, catalog->count));
    CS_TRY(CS_NEW(map->homes, map->count));
    for (size_t position = 0; position < map->count; position++) {
        const cs_tensor *tensor = &catalog->tensors[map->order[position]];
        map->position[map->order[position]] = position;
        map->homes[position] = (cs_home){only_index(tensor, CS_PP), only_index(tensor, CS_EP)};
    }

    size_t files = (size_t)sharded->classes * (size_t)sharded->parts;
    size_t allowance = CS_MIB + 128 * map->count;
    map->stride = 1 + files * map->count * sizeof *map->offsets / allowance;
    CS_TRY(CS_NEW(map->sizes, files));
    return CS_NEW(map->offsets, files * CS_CEIL_DIV(map->count, map->stride));
}

void cs_sharded_map_rank(cs_sharded_store *sharded, int rank) {
    if (is_mapped(sharded, rank))
        return;
    CS_FOR_EACH_ROLE (role) {
        const cs_role_map *map = &sharded->maps[role];
        uint64_t *totals = sizes_of(sharded, role, rank);
        for (size_t position = 0; position < map->count; position += map->stride) {
            memcpy(offsets_of(sharded, role, rank, position), totals,
                   (size_t)sharded->parts * sizeof *totals);
            size_t end = CS_MIN(position + map->stride, map->count);
            add_tensors(totals, sharded, role, (cs_range){(int64_t)position, (int64_t)end}, rank);
        }
    }
    sharded->is_mapped[cs_sharded_size_class(sharded, rank)] = true;
}

cs_status cs_sharded_store_create(cs_store **store, const cs_store_ops *ops,
                                  const cs_catalog *catalog, const char *folder, cs_ranks ranks) {
    CS_TRY(cs_mesh_check_ranks(catalog->mesh, ranks));
    ranks = cs_mesh_resolve_ranks(catalog->mesh, ranks);
    int parts = 1;
    for (size_t i = 0; i < catalog->count; i++)
        parts = CS_MAX(parts, cs_split_max_boxes(&catalog->tensors[i].split, catalog->mesh));
    size_t file_count = (size_t)ranks.count * CS_ROLE_COUNT * (size_t)parts;
    CS_TRY(cs_store_create(store, sizeof(cs_sharded_store), ops, catalog, file_count));
    cs_sharded_store *sharded = (cs_sharded_store *)*store;
    sharded->ranks = ranks;
    sharded->parts = parts;
    CS_TRY(find_size_classes(sharded));
    CS_FOR_EACH_ROLE (role)
        CS_TRY(prepare_map(sharded, role));
    return cs_copy_string(&sharded->folder, folder);
}

void cs_sharded_store_free(cs_store *store) {
    cs_sharded_store *sharded = (cs_sharded_store *)store;
    CS_FOR_EACH_ROLE (role) {
        free(sharded->maps[role].order);
        free(sharded->maps[role].position);
        free(sharded->maps[role].homes);
        free(sharded->maps[role].offsets);
        free(sharded->maps[role].sizes);
    }
    free(sharded->class_of);
    free(sharded->is_mapped);
    free(sharded->folder);
    free(sharded->next_here);
    free(sharded);
}

void cs_sharded_offsets(uint64_t offsets[CS_MAX_SECTIONS], cs_ref tensor, int rank) {
    const cs_sharded_store *sharded = (const cs_sharded_store *)tensor.store;
    const cs_role_map *map = &sharded->maps[tensor.role];
    assert(is_mapped(sharded, rank));
    size_t position = map->position[tensor.index];
    memcpy(offsets, offsets_of(sharded, tensor.role, rank, position),
           (size_t)sharded->parts * sizeof *offsets);
    cs_range since = {(int64_t)(position - position % map->stride), (int64_t)position};
    if (cs_range_length(since) > 0)
        add_tensors(offsets, sharded, tensor.role, since, rank);
}

/* Gives the piece its place in one of a rank's files, if that is here. */
static void locate(cs_piece *piece, cs_ref tensor, int rank, int part) {
    const cs_sharded_store *sharded = (const cs_sharded_store *)tensor.store;
    if (!is_mapped(sharded, rank) || !file_of(sharded, rank, tensor.role, part)->file.path)
        return;
    uint64_t offsets[CS_MAX_SECTIONS] = {0};
    cs_sharded_offsets(offsets, tensor, rank);
    piece->file = file_of(sharded, rank, tensor.role, part);
    piece->offset = offsets[part];
}

/* The lowest rank from `rank` on that may hold a box; the mesh's size if there is none. */
static int next_rank(cs_ref tensor, int rank, bool skips_absent) {
    const int *next_here = ((const cs_sharded_store *)tensor.store)->next_here;
    const cs_tensor *described = cs_ref_tensor(tensor);
    for (;; rank = next_here[rank]) {
        rank = cs_split_next_holder(&described->split, &described->shape,
                                    tensor.store->catalog->mesh, rank);
        if (!skips_absent || next_here[rank] == rank)
            return rank;
    }
}

static void borrow_replica(cs_piece *piece, cs_ref tensor) {
    int ranks = cs_mesh_size(tensor.store->catalog->mesh);
    for (int rank = piece->rank;
         !piece->file && (rank = next_rank(tensor, rank + 1, true)) < ranks;) {
        cs_holding holding;
        cs_catalog_holding(&holding, tensor.store->catalog, tensor.index, rank);
        for (int b = 0; b < holding.count; b++)
            if (cs_boxes_intersect(&holding.boxes[b].global, &piece->box, piece->shape->ndim))
                locate(piece, tensor, rank, b);
    }
}

cs_status cs_sharded_list(cs_ref tensor, const cs_piece_query *query) {
    const cs_catalog *catalog = tensor.store->catalog;
    const cs_shape *shape = &cs_ref_tensor(tensor)->shape;
    cs_ranks ranks = cs_mesh_resolve_ranks(catalog->mesh, query->ranks);
    for (int rank = next_rank(tensor, ranks.first, query->skips_absent);
         cs_ranks_contain(ranks, rank); rank = next_rank(tensor, rank + 1, query->skips_absent)) {
        cs_holding holding;
        cs_catalog_holding(&holding, catalog, tensor.index, rank);
        for (int b = 0; b < holding.count; b++) {
            const cs_held_box *held = &holding.boxes[b];
            if (cs_range_length(cs_box_overlap(&held->global, shape, query->range)) == 0)
                continue;
            cs_piece piece = {shape, held->global, .rank = rank, .first_rank = held->first_holder,
                              .local = held->local};
            locate(&piece, tensor, rank, b);
            if (query->borrows_replicas && rank == held->first_holder)
                borrow_replica(&piece, tensor);
            CS_TRY(query->visit(query->user, &piece));
        }
    }
    return CS_OK;
}

int cs_shard_files(cs_shard_file files[CS_MAX_RANK_FILES], const cs_sharded_store *sharded,
                   int rank) {
    if (!is_mapped(sharded, rank))
        return 0;
    const char *suffix = cs_tensor_file_suffix(sharded->store.catalog->is_compressed);
    int count = 0;
    CS_FOR_EACH_ROLE (role) {
        bool is_working = role == CS_WORKING;
        for (int part = 0; part < sharded->parts; part++) {
            uint64_t size = sizes_of(sharded, role, rank)[part];
            if (size == 0 && (part > 0 || (!is_working && sharded->maps[role].count == 0)))
                continue;
            cs_label name =
                cs_label_printf("%s%srank-%05d-part-%d%s", is_working ? "" : cs_role_name(role),
                                is_working ? "" : "/", rank, part + 1, suffix);
            files[count++] =
                (cs_shard_file){rank, role, part, name, size, file_of(sharded, rank, role, part)};
        }
    }
    return count;
}

bool cs_shard_file_box(cs_box *box, const cs_shard_file *file, const cs_catalog *catalog,
                       size_t index) {
    const cs_shape *shape = &catalog->tensors[index].shape;
    if (cs_shape_count(shape) == 0) {
        *box = cs_box_whole(shape);
        return file->rank == 0 && file->part == 0;
    }
    cs_holding holding;
    cs_catalog_holding(&holding, catalog, index, file->rank);
    if (file->part < holding.count)
        *box = holding.boxes[file->part].global;
    return file->part < holding.count;
}
