/* model_states.pt: the names and shapes of what is in the partitions, and the tensors that no
 * optimizer holds. In stage 3, its module has an empty stand-in for each parameter. */
#include "deepspeed/deepspeed.h"

#include <string.h>

#define MAX_GROUP_LENGTH ((int64_t)1 << 56)

static const cs_py *entry(const cs_zero_reader *reader, const char *key) {
    return cs_py_get(reader->model.root, key);
}

static cs_status sort(cs_catalog *catalog) {
    size_t twice;
    if (!cs_catalog_sort(catalog, &twice))
        return cs_fail(CS_DAMAGED, "it lists %s twice", catalog->tensors[twice].name);
    return CS_OK;
}

/* Looks among the first `sorted` tensors, while more are being added. */
static cs_tensor *find(const cs_catalog *catalog, size_t sorted, const char *name) {
    size_t index;
    cs_catalog part = {.tensors = catalog->tensors, .count = sorted};
    return name && cs_catalog_find(&part, name, &index) ? &catalog->tensors[index] : NULL;
}

cs_status cs_zero_read_shape(const char **name, cs_shape *shape, const cs_py *shapes,
                             size_t index) {
    *name = cs_py_string(cs_py_key(shapes, index));
    if (!*name || !cs_py_shape(cs_py_value(shapes, index), shape))
        return cs_fail(CS_DAMAGED, "its list of parameter shapes is damaged");
    return CS_OK;
}

/* Until the module shows a 16-bit copy of fp32 masters, the masters are the working weights. */
static cs_status list_group(cs_zero_reader *reader, cs_zero_group *group, const cs_py *shapes,
                            const cs_py *gaps) {
    for (size_t i = 0; i < cs_py_entries(shapes); i++) {
        const char *name;
        cs_tensor tensor = {0};
        CS_TRY(cs_zero_read_shape(&name, &tensor.shape, shapes, i));
        int64_t length = cs_shape_count(&tensor.shape), gap = 0;
        cs_zero_place place = {.skip = group->length, .share = group->share};
        if (reader->outline.stage == 3) {
            length = CS_CEIL_DIV(length, reader->outline.ranks);
            place = (cs_zero_place){.base = group->length, .share = length};
        }
        CS_FOR_EACH_ROLE (role) {
            place.vectors[role] = group->vectors[role == CS_WORKING ? CS_MASTER : role];
            tensor.dtype[role] =
                place.vectors[role] && role != CS_MASTER ? place.vectors[role]->dtype : CS_NO_DTYPE;
        }
        if ((gaps && !cs_py_integer(cs_py_item(gaps, i), &gap)) || gap < 0 ||
            length > MAX_GROUP_LENGTH || gap > MAX_GROUP_LENGTH - length - group->length)
            return cs_fail(CS_DAMAGED, "%s does not fit the optimizer states' groups", name);
        group->length += length + gap;
        CS_TRY(cs_zero_add(reader, name, tensor, &place));
    }
    return CS_OK;
}

cs_status cs_zero_list_partitioned(cs_zero_reader *reader) {
    const cs_py *shapes = entry(reader, "param_shapes");
    const cs_py *gaps = cs_zero_optimizer_entry(&reader->optimizer, "param_alignment_paddings");
    if (cs_py_length(shapes) != reader->outline.groups)
        return cs_fail(CS_DAMAGED,
                       "it lists %zu parameter groups, but the optimizer states have %zu; the "
                       "files are from different checkpoints",
                       cs_py_length(shapes), reader->outline.groups);
    for (size_t i = 0; i < reader->outline.groups; i++)
        CS_TRY(list_group(reader, &reader->groups[i], cs_py_item(shapes, i), cs_py_item(gaps, i)));
    return CS_OK;
}

static cs_status view_fragment(cs_torch_view *view, const cs_zero_reader *reader,
                               const cs_torch_archive *model, size_t index) {
    const char *name;
    cs_shape shape;
    CS_TRY(cs_zero_read_shape(&name, &shape, entry(reader, "frozen_param_shapes"), index));
    const cs_py *fragments = cs_py_get(model->root, "frozen_param_fragments");
    const char *key = cs_py_string(cs_py_key(fragments, index));
    if (!key || strcmp(key, name) != 0)
        return cs_fail(CS_DAMAGED, "it lacks its part of the frozen %s", name);
    cs_status status = cs_zero_view_partition(view, model, cs_py_value(fragments, index));
    if (status == CS_OK &&
        view->shape.dims[0] != CS_CEIL_DIV(cs_shape_count(&shape), reader->outline.ranks))
        status =
            cs_fail(CS_DAMAGED, "it is not one rank's part of %s", cs_shape_label(&shape).text);
    return cs_blame(status, "%s", name);
}

static cs_status list_frozen_partitions(cs_zero_reader *reader) {
    cs_zero_store *store = reader->store;
    const cs_py *shapes = entry(reader, "frozen_param_shapes");
    reader->first_frozen = store->vector_count;
    reader->frozen_count = cs_py_entries(shapes);
    for (size_t i = 0; i < reader->frozen_count; i++) {
        const char *name;
        cs_tensor tensor = {0};
        cs_torch_view view;
        cs_zero_vector *vector;
        CS_TRY(cs_zero_read_shape(&name, &tensor.shape, shapes, i));
        CS_TRY(view_fragment(&view, reader, &reader->model, i));
        CS_TRY(cs_zero_store_add_vector(&vector, store, reader->model_files));
        tensor.dtype[CS_WORKING] = vector->dtype = view.dtype;
        cs_zero_place place = {.vectors[CS_WORKING] = vector, .share = view.shape.dims[0]};
        CS_TRY(cs_zero_add(reader, name, tensor, &place));
    }
    return CS_OK;
}

