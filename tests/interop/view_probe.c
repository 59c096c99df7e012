/* view_probe SRC VIEWS MESH LAYOUT THREADS BUDGET OUT [BACK]
 *
 * Wraps SRC in the views of a JSON file, one around another, and distributes the result to OUT.
 * Then it wraps OUT in their inverses, and merges that to BACK. */
#include "source/checkpoint.h"
#include "storage/file.h"
#include "tensor/view.h"

#include <stdio.h>
#include <stdlib.h>

#define MAX_VIEWS 8

static cs_shape numbers(const cJSON *object, const char *key) {
    cs_shape list = {0};
    const cJSON *item;
    cJSON_ArrayForEach (item, cs_json_get(object, key))
        list.dims[list.ndim++] = (int64_t)item->valuedouble;
    return list;
}

static cs_region region(size_t tensor, const cJSON *json) {
    cs_region made = {tensor, .shape = numbers(json, "shape")};
    for (int d = 0; d < made.shape.ndim; d++) {
        made.box.offset[d] = numbers(json, "offset").dims[d];
        made.box.size[d] = numbers(json, "size").dims[d];
    }
    return made;
}

static cs_status add_tensor(cs_view *view, const cJSON *tensor) {
    size_t number, source;
    cs_shape shape = numbers(tensor, "shape");
    CS_TRY(cs_view_add(&number, view, tensor->string, &shape));
    const cJSON *json;
    cJSON_ArrayForEach (json, cs_json_get(tensor, "links")) {
        const char *name = cs_json_string(cs_json_get(json, "source"));
        if (!cs_catalog_find(cs_view_source(view), name, &source))
            return cs_fail(CS_INVALID, "there is no %s", name);
        cs_link link = cs_link_of(region(number, cs_json_get(json, "to")),
                                  region(source, cs_json_get(json, "from")));
        for (int d = 0; d < link.to.shape.ndim; d++)
            link.order[d] = (int)numbers(json, "order").dims[d];
        CS_TRY(cs_view_link(view, &link));
    }
    return CS_OK;
}

static cs_status wrap(cs_view **views, int *count, cs_contents *contents, const cJSON *list) {
    const cJSON *json, *tensor;
    cJSON_ArrayForEach (json, list) {
        cs_view **view = &views[(*count)++];
        CS_TRY(cs_view_begin(view, &contents->store, &contents->catalog));
        cJSON_ArrayForEach (tensor, cs_json_get(json, "tensors"))
            CS_TRY(add_tensor(*view, tensor));
        for (size_t i = 0;
             cJSON_IsTrue(cs_json_get(json, "drops")) && i < cs_view_source(*view)->count; i++)
            cs_view_drop(*view, i);
        CS_TRY(cs_view_end(*view));
    }
    return CS_OK;
}

static cs_status write_out(cs_checkpoint *source, const cs_plan_options *options,
                           const char *path) {
    cs_plan *plan;
    CS_TRY(cs_plan_create(&plan, source, options));
    cs_status status = cs_write(&(cs_report){0}, plan, path, &(cs_write_options){0});
    cs_plan_free(plan);
    return status;
}

static cs_status run(cs_checkpoint *opened[2], cJSON **json, char **argv) {
    cs_context context = {(int)strtol(argv[5], NULL, 10),
                          .max_memory = strtoull(argv[6], NULL, 10)};
    cs_plan_options options = {.layout = argv[4]};
    cs_view *views[MAX_VIEWS];
    int count = 0;
    CS_TRY(cs_mesh_parse(&options.mesh, &options.require_tp, argv[3]));
    CS_TRY(cs_json_load_object(json, argv[2]));
    CS_TRY(cs_open(&opened[0], argv[1], NULL, &context));
    CS_TRY(wrap(views, &count, &opened[0]->contents, cs_json_get(*json, "views")));
    CS_TRY(write_out(opened[0], &options, argv[7]));
    if (!argv[8])
        return CS_OK;
    CS_TRY(cs_open(&opened[1], argv[7], NULL, &context));
    while (count-- > 0)
        CS_TRY(
            cs_view_invert(views[count], &opened[1]->contents.store, &opened[1]->contents.catalog));
    return write_out(opened[1], &(cs_plan_options){.goal = CS_MERGE}, argv[8]);
}

int main(int argc, char **argv) {
    if (argc != 8 && argc != 9)
        return 2;
    cs_checkpoint *opened[2] = {NULL, NULL};
    cJSON *json = NULL;
    cs_status status = run(opened, &json, argv);
    if (status != CS_OK)
        fprintf(stderr, "%s\n", cs_last_error());
    cJSON_Delete(json);
    cs_close(opened[0]);
    cs_close(opened[1]);
    return status == CS_OK ? 0 : 1;
}
