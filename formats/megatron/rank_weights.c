/* Giving one rank's tensors their keys and places in the whole model. */
#include "megatron/rank.h"

#include "torch/copies.h"

#include <string.h>

#define EXPERTS "mlp.experts."

const cs_py *cs_rank_chunk(const cs_py *root, int chunk) {
    const cs_py *only = cs_py_get(root, "model");
    if (only)
        return chunk == 0 ? only : NULL;
    return cs_py_get(root, cs_label_printf("model%d", chunk).text);
}

/* A rank's own name for a tensor, taken apart. */
typedef struct {
    int layer, expert; /* or -1 */
    cs_label rest;     /* as the table of parameters has it */
} local_name;

/* An expert is a module of its own, or else Transformer Engine has put its number after "weight".
 */
static local_name parse_name(const char *name) {
    local_name parsed = {.layer = -1, .expert = -1};
    if (cs_megatron_take_number(&parsed.layer, &name, CS_MEGATRON_LAYERS))
        name += *name == '.';
    const char *rest = name, *number = strstr(name, ".weight");
    if (cs_megatron_take_number(&parsed.expert, &rest, EXPERTS "local_experts."))
        parsed.rest = cs_label_printf(EXPERTS "experts%s", rest);
    else if (cs_starts_with(name, EXPERTS "linear_fc") && (rest = number) &&
             cs_megatron_take_number(&parsed.expert, &rest, ".weight"))
        parsed.rest =
            cs_label_printf(EXPERTS "experts.%.*s.weight%s",
                            (int)(number - (name + strlen(EXPERTS))), name + strlen(EXPERTS), rest);
    else
        parsed.rest = cs_label_printf("%s", name);
    return parsed;
}

/* NULL unless the entry is a tensor of the model. */
static const char *tensor_name(const cs_py *chunk, size_t index) {
    const char *name = cs_py_string(cs_py_key(chunk, index));
    bool is_absent = cs_py_value(chunk, index)->kind == CS_PY_NONE;
    return !name || is_absent || cs_ends_with(name, "_extra_state") ? NULL : name;
}

int cs_rank_count_layers(const cs_py *chunk) {
    int count = 0;
    for (size_t i = 0; i < cs_py_entries(chunk); i++)
        if (tensor_name(chunk, i))
            count = CS_MAX(count, parse_name(tensor_name(chunk, i)).layer + 1);
    return count;
}

void cs_rank_count_experts(int64_t *all, int *local, const cs_py *chunk,
                           const cs_torch_archive *archive) {
    *all = *local = 0;
    for (size_t i = 0; i < cs_py_entries(chunk); i++) {
        const char *name = tensor_name(chunk, i);
        cs_torch_view router;
        if (name)
            *local = CS_MAX(*local, parse_name(name).expert + 1);
        if (name && cs_ends_with(name, "mlp.router.weight") &&
            cs_torch_view_of(&router, archive, cs_py_value(chunk, i)) == CS_OK)
            *all = router.shape.dims[0];
    }
}

/* ---- Placing ---- */

/* Part `half` of a gated tensor, or all of any other, as a part of its leaf. */
static cs_leaf_part part_of(const cs_megatron_rank *rank, const cs_rank_tensor *tensor,
                            const cs_torch_view *view, int half) {
    cs_leaf_part part = {.view = *view, .file = (size_t)(view->file - rank->state->store.files)};
    cs_shape *shape = &part.view.shape;
    int extra = tensor->expert >= 0, d = tensor->dimension;
    part.view.file = NULL;
    if (tensor->is_gated) {
        shape->dims[0] /= 2;
        part.view.offset += cs_dtype_bytes(view->dtype, half * shape->dims[0] * view->strides[0]);
    }
    if (extra) {
        *shape = (cs_shape){3, {1, shape->dims[0], shape->dims[1]}};
        part.view.strides[1] = view->strides[0];
        part.view.strides[2] = view->strides[1];
    }
    part.box = cs_box_whole(shape);
    part.box.offset[0] = extra ? tensor->expert : 0;
    if (d >= 0)
        part.box.offset[extra + d] = (half * tensor->tp + tensor->index) * shape->dims[extra + d];
    return part;
}

static cs_status append(cs_leaf *leaf, const cs_leaf_part *part) {
    CS_TRY(CS_GROW(leaf->parts, leaf->part_count));
    leaf->parts[leaf->part_count++] = *part;
    return CS_OK;
}

static const cs_leaf_part *find_part(const cs_leaf *leaf, const cs_box *box) {
    for (size_t i = 0; i < leaf->part_count; i++)
        if (memcmp(leaf->parts[i].box.offset, box->offset, sizeof box->offset) == 0)
            return &leaf->parts[i];
    return NULL;
}

/* The first rank to have some values gives them, and any other must agree with it. */
static cs_status add_weight(const cs_megatron_rank *rank, cs_rank_tensor *tensor) {
    cs_leaf *leaf = &rank->state->leaves[tensor->leaf];
    for (int half = 0; half <= tensor->is_gated; half++) {
        cs_leaf_part part = part_of(rank, tensor, &tensor->view, half);
        const cs_leaf_part *original = find_part(leaf, &part.box);
        tensor->is_replica = original != NULL;
        CS_TRY(original ? cs_leaf_add_copy(leaf, original, &part, false) : append(leaf, &part));
    }
    return CS_OK;
}