cs_status cs_zero_read_frozen(cs_zero_reader *reader, const cs_torch_archive *model, int rank) {
    for (size_t i = 0; i < reader->frozen_count; i++) {
        cs_zero_vector *vector = reader->store->vectors[reader->first_frozen + i];
        cs_torch_view view;
        CS_TRY(view_fragment(&view, reader, model, i));
        if (view.dtype != vector->dtype)
            return cs_fail(CS_DAMAGED, "its frozen parameters are in another dtype than rank 0's; "
                                       "the files are from different checkpoints");
        vector->offsets[rank] = view.offset;
    }
    return CS_OK;
}

static cs_status take_working_copy(cs_zero_reader *reader, cs_tensor *tensor,
                                   const cs_torch_view *view) {
    cs_zero_place *place = &reader->store->places[tensor->origin];
    bool has_master = place->vectors[CS_MASTER] || place->whole[CS_MASTER].file;
    if (!has_master || tensor->dtype[CS_WORKING] != CS_F32 ||
        (view->dtype != CS_BF16 && view->dtype != CS_F16))
        return CS_OK;
    tensor->dtype[CS_WORKING] = view->dtype;
    tensor->dtype[CS_MASTER] = CS_F32;
    place->vectors[CS_WORKING] = NULL;
    place->whole[CS_WORKING].file = NULL;
    /* DeepSpeed loads a universal checkpoint from its masters alone. */
    if (reader->outline.stage == 3 || reader->folder->kind == CS_ZERO_UNIVERSAL)
        return CS_OK;
    if (!cs_shape_equal(&view->shape, &tensor->shape))
        return cs_fail(CS_DAMAGED, "it is %s, but is listed as %s",
                       cs_shape_label(&view->shape).text, cs_shape_label(&tensor->shape).text);
    place->whole[CS_WORKING] = *view;
    return CS_OK;
}

static bool is_buffer(const cs_zero_reader *reader, const char *name) {
    const cs_py *names = entry(reader, "buffer_names");
    for (size_t i = 0; i < cs_py_length(names); i++) {
        const char *other = cs_py_string(cs_py_item(names, i));
        if (other && strcmp(other, name) == 0)
            return true;
    }
    return false;
}

static cs_status read_member(cs_zero_reader *reader, size_t listed, const char *name,
                             const cs_py *value) {
    cs_torch_view view;
    CS_TRY(cs_torch_view_of(&view, &reader->model, value));
    cs_tensor *known = find(reader->catalog, listed, name);
    if (known)
        return take_working_copy(reader, known, &view);
    const char *original = cs_py_string(cs_py_get(entry(reader, "shared_params"), name));
    cs_tensor tensor = {.shape = view.shape, .is_buffer = is_buffer(reader, name)};
    tensor.dtype[CS_WORKING] = view.dtype;
    bool is_stand_in = reader->outline.stage == 3 && !tensor.is_buffer;
    if (is_stand_in || (original && cs_py_get(entry(reader, "module"), original)))
        return CS_OK;
    return cs_zero_add(reader, name, tensor, &(cs_zero_place){.whole[CS_WORKING] = view});
}

static cs_status read_module(cs_zero_reader *reader) {
    const cs_py *module = entry(reader, "module");
    for (size_t i = 0, listed = reader->catalog->count; i < cs_py_entries(module); i++) {
        const char *name = cs_py_string(cs_py_key(module, i));
        if (name && cs_torch_is_tensor(cs_py_value(module, i)))
            CS_TRY(cs_blame(read_member(reader, listed, name, cs_py_value(module, i)), "%s", name));
    }
    return CS_OK;
}

/* A shared parameter is listed under each of its names, with one origin. */
static cs_status list_aliases(cs_zero_reader *reader) {
    const cs_py *shared = entry(reader, "shared_params");
    cs_catalog *catalog = reader->catalog;
    for (size_t i = 0, listed = catalog->count; i < cs_py_entries(shared); i++) {
        const char *alias = cs_py_string(cs_py_key(shared, i));
        const cs_tensor *original = find(catalog, listed, cs_py_string(cs_py_value(shared, i)));
        if (!alias || !original || find(catalog, listed, alias))
            continue;
        cs_tensor copy = *original;
        CS_TRY(cs_catalog_add(catalog, alias, &copy));
    }
    return CS_OK;
}

bool cs_zero_omits_frozen(const cs_torch_archive *model, int64_t stage) {
    const cs_py *shapes = cs_py_get(model->root, "frozen_param_shapes");
    return stage >= 2 && shapes && shapes->kind == CS_PY_NONE;
}

cs_status cs_zero_list_rest(cs_zero_reader *reader) {
    if (reader->outline.stage == 3)
        CS_TRY(list_frozen_partitions(reader));
    CS_TRY(sort(reader->catalog));
    CS_TRY(read_module(reader));
    CS_TRY(sort(reader->catalog));
    CS_TRY(list_aliases(reader));
    return sort(reader->catalog);
}
