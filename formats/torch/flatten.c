/* Walking a saved object's dicts and lists, to name its tensors. */
#include "torch/torch.h"

#include "base/input_limits.h"
#include "base/memory.h"

#include <inttypes.h>
#include <stdio.h>

typedef struct {
    cs_state_dict *state;
    const cs_torch_archive *archive;
    char name[CS_MAX_NAME + 2]; /* with room for a dot */
    const cs_py *ancestors[CS_MAX_NESTING];
    int depth;
    size_t visits; /* shared values can make a small graph a vast tree */
} walk;

static cs_status add_leaf(walk *self, const cs_py *value, size_t nesting) {
    cs_leaf *leaf;
    CS_TRY(cs_state_add_leaf(&leaf, self->state, self->depth ? self->name : "tensor", nesting));
    leaf->is_tensor = cs_torch_is_tensor(value);
    bool is_step = cs_leaf_is_step(leaf->name);
    if (is_step && cs_py_number(value, &leaf->number))
        return CS_OK;
    cs_torch_view view;
    cs_status status = cs_torch_view_of(&view, self->archive, value);
    if (status == CS_OK)
        status = cs_state_add_part(self->state, leaf, &view, NULL);
    if (status == CS_OK && is_step && cs_torch_view_is_number(&view))
        status = cs_torch_view_number(&leaf->number, &view);
    return cs_leaf_defer(leaf, status);
}

static cs_status visit(walk *self, const cs_py *value, size_t nesting, size_t length);

/* `start` is where the key goes in the name. */
static cs_status visit_child(walk *self, const cs_py *key, const cs_py *value, size_t start) {
    if (++self->visits > CS_MAX_VALUES)
        return cs_fail(CS_UNSUPPORTED, CS_PAST_LIMIT("values", CS_MAX_VALUES));
    int64_t number;
    bool is_numbered = cs_py_integer(key, &number);
    if (value->kind < CS_PY_LIST && (is_numbered || value->kind == CS_PY_STRING))
        return CS_OK;
    char *to = self->name + start;
    size_t room = sizeof self->name - start;
    int length = is_numbered
                     ? snprintf(to, room, "%" PRId64, number)
                     : snprintf(to, room, "%s", cs_py_string(key) ? cs_py_string(key) : "?");
    if ((size_t)length + 2 > room)
        return cs_refuse_long_name(self->name);
    return visit(self, value, start, start + (size_t)length);
}

static cs_status visit(walk *self, const cs_py *value, size_t nesting, size_t length) {
    if (!value->has_pairs && value->kind != CS_PY_LIST) {
        bool matters = value->kind == CS_PY_CALL || cs_leaf_is_step(self->name);
        return matters ? add_leaf(self, value, nesting) : CS_OK;
    }
    for (int i = 0; i < self->depth; i++)
        if (self->ancestors[i] == value)
            return CS_OK;
    if (self->depth == CS_MAX_NESTING)
        return cs_fail(CS_UNSUPPORTED, CS_PAST_LIMIT("levels of nesting", CS_MAX_NESTING));
    if (self->depth > 0)
        self->name[length++] = '.';
    self->ancestors[self->depth++] = value;
    for (size_t i = 0; i < cs_py_entries(value); i++)
        CS_TRY(visit_child(self, cs_py_key(value, i), cs_py_value(value, i), length));
    for (size_t i = 0; i < cs_py_length(value); i++)
        CS_TRY(visit_child(self, &(cs_py){CS_PY_INT, .integer = (int64_t)i}, cs_py_item(value, i),
                           length));
    self->depth--;
    return CS_OK;
}

cs_status cs_torch_flatten(cs_state_dict *state, const cs_torch_archive *archive) {
    const cs_py *root = archive->root;
    if (!root->has_pairs && root->kind != CS_PY_LIST && !cs_torch_is_tensor(root))
        return cs_fail(CS_UNSUPPORTED,
                       "%s: holds no state dict but %s; save a model's state_dict()",
                       archive->file->file.path, cs_py_label(root).text);
    cs_status status = visit(&(walk){state, archive, .name = ""}, root, 0, 0);
    return cs_blame(status, "%s", archive->file->file.path);
}
