#include "support.h"

#include "base/memory.h"
#include "models/inventory.h"

#include <string.h>

/* The first of its layers is dense. */
static cs_model make_model(int64_t layers, int64_t experts) {
    cJSON *config = cJSON_Parse(
        "{\"model_type\": \"qwen3_moe\", \"hidden_size\": 4, \"num_attention_heads\": 2, "
        "\"num_key_value_heads\": 1, \"intermediate_size\": 8, \"moe_intermediate_size\": 6, "
        "\"vocab_size\": 10, \"mlp_only_layers\": [0], \"tie_word_embeddings\": true}");
    cJSON_AddNumberToObject(config, "num_hidden_layers", (double)layers);
    if (experts > 0)
        cJSON_AddNumberToObject(config, "num_experts", (double)experts);
    else /* An absent key would have its default. */
        cJSON_AddNullToObject(config, "num_experts");
    cs_model model;
    assert_ok(cs_model_from_config(&model, config));
    return model;
}

static void assert_match(const char *name, const char *rule, int64_t layer, int64_t expert) {
    CS_SCOPED(cs_model) model = make_model(3, 3);
    cs_name_match match = cs_rule_match(&model, name);
    cr_assert_str_eq(match.rule ? match.rule->name : "", rule, "%s", name);
    cr_assert_eq(match.numbers[CS_CAPTURE_LAYER], layer, "%s", name);
    cr_assert_eq(match.numbers[CS_CAPTURE_EXPERT], expert, "%s", name);
}

Test(rules, each_capture_gets_its_own_number) {
    assert_match("model.layers.1.mlp.experts.27.up_proj.weight",
                 "layers.#.mlp.experts.#.up_proj.weight", 1, 27);
    assert_match("wrapper.model.layers.10.mlp.gate.weight", "layers.#.mlp.gate.weight", 10, -1);
    assert_match("embed_tokens.weight", "embed_tokens.weight", -1, -1);
    assert_match("model.layers.1.mlp.experts.2.up_proj.scale", "", -1, -1);
    assert_match("model.layers.1.mlp.experts..up_proj.weight", "", -1, -1);
    assert_match("model.layers.#.mlp.gate.weight", "", -1, -1);
    assert_match("model.layers.1.embed_tokens.weight", "", -1, -1);
    CS_SCOPED(cs_model) model = make_model(3, 3);
    cr_assert_eq(cs_rule_match(&model, "a.b.layers.10.mlp.gate.weight").prefix_length, 4);
}

Test(rules, the_inventory_has_every_expert_of_every_sparse_layer) {
    CS_SCOPED(cs_model) model = make_model(3, 3);
    CS_SCOPED(cs_catalog) catalog;
    cs_catalog_init(&catalog);
    assert_ok(cs_inventory_fill(&catalog, &model));
    cr_assert_eq(catalog.count, 2 + 3 * 8 + 3 + 2 * (1 + 3 * 3));
    size_t index;
    for (int layer = 0; layer < 4; layer++)
        for (int expert = 0; expert < 4; expert++) {
            cs_label name =
                cs_label_printf("model.layers.%d.mlp.experts.%d.up_proj.weight", layer, expert);
            bool exists = layer > 0 && layer < 3 && expert < 3;
            cr_assert_eq(cs_catalog_find(&catalog, name.text, &index), exists, "%s", name.text);
            cr_assert_eq(cs_inventory_match(&model, name.text).rule != NULL, exists);
        }
    assert_ok(cs_inventory_check(&catalog, &model, "here", NULL));

    cr_assert(cs_catalog_find(&catalog, "model.layers.1.mlp.gate.weight", &index));
    catalog.tensors[index].shape.dims[0] = 2;
    assert_fails(cs_inventory_check(&catalog, &model, "here", NULL), CS_DAMAGED,
                 "calls for [3, 4]");
    catalog.tensors[index].shape.dims[0] = 3;
    cs_tensor extra = {.shape = {2, {6, 4}}, .dtype = {CS_F32}};
    assert_ok(cs_catalog_add(&catalog, "model.layers.1.mlp.experts.3.up_proj.weight", &extra));
    cs_catalog_sort(&catalog, NULL);
    assert_fails(cs_inventory_check(&catalog, &model, "here", NULL), CS_DAMAGED,
                 "no place for model.layers.1.mlp.experts.3.up_proj.weight");
    cr_assert(cs_catalog_find(&catalog, "model.layers.2.mlp.experts.2.up_proj.weight", &index));
    cs_catalog_remove(&catalog, index);
    assert_fails(cs_inventory_check(&catalog, &model, "here", NULL), CS_DAMAGED,
                 "model.layers.2.mlp.experts.2.up_proj.weight is missing");
}

