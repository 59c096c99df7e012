/* mesh_probe < CASES
 *
 * Shows what each rank holds, for splits that no layout file can express. The input is numbers:
 *
 *     case:   PP DP EP TP  FIRST_RANK RANKS  TENSORS tensor...
 *     tensor: NDIM SIZE...  PLACEMENTS (AXIS DIM FIRST LAST)...
 *             AXIS HEAD_SIZE SECTIONS (SIZE REPEAT)...
 *
 * Each case gets a line of JSON. Tensors are in fp32, and size classes are of the given ranks. */
#include "base/json_write.h"
#include "base/memory.h"
#include "tensor/catalog.h"

#include <stdio.h>

static void require(bool holds) {
    if (!holds) {
        fprintf(stderr, "mesh_probe: %s\n", cs_last_error());
        exit(1);
    }
}

/* The end of the input is the end of the program. */
static int next_number(void) {
    char word[16];
    if (scanf("%15s", word) != 1)
        exit(0);
    return (int)strtol(word, NULL, 10);
}

static cs_tensor read_tensor(cs_mesh mesh) {
    cs_tensor tensor = {.shape.ndim = next_number(), .dtype = {[CS_WORKING] = CS_F32}};
    cs_split *split = &tensor.split;
    for (int d = 0; d < tensor.shape.ndim; d++)
        tensor.shape.dims[d] = next_number();
    for (int left = next_number(); left > 0; left--) {
        cs_axis axis = (cs_axis)next_number();
        int dim = next_number(), first = next_number(), last = next_number();
        if (dim == CS_NO_DIM)
            cs_split_confine(split, axis, first, last);
        else
            cs_split_add(split, axis, dim);
    }
    split->section_axis = (uint8_t)next_number();
    split->head_size = next_number();
    split->section_count = (uint8_t)next_number();
    for (int s = 0; s < split->section_count; s++) {
        split->sections[s] = next_number();
        split->repeat[s] = next_number();
    }
    require(cs_split_check_shape(split, &tensor.shape) == CS_OK &&
            cs_split_check_heads(split, mesh) == CS_OK);
    return tensor;
}

static void put_rank(cs_json_writer *json, const cs_tensor *tensor, cs_mesh mesh, int rank) {
    const cs_split *split = &tensor->split;
    int ndim = tensor->shape.ndim;
    cs_holding holding;
    cs_split_holding(&holding, split, &tensor->shape, mesh, rank);
    cs_json_begin_object(json, NULL);
    cs_json_put_counts(json, "shape", holding.local.dims, holding.local.ndim);
    cs_json_put_count(json, "twin", (uint64_t)cs_split_twin(split, mesh, rank));
    cs_json_put_count(json, "next",
                      (uint64_t)cs_split_next_holder(split, &tensor->shape, mesh, rank));
    cs_json_begin_array(json, "boxes");
    for (const cs_held_box *box = holding.boxes; box < holding.boxes + holding.count; box++) {
        cs_json_begin_object(json, NULL);
        cs_json_put_counts(json, "offset", box->global.offset, ndim);
        cs_json_put_counts(json, "size", box->global.size, ndim);
        cs_json_put_counts(json, "local_offset", box->local.offset, ndim);
        cs_json_put_counts(json, "local_size", box->local.size, ndim);
        cs_json_put_counts(json, "copy", (int64_t[]){box->copy, box->copies, box->first_holder}, 3);
        cs_json_end_object(json);
    }
    cs_json_end_array(json);
    cs_json_end_object(json);
}

static void put_tensor(cs_json_writer *json, const cs_tensor *tensor, cs_mesh mesh) {
    cs_json_begin_object(json, NULL);
    cs_json_put_bool(json, "4", cs_split_on_bytes(&tensor->split, &tensor->shape, CS_F4, mesh));
    cs_json_put_bool(json, "6",
                     cs_split_on_bytes(&tensor->split, &tensor->shape, CS_F6_E2M3, mesh));
    cs_json_put_count(json, "max_boxes", (uint64_t)cs_split_max_boxes(&tensor->split, mesh));
    cs_json_begin_array(json, "ranks");
    for (int rank = 0; rank < cs_mesh_size(mesh); rank++)
        put_rank(json, tensor, mesh, rank);
    cs_json_end_array(json);
    cs_json_end_object(json);
}

static void put_catalog(cs_json_writer *json, const cs_catalog *catalog, cs_ranks ranks) {
    static uint64_t bytes[CS_MAX_RANKS];
    static int class_of[CS_MAX_RANKS];
    uint8_t changes[CS_MAX_RANKS] = {0};
    cs_json_begin_array(json, "tensors");
    for (size_t i = 0; i < catalog->count; i++) {
        const cs_tensor *tensor = &catalog->tensors[i];
        put_tensor(json, tensor, catalog->mesh);
        cs_size_classes_mark(changes, &tensor->split, &tensor->shape, catalog->mesh);
    }
    cs_json_end_array(json);

    require(cs_catalog_rank_bytes(bytes, catalog) == CS_OK);
    cs_json_put_counts(json, "bytes", (const int64_t *)bytes, cs_mesh_size(catalog->mesh));
    cs_size_classes_number(class_of, changes, catalog->mesh, ranks);
    cs_json_begin_array(json, "classes");
    for (int i = 0; i < ranks.count; i++)
        cs_json_put_count(json, NULL, (uint64_t)class_of[i]);
    cs_json_end_array(json);
}

int main(void) {
    for (;;) {
        cs_catalog catalog;
        cs_ranks ranks;
        cs_catalog_init(&catalog);
        int *const fields[] = {&catalog.mesh.pp, &catalog.mesh.dp, &catalog.mesh.ep,
                               &catalog.mesh.tp, &ranks.first,     &ranks.count};
        for (size_t i = 0; i < CS_LENGTH(fields); i++)
            *fields[i] = next_number();
        for (int left = next_number(); left > 0; left--) {
            cs_tensor tensor = read_tensor(catalog.mesh);
            require(cs_catalog_add(&catalog, "w", &tensor) == CS_OK);
        }
        cs_json_writer json = {0};
        cs_json_begin_object(&json, NULL);
        put_catalog(&json, &catalog, ranks);
        cs_json_end_object(&json);
        require(cs_text_status(&json.text) == CS_OK);
        puts(json.text.data);
        cs_text_free(&json.text);
        cs_catalog_free(&catalog);
    }
}
