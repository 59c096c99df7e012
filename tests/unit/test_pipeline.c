/* The public API on random models, with budgets so small that every tensor takes many tiles. */
#include "base/crc32c.h"
#include "base/memory.h"
#include "colotrain.h"
#include "layout/split.h"
#include "random_model.h"
#include "safetensors/header.h"
#include "support.h"

#include <string.h>

#define TENSORS 6

typedef struct {
    cs_shape shapes[TENSORS];
    cs_dtype dtypes[TENSORS];
    const char *values[TENSORS];
    cs_text data;
} model;

static cs_label name_of(size_t index) {
    return cs_label_printf("t%zu", index);
}

static uint64_t size_of(const model *self, size_t index) {
    return cs_dtype_bytes(self->dtypes[index], cs_shape_count(&self->shapes[index]));
}

/* Writes source.safetensors, and a layout for `mesh` in layout.json. */
static model make_model(uint64_t *state, cs_mesh mesh) {
    static const cs_dtype dtypes[] = {CS_U8, CS_F16, CS_BF16, CS_F32, CS_I64};
    model self = {0};
    cs_header_writer header;
    cs_header_begin(&header, false);
    cs_header_begin_entries(&header);
    cs_json_writer layout = {0};
    cs_json_begin_object(&layout, NULL);
    for (size_t i = 0; i < TENSORS; i++) {
        self.shapes[i] = random_shape(state, 9);
        self.dtypes[i] = dtypes[random_below(state, CS_LENGTH(dtypes))];
        cs_split split = random_split(state, &self.shapes[i], mesh.tp);
        cs_split_to_json(&layout, name_of(i).text, &split, self.shapes[i].ndim);
        cs_label name = name_of(i);
        cs_tensor tensor = {name.text, self.shapes[i], .dtype = {self.dtypes[i]}};
        cs_box box = cs_box_whole(&tensor.shape);
        cs_header_put_entry(&header, &tensor, CS_WORKING, &box);
    }
    cs_json_end_object(&layout);
    write_file(scratch_path("layout.json").text, layout.text.data, layout.text.length);
    cs_text_free(&layout.text);

    self.data.length = header.data_size;
    assert_ok(CS_NEW(self.data.data, self.data.length));
    random_fill(state, self.data.data, self.data.length);
    for (size_t i = 0, offset = 0; i < TENSORS; offset += size_of(&self, i++))
        self.values[i] = self.data.data + offset;
    cs_data_file file = {0};
    cs_path_remove(scratch_path("source.safetensors").text);
    assert_ok(cs_header_create_file(&file, scratch_path("source.safetensors").text, &header));
    assert_ok(cs_data_file_write(&file, 0, self.data.data, self.data.length));
    assert_ok(cs_data_file_sync(&file));
    cs_data_file_close(&file);
    return self;
}

static cs_checkpoint *open_small(uint64_t *state, const char *name) {
    cs_context context = {.threads = 1 + (int)random_below(state, 3)};
    context.max_memory = 512 + (uint64_t)random_below(state, 8000);
    cs_checkpoint *checkpoint;
    assert_ok(cs_open(&checkpoint, scratch_path(name).text, NULL, &context));
    return checkpoint;
}

static void carry_out(uint64_t *state, const char *to, const char *from, cs_plan_options options) {
    cs_checkpoint *source = open_small(state, from);
    cs_plan *plan;
    cs_report report;
    assert_ok(cs_plan_create(&plan, source, &options));
    assert_ok(
        cs_write(&report, plan, scratch_path(to).text, &(cs_write_options){.overwrite = true}));
    cs_plan_free(plan);
    cs_close(source);
}

static void assert_box_reads(cs_checkpoint *checkpoint, const model *self, size_t index,
                             cs_box box) {
    const cs_shape *shape = &self->shapes[index];
    size_t width = cs_dtype_bytes(self->dtypes[index], 1), used = 0;
    char *out;
    assert_ok(CS_NEW(out, cs_dtype_bytes(self->dtypes[index], cs_box_count(&box, shape->ndim))));
    assert_ok(cs_read(out, checkpoint, index, CS_WORKING, &box));
    bool equal = true;
    for (int64_t position = 0; position < cs_shape_count(shape); position++)
        if (box_holds(&box, shape, position))
            equal &= memcmp(out + width * used++, self->values[index] + width * (size_t)position,
                            width) == 0;
    free(out);
    cr_assert(equal, "tensor %zu", index);
}