cs_status cs_rank_add_role(const cs_megatron_rank *rank, const cs_rank_tensor *tensor, cs_role role,
                           const cs_torch_view *view) {
    cs_state_dict *state = rank->state;
    cs_shape shape = state->leaves[tensor->leaf].shape;
    cs_path key;
    CS_TRY(cs_megatron_role_key(&key, state->leaves[tensor->leaf].name, role));
    if (!cs_shape_equal(&view->shape, &tensor->view.shape) ||
        !cs_role_allows(role, tensor->view.dtype, view->dtype))
        return cs_fail(CS_UNSUPPORTED, "%s is %s %s", key.text, cs_dtype_name(view->dtype),
                       cs_shape_label(&view->shape).text);
    if (tensor->is_replica)
        return CS_OK;
    cs_leaf *leaf;
    CS_TRY(cs_megatron_leaf(&leaf, state, key.text, view->dtype, &shape));
    for (int half = 0; half <= tensor->is_gated; half++) {
        cs_leaf_part part = part_of(rank, tensor, view, half),
                     weight = part_of(rank, tensor, &tensor->view, half);
        CS_TRY(append(leaf, &part));
        if (role == CS_MASTER)
            CS_TRY(cs_leaf_add_copy(&state->leaves[tensor->leaf], &weight, &part, true));
    }
    return CS_OK;
}

/* The columns of the weight that the table calls `next`, which is beside the module of `name`. */
static cs_status count_next_columns(int64_t *columns, const cs_megatron_rank *rank,
                                    const cs_py *chunk, const char *name, const char *next) {
    const char *module = strstr(name, "linear_"), *last = strrchr(name, '.');
    const char *expert = last + strcspn(last, "0123456789");
    cs_path key;
    cs_torch_view view;
    CS_TRY(cs_path_printf(&key, "%.*s%s%s", (int)(module - name), name, next, expert));
    CS_TRY(cs_blame(cs_torch_view_of(&view, rank->archive, cs_py_get(chunk, key.text)), "%s",
                    key.text));
    *columns = view.shape.dims[1];
    return CS_OK;
}

static cs_status choose_split(cs_rank_tensor *tensor, const cs_megatron_rank *rank,
                              const cs_py *chunk, const char *name) {
    const cs_megatron_parameter *row = tensor->row;
    const cs_shape *shape = &tensor->view.shape;
    tensor->tp = tensor->expert >= 0 ? rank->mesh.expert_tp : rank->mesh.tp;
    tensor->index = tensor->expert >= 0 ? rank->at.expert_tp : rank->at.tp;
    tensor->dimension = -1;
    if (!row && (rank->mesh.tp > 1 || rank->mesh.ep > 1 || tensor->expert >= 0))
        return cs_fail(CS_UNSUPPORTED, "it is not known how the ranks divide it");
    if (!row || row->split == CS_TP_COPY)
        return CS_OK;
    if (shape->ndim != (cs_ends_with(row->name, "bias") ? 1 : 2) || cs_shape_count(shape) == 0 ||
        cs_dtype_bits(tensor->view.dtype) < 8)
        return cs_fail(CS_DAMAGED, "it cannot be %s %s", cs_dtype_name(tensor->view.dtype),
                       cs_shape_label(shape).text);
    int64_t columns = 0;
    if (row->next)
        CS_TRY(count_next_columns(&columns, rank, chunk, name, row->next));
    tensor->is_gated = row->split == CS_TP_GATED_ROWS && shape->dims[0] == 2 * columns;
    if (row->split != CS_TP_LATENT_ROWS || shape->dims[0] < columns)
        tensor->dimension = row->split == CS_TP_COLUMNS;
    return CS_OK;
}

static cs_status add_tensor(cs_megatron_rank *rank, const cs_py *chunk, size_t entry,
                            int first_layer, int local_experts) {
    const char *name = tensor_name(chunk, entry);
    local_name local = parse_name(name);
    cs_rank_tensor tensor = {cs_megatron_parameter_find(local.rest.text, local.layer >= 0),
                             .expert = -1};
    if (tensor.row && tensor.row->place == CS_OF_EXPERT && local.expert < 0)
        tensor.row = NULL;
    if (local.expert >= 0)
        tensor.expert = rank->at.ep * local_experts + local.expert;
    CS_TRY(cs_torch_view_of(&tensor.view, rank->archive, cs_py_value(chunk, entry)));
    CS_TRY(choose_split(&tensor, rank, chunk, name));

    cs_shape shape = tensor.view.shape;
    if (tensor.dimension >= 0)
        shape.dims[tensor.dimension] *= tensor.tp;
    if (tensor.expert >= 0)
        shape =
            (cs_shape){3, {(int64_t)local_experts * rank->mesh.ep, shape.dims[0], shape.dims[1]}};
    bool is_embedding = rank->is_tied && strcmp(name, CS_MEGATRON_HEAD) == 0;
    cs_path key;
    CS_TRY(local.layer >= 0
               ? cs_path_printf(&key, CS_MEGATRON_LAYERS "%d.%s", first_layer + local.layer,
                                local.rest.text)
               : cs_path_printf(&key, "%s", is_embedding ? CS_MEGATRON_EMBEDDING : name));
    cs_leaf *leaf;
    CS_TRY(cs_megatron_leaf(&leaf, rank->state, key.text, tensor.view.dtype, &shape));
    tensor.leaf = (size_t)(leaf - rank->state->leaves);
    CS_TRY(add_weight(rank, &tensor));
    CS_TRY(CS_GROW(rank->tensors, rank->count));
    rank->tensors[rank->count++] = tensor;
    return CS_OK;
}

cs_status cs_rank_add_chunk(cs_megatron_rank *rank, const cs_py *chunk, int first_layer) {
    int64_t all;
    int local;
    cs_rank_count_experts(&all, &local, chunk, rank->archive);
    for (size_t i = 0; i < cs_py_entries(chunk); i++)
        if (tensor_name(chunk, i))
            CS_TRY(cs_blame(add_tensor(rank, chunk, i, first_layer, local), "%s",
                            tensor_name(chunk, i)));
    return CS_OK;
}
