/* Rules with several captures and with three dimensions, in a family made up for the purpose. */
#include "base/memory.h"
#include "models/families.h"
#include "models/inventory.h"
#include "support.h"

static const cs_rule rules[] = {
    {"embed.weight", {VOCAB, HIDDEN}, 0, CS_IS_EMBEDDING},
    {"layers.{layer}.experts.{expert}.up.weight", {MLP, HIDDEN}, 0, 0},
    {"layers.{layer}.stack.gate_up", {EXPERTS, GATE_UP, HIDDEN}, 1, 0},
    {"layers.{layer}.stack.down", {EXPERTS, HIDDEN, MLP}, 2, 0},
    {"routers.{expert}.for.{layer}.bias", {HIDDEN}, WHOLE, 0},
    {"lm_head.weight", {VOCAB, HIDDEN}, 0, CS_IS_HEAD},
    {0},
};

static const cs_family family = {.model_type = "experts", .prefix = "model.", .rules = rules};
static const cs_model model = {
    .family = &family, .layers = 2, .experts = 3, .hidden = 4, .mlp = 6, .vocab = 10, .tied = true};

static void assert_match(const char *name, int rule, int64_t layer, int64_t expert) {
    cs_name_match match = cs_rule_match(&model, name);
    cr_assert_eq(match.rule, rule < 0 ? NULL : &rules[rule], "%s", name);
    cr_assert_eq(match.numbers[CS_CAPTURE_LAYER], layer, "%s", name);
    cr_assert_eq(match.numbers[CS_CAPTURE_EXPERT], expert, "%s", name);
}

Test(rules, each_capture_gets_its_own_number) {
    assert_match("model.layers.1.experts.27.up.weight", 1, 1, 27);
    assert_match("routers.27.for.1.bias", 4, 1, 27);
    assert_match("a.b.layers.10.stack.down", 3, 10, -1);
    assert_match("model.embed.weight", 0, -1, -1);
    assert_match("model.layers.1.experts.2.up.bias", -1, -1, -1);
    assert_match("model.layers.1.experts..up.weight", -1, -1, -1);
    assert_match("model.layers.{layer}.stack.down", -1, -1, -1);
    assert_match("model.layers.1.embed.weight", -1, -1, -1);
    cr_assert_eq(cs_rule_match(&model, "a.b.layers.10.stack.down").prefix_length, 4);
}

Test(rules, the_inventory_has_every_expert_of_every_layer) {
    cs_catalog catalog;
    cs_catalog_init(&catalog);
    assert_ok(cs_inventory_fill(&catalog, &model));
    cr_assert_eq(catalog.count, 1 + 2 * (3 + 2 + 3));
    size_t index;
    for (int layer = 0; layer < 3; layer++) {
        for (int expert = 0; expert < 4; expert++) {
            cs_label name = cs_label_printf("model.layers.%d.experts.%d.up.weight", layer, expert);
            bool exists = layer < 2 && expert < 3;
            cr_assert_eq(cs_catalog_find(&catalog, name.text, &index), exists, "%s", name.text);
            cr_assert_eq(cs_inventory_match(&model, name.text).rule != NULL, exists);
        }
    }
    cr_assert(cs_catalog_find(&catalog, "model.layers.1.stack.gate_up", &index));
    cr_assert(cs_shape_equal(&catalog.tensors[index].shape, &(cs_shape){3, {3, 12, 4}}));
    assert_ok(cs_inventory_check(&catalog, &model, "here", NULL));

    catalog.tensors[index].shape.dims[2] = 5;
    assert_fails(cs_inventory_check(&catalog, &model, "here", NULL), CS_DAMAGED,
                 "calls for [3, 12, 4]");
    catalog.tensors[index].shape.dims[2] = 4;
    cs_tensor extra = {.shape = {2, {6, 4}}};
    assert_ok(cs_catalog_add(&catalog, "model.layers.0.experts.3.up.weight", &extra));
    cs_catalog_sort(&catalog, NULL);
    assert_fails(cs_inventory_check(&catalog, &model, "here", NULL), CS_DAMAGED,
                 "no place for model.layers.0.experts.3.up.weight");
    cr_assert(cs_catalog_find(&catalog, "model.layers.1.experts.2.up.weight", &index));
    cs_catalog_remove(&catalog, index);
    assert_fails(cs_inventory_check(&catalog, &model, "here", NULL), CS_DAMAGED,
                 "model.layers.1.experts.2.up.weight is missing");
    cs_catalog_free(&catalog);
}

Test(rules, sizes_that_are_missing_or_too_large_are_refused) {
    cs_model changed[] = {model, model, model, model};
    changed[0].experts = 0;
    changed[1].experts = 1 << 23;
    changed[2].experts = changed[2].layers = 1 << 16;
    changed[3].experts = 1 << 16;
    changed[3].hidden = changed[3].mlp = 1 << 24;
    for (size_t i = 0; i < CS_LENGTH(changed); i++) {
        cs_catalog catalog;
        cs_catalog_init(&catalog);
        assert_fails(cs_inventory_fill(&catalog, &changed[i]), CS_DAMAGED, "out of range");
        cs_catalog_free(&catalog);
    }
}

Test(rules, tp_divides_any_of_three_dimensions) {
    const cs_mesh mesh = {.dp = 3, .tp = 2};
    const cs_shape gate_up = {3, {3, 12, 4}}, down = {3, {3, 4, 6}};
    cs_split split;
    cs_holding holding;
    assert_ok(cs_rule_split(&split, &model, &rules[2], "gate_up", &gate_up, mesh.tp));
    cs_split_holding(&holding, &split, &gate_up, mesh, 5);
    cr_assert_eq(holding.count, 2);
    cr_assert_arr_eq(&holding.boxes[0].global, (&(cs_box){{2, 3, 0}, {1, 3, 4}}), sizeof(cs_box));
    cr_assert_arr_eq(&holding.boxes[1].global, (&(cs_box){{2, 9, 0}, {1, 3, 4}}), sizeof(cs_box));

    assert_ok(cs_rule_split(&split, &model, &rules[3], "down", &down, mesh.tp));
    cs_split_holding(&holding, &split, &down, mesh, 3);
    cr_assert_eq(holding.count, 1);
    cr_assert_arr_eq(&holding.boxes[0].global, (&(cs_box){{1, 0, 3}, {1, 4, 3}}), sizeof(cs_box));
    assert_fails(cs_rule_split(&split, &model, &rules[3], "down", &(cs_shape){2, {4, 6}}, 2),
                 CS_INVALID, "has the shape [4, 6]");
}