static void assert_holds(uint64_t *state, const char *name, const model *self) {
    cs_summary summary;
    assert_ok(cs_verify(&summary, scratch_path(name).text, (cs_ranks){0}, NULL, NULL,
                        &(cs_context){.max_memory = 2048}));
    cs_checkpoint *checkpoint = open_small(state, name);
    for (size_t i = 0; i < TENSORS; i++) {
        assert_box_reads(checkpoint, self, i, cs_box_whole(&self->shapes[i]));
        assert_box_reads(checkpoint, self, i, random_box(state, &self->shapes[i]));
        cs_tensor_info tensor = cs_catalog_tensor(cs_checkpoint_catalog(checkpoint), i);
        if (summary.has_fingerprints)
            cr_assert_eq(tensor.fingerprint[CS_WORKING],
                         cs_crc32c(self->values[i], size_of(self, i)));
    }
    cs_close(checkpoint);
}

Test(pipeline, any_model_survives_any_layout_mesh_and_budget) {
    uint64_t state = 5;
    cs_path layout = scratch_path("layout.json");
    for (int trial = 0; trial < 40; trial++) {
        cs_mesh mesh = random_mesh(&state);
        model self = make_model(&state, mesh);
        carry_out(&state, "first", "source.safetensors",
                  (cs_plan_options){.mesh = mesh, .layout = layout.text});
        assert_holds(&state, "first", &self);
        carry_out(&state, "second", "first", (cs_plan_options){.mesh = random_mesh(&state)});
        assert_holds(&state, "second", &self);
        carry_out(&state, "merged", "second",
                  (cs_plan_options){.goal = CS_MERGE, .max_shard_size = 2000});
        assert_holds(&state, "merged", &self);
        cs_text_free(&self.data);
    }
}

Test(pipeline, a_lone_rank_holds_the_model_and_saves_it) {
    uint64_t state = 6;
    model self = make_model(&state, (cs_mesh){.dp = 1, .tp = 1});
    cs_group *group;
    assert_ok(cs_group_join(&group, CS_CPU, &(cs_context){.max_memory = 1024}));
    /* The second load finds its own layout, and reads its own files. */
    const char *const sources[] = {"source.safetensors", "saved", "saved again"};
    for (int step = 0; step < 2; step++) {
        cs_shard *shard;
        cs_report report;
        assert_ok(cs_shard_load(
            &shard, &report, group, scratch_path(sources[step]).text,
            &(cs_load_options){.plan = {.mesh = {.dp = 1, .tp = 1}, .master = true}}));
        for (size_t i = 0; i < TENSORS; i++)
            cr_assert_eq(
                memcmp(cs_shard_data(shard, i, CS_WORKING), self.values[i], size_of(&self, i)), 0);
        assert_ok(cs_shard_save(shard, scratch_path(sources[step + 1]).text, false));
        cs_shard_free(shard);
        assert_holds(&state, sources[step + 1], &self);
    }
    cs_group_leave(group);
    cs_text_free(&self.data);
}

