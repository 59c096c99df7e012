#include "layout/split.h"
#include "random_model.h"
#include "support.h"

#include <stdlib.h>
#include <string.h>

static void assert_extent(const cs_holding *holding, int box, int dim, int64_t begin, int64_t end) {
    const cs_box *global = &holding->boxes[box].global;
    cr_assert_eq(global->offset[dim], begin);
    cr_assert_eq(global->offset[dim] + global->size[dim], end);
}

Test(split, gpt2_rank_5_of_2x4) {
    cs_split fused = {
        .section_axis = CS_TP, .section_count = 3, .sections = {768, 768, 768}, .head_size = 64};
    cs_split_add(&fused, CS_TP, 1);
    cs_split_add(&fused, CS_DP, 0);
    cs_holding holding;
    cs_split_holding(&holding, &fused, &(cs_shape){2, {768, 2304}}, (cs_mesh){.dp = 2, .tp = 4}, 5);
    cr_assert_eq(holding.count, 3);
    for (int box = 0; box < 3; box++) {
        assert_extent(&holding, box, 0, 384, 768);
        assert_extent(&holding, box, 1, 192 + (int64_t)768 * box, 384 + (int64_t)768 * box);
    }
    cs_split rows = {0};
    assert_ok(cs_split_add_token(&rows, "S10", 0));
    cs_split_holding(&holding, &rows, &(cs_shape){2, {50257, 768}}, (cs_mesh){.dp = 2, .tp = 4}, 5);
    assert_extent(&holding, 0, 0, 18848, 25130);
}

Test(split, kv_heads_repeat_on_the_ranks_that_use_them) {
    cs_split kv = {.section_axis = CS_TP,
                   .section_count = 1,
                   .sections = {8},
                   .head_size = 4,
                   .repeat = {true}};
    assert_ok(cs_split_add_token(&kv, "S10", 0));
    for (int rank = 0; rank < 4; rank++) {
        cs_holding holding;
        cs_split_holding(&holding, &kv, &(cs_shape){2, {8, 32}}, (cs_mesh){.dp = 1, .tp = 4}, rank);
        assert_extent(&holding, 0, 0, rank < 2 ? 0 : 4, rank < 2 ? 4 : 8);
        cr_assert_eq(holding.boxes[0].first_holder, rank < 2 ? 0 : 2);
    }
    assert_fails(cs_split_check_heads(&kv, (cs_mesh){.dp = 1, .tp = 3}), CS_INVALID, "2 KV heads");
}

/* Counts the originals of each element, and checks that the local tensor keeps their order. */
static void tally_holding(int *originals, const cs_holding *holding, const cs_shape *shape,
                          int rank) {
    int64_t held = 0;
    for (int64_t position = 0; position < cs_shape_count(shape); position++) {
        for (int b = 0; b < holding->count; b++) {
            if (!box_holds(&holding->boxes[b].global, shape, position))
                continue;
            originals[position] += holding->boxes[b].first_holder == rank;
            cr_assert(box_holds(&holding->boxes[b].local, &holding->local, held));
            cr_assert_eq(cs_holding_overlap(holding, shape, (cs_range){position, position}).begin,
                         held);
            held++;
        }
    }
    cr_assert_eq(held, cs_shape_count(&holding->local));
}

Test(split, originals_cover_any_tensor_exactly_once) {
    uint64_t state = 2;
    for (int trial = 0; trial < 500; trial++) {
        cs_mesh mesh = random_mesh(&state);
        cs_shape shape = random_shape(&state, 5);
        cs_split split = random_split(&state, &shape, mesh.tp);
        assert_ok(cs_split_check_shape(&split, &shape));
        assert_ok(cs_split_check_heads(&split, mesh));
        int *originals = calloc((size_t)cs_shape_count(&shape) + 1, sizeof *originals);
        for (int rank = 0; rank < cs_mesh_size(mesh); rank++) {
            cs_holding holding;
            cs_split_holding(&holding, &split, &shape, mesh, rank);
            tally_holding(originals, &holding, &shape, rank);
        }
        for (int64_t position = 0; position < cs_shape_count(&shape); position++)
            cr_assert_eq(originals[position], 1, "trial %d", trial);
        free(originals);
    }
}

Test(split, survives_json) {
    uint64_t state = 3;
    for (int trial = 0; trial < 300; trial++) {
        cs_shape shape = random_shape(&state, 5);
        cs_split split = random_split(&state, &shape, 4), again;
        cs_json_writer json = {0};
        cs_json_begin_object(&json, NULL);
        cs_split_to_json(&json, "w", &split, shape.ndim);
        cs_json_end_object(&json);
        cJSON *root;
        assert_ok(cs_json_parse_object(&root, &json.text));
        assert_ok(cs_split_from_json(&again, root->child, &shape));
        cr_assert(cs_split_equal(&split, &again), "%s", json.text.data);
        cJSON_Delete(root);
        cs_text_free(&json.text);
    }
}

Test(split, shortcuts_agree_with_asking_every_rank) {
    uint64_t state = 4;
    for (int trial = 0; trial < 5000; trial++) {
        cs_mesh mesh = {.dp = 1 + trial % 13, .tp = 1 + trial / 13 % 12};
        cs_shape shape = random_shape(&state, trial % 2 ? 5 : 60);
        cs_split split = random_split(&state, &shape, mesh.tp);
        uint8_t changes[13 * 12] = {0};
        int class_of[13 * 12];
        cs_size_classes_mark(changes, &split, &shape, mesh);
        cs_size_classes_number(class_of, changes, mesh, (cs_ranks){0, cs_mesh_size(mesh)});
        bool on_bytes[] = {true, true};
        for (int rank = 0; rank < cs_mesh_size(mesh); rank++) {
            int first = 0;
            while (class_of[first] != class_of[rank])
                first++;
            cs_holding own, firsts;
            cs_split_holding(&own, &split, &shape, mesh, rank);
            cs_split_holding(&firsts, &split, &shape, mesh, first);
            bool agree = own.count == firsts.count;
            for (int b = 0; agree && b < own.count; b++) {
                const cs_box *box = &own.boxes[b].global;
                agree = memcmp(box->size, firsts.boxes[b].global.size, sizeof box->size) == 0 &&
                        cs_split_next_holder(&split, &shape, mesh, rank) == rank;
                on_bytes[0] &= cs_box_on_bytes(box, &shape, CS_F4);
                on_bytes[1] &= cs_box_on_bytes(box, &shape, CS_F6_E2M3);
            }
            if (!agree)
                cr_assert_fail("trial %d, rank %d", trial, rank);
        }
        cr_assert(on_bytes[0] == cs_split_on_bytes(&split, &shape, CS_F4, mesh) &&
                      on_bytes[1] == cs_split_on_bytes(&split, &shape, CS_F6_E2M3, mesh),
                  "trial %d", trial);
    }
}