Test(rules, counts_that_are_missing_or_absurd_are_refused) {
    static const struct {
        int64_t layers, experts;
        const char *saying;
    } cases[] = {
        {3, 0, "out of range"},
        {3, CS_MAX_CAPTURE_VALUES + 1, "out of range"},
        {CS_MAX_UNLIKE_LAYERS, CS_MAX_CAPTURE_VALUES, "out of range"},
        {CS_MAX_CAPTURE_VALUES, CS_MAX_CAPTURE_VALUES, "limit of 1024 layers"},
    };
    for (size_t i = 0; i < CS_LENGTH(cases); i++) {
        CS_SCOPED(cs_model) model = make_model(cases[i].layers, cases[i].experts);
        CS_SCOPED(cs_catalog) catalog;
        cs_catalog_init(&catalog);
        assert_fails(cs_inventory_fill(&catalog, &model), CS_DAMAGED, cases[i].saying);
    }
}

Test(rules, tp_divides_any_dimension_of_a_stack) {
    CS_SCOPED(cs_model) saved = make_model(3, 3), model;
    assert_ok(cs_model_in_form(&model, &saved, saved.memory_form, false));
    const cs_rule *gate_up = cs_rule_match(&model, "layers.1.mlp.experts.gate_up_proj").rule;
    const cs_rule *down = cs_rule_match(&model, "layers.1.mlp.experts.down_proj").rule;
    cr_assert(cs_shape_equal(&gate_up->shape, &(cs_shape){3, {3, 12, 4}}));
    cs_mesh mesh = {.dp = 1, .tp = 2};
    cs_split split;
    cs_holding holding;

    assert_ok(cs_rule_split(&split, gate_up, "gate_up", &gate_up->shape, mesh.tp));
    cs_split_holding(&holding, &split, &gate_up->shape, mesh, 1);
    cr_assert(cs_shape_equal(&holding.local, &(cs_shape){3, {3, 6, 4}}));
    cr_assert(holding.count == 2 && holding.boxes[0].global.offset[1] == 3 &&
              holding.boxes[1].global.offset[1] == 9);

    assert_ok(cs_rule_split(&split, down, "down", &down->shape, mesh.tp));
    cs_split_holding(&holding, &split, &down->shape, mesh, 1);
    cr_assert(cs_shape_equal(&holding.local, &(cs_shape){3, {3, 4, 3}}));
    cr_assert(holding.count == 1 && holding.boxes[0].global.offset[2] == 3);
    assert_fails(cs_rule_split(&split, down, "down", &(cs_shape){2, {4, 6}}, 2), CS_INVALID,
                 "has the shape [4, 6]");
}

Test(rules, any_tensor_has_a_place) {
    CS_SCOPED(cs_model) model = make_model(3, 5);
    static const struct {
        const char *name;
        cs_location at;
    } cases[] = {
        {"model.embed_tokens.weight", {CS_BEFORE_LAYERS, -1, -1, false}},
        {"model.layers.2.mlp.experts.4.up_proj.qweight", {CS_IN_LAYER, 2, 4, false}},
        {"model.layers.2.mlp.experts.down_proj_scale_inv", {CS_IN_LAYER, 2, -1, true}},
        {"model.layers.2.mlp.shared_experts.up_proj.weight", {CS_IN_LAYER, 2, -1, false}},
        {"model.layers.3.mlp.experts.1.up_proj.weight", {CS_AFTER_LAYERS, -1, 1, false}},
        {"mtp.layers.0.self_attn.q_proj.weight", {CS_AFTER_LAYERS, -1, -1, false}},
        {"model.norm.weight", {CS_AFTER_LAYERS, -1, -1, false}},
        {"lm_head.weight_scale", {CS_AFTER_LAYERS, -1, -1, false}},
        {"score.weight", {CS_AFTER_LAYERS, -1, -1, false}},
    };
    for (size_t i = 0; i < CS_LENGTH(cases); i++) {
        cs_location at = cs_model_locate(&model, cases[i].name, &(cs_shape){2, {5, 4}});
        cr_assert(at.part == cases[i].at.part && at.layer == cases[i].at.layer &&
                      at.expert == cases[i].at.expert && at.is_stack == cases[i].at.is_stack,
                  "%s", cases[i].name);
    }
}