Test(pipeline, overlapping_flat_ranges_are_read_in_one_call) {
    uint64_t state = 8;
    for (int trial = 0; trial < 10; trial++) {
        cs_mesh mesh = random_mesh(&state);
        model self = make_model(&state, mesh);
        carry_out(&state, "shards", "source.safetensors",
                  (cs_plan_options){.mesh = mesh, .layout = scratch_path("layout.json").text});
        cs_read_request requests[3 * TENSORS];
        for (size_t i = 0; i < CS_LENGTH(requests); i++) {
            size_t index = i % TENSORS;
            cs_shape flat = {1, {cs_shape_count(&self.shapes[index])}};
            requests[i] =
                (cs_read_request){index, .box = random_box(&state, &flat), .is_flat = true,
                                  .out = malloc(size_of(&self, index) + 1)};
        }
        cs_checkpoint *checkpoint = open_small(&state, "shards");
        assert_ok(cs_read_many(&(cs_report){0}, checkpoint, requests, CS_LENGTH(requests)));
        for (cs_read_request *read = requests; read < requests + CS_LENGTH(requests); read++) {
            cs_dtype dtype = self.dtypes[read->index];
            const char *expected =
                self.values[read->index] + cs_dtype_bytes(dtype, read->box.offset[0]);
            cr_assert_eq(memcmp(read->out, expected, cs_dtype_bytes(dtype, read->box.size[0])), 0);
            free(read->out);
        }
        cs_close(checkpoint);
        cs_text_free(&self.data);
    }
}

Test(pipeline, reading_a_box_checks_the_rest_of_its_block) {
    uint64_t state = 7;
    model self = make_model(&state, (cs_mesh){.dp = 1, .tp = 1});
    carry_out(&state, "shards", "source.safetensors",
              (cs_plan_options){.mesh = {.dp = 1, .tp = 1}});
    cs_path path = scratch_path("shards/rank-00000-part-1.safetensors");
    cs_text content;
    assert_ok(cs_file_load(&content, path.text, CS_MIB));
    content.data[content.length - 1] ^= 1;
    write_file(path.text, content.data, content.length);

    cs_checkpoint *checkpoint = open_small(&state, "shards");
    const cs_box corner = {{0}, {1, 1, 1, 1}};
    int64_t value;
    for (size_t i = 0; i < TENSORS; i++)
        if (size_of(&self, i) > 0)
            assert_fails(cs_read(&value, checkpoint, i, CS_WORKING, &corner), CS_DAMAGED,
                         "rank-00000-part-1");
    cs_close(checkpoint);
    cs_text_free(&content);
    cs_text_free(&self.data);
}

Test(pipeline, axes_without_rules_are_refused_by_name) {
    uint64_t state = 9;
    model self = make_model(&state, (cs_mesh){.dp = 1, .tp = 1});
    cs_path path = scratch_path("source.safetensors");
    cs_checkpoint *source;
    cs_group *group;
    assert_ok(cs_open(&source, path.text, NULL, NULL));
    assert_ok(cs_group_join(&group, CS_CPU, &(cs_context){0}));
    const struct {
        cs_mesh mesh;
        const char *words;
    } cases[] = {{{1, 1, 2, 0}, "pp=2"}, {{1, 1, 1, 4}, "ep=4"}, {{1, 1, -1, 0}, "pp=-1"}};
    for (size_t i = 0; i < CS_LENGTH(cases); i++) {
        const char *words = cases[i].words;
        cs_load_options load = {.plan.mesh = cases[i].mesh};
        cs_train_options train = cs_train_defaults();
        train.model = train.data = train.out = path.text;
        train.strategy.mesh = cases[i].mesh;
        cs_plan *plan;
        cs_shard *shard;
        cs_trainer *trainer;
        cs_report report;
        cs_mesh mesh;
        assert_fails(cs_plan_create(&plan, source, &load.plan), CS_INVALID, words);
        assert_fails(cs_shard_load(&shard, &report, group, path.text, &load), CS_INVALID, words);
        cs_estimate estimate;
        cs_estimate_options sizing = {.tenants = {{.source = source}}, .tenant_count = 1};
        assert_fails(cs_estimate_training(&estimate, &train, &sizing, NULL), CS_INVALID, words);
        assert_fails(cs_train_mesh(&mesh, &train), CS_INVALID, words);
        assert_fails(cs_trainer_create(&trainer, group, &train), CS_INVALID, words);
    }
    cs_plan *plan;
    assert_ok(cs_plan_create(&plan, source, &(cs_plan_options){.mesh = {2, 4, 1, 1}}));
    cs_plan_free(plan);
    cs_group_leave(group);
    cs_close(source);
    cs_text_free(&self.data);
}
