/* Tensors as views of a file. The calls by which a pickle would rebuild one describe it. */
#include "torch/torch.h"

#include <string.h>

bool cs_torch_view_is_contiguous(const cs_torch_view *view) {
    int64_t row_major[CS_MAX_DIMS];
    cs_shape_strides(row_major, &view->shape);
    for (int d = 0; d < view->shape.ndim; d++)
        if (view->shape.dims[d] > 1 && view->strides[d] != row_major[d])
            return cs_shape_count(&view->shape) == 0;
    return true;
}

void cs_torch_view_locate(cs_piece *piece, const cs_torch_view *view, cs_data_file *file) {
    piece->file = file;
    piece->offset = view->offset;
    piece->strides = cs_torch_view_is_contiguous(view) ? NULL : view->strides;
}

bool cs_torch_view_is_number(const cs_torch_view *view) {
    cs_dtype dtype = view->dtype;
    return cs_shape_count(&view->shape) == 1 &&
           (dtype == CS_F32 || dtype == CS_F64 || dtype == CS_I32 || dtype == CS_I64);
}

cs_status cs_torch_view_number(double *number, const cs_torch_view *view) {
    cs_dtype dtype = view->dtype;
    if (!cs_torch_view_is_number(view))
        return cs_fail(CS_UNSUPPORTED, "it is not a number but %s %s", cs_dtype_name(dtype),
                       cs_shape_label(&view->shape).text);
    union {
        float f32;
        double f64;
        int32_t i32;
        int64_t i64;
    } value;
    CS_TRY(cs_data_file_read(view->file, view->offset, &value, cs_dtype_bytes(dtype, 1),
                             CS_CHECK_LATER));
    *number = dtype == CS_F32   ? value.f32
              : dtype == CS_F64 ? value.f64
              : dtype == CS_I32 ? value.i32
                                : (double)value.i64;
    return cs_members_check(&view->file->members, &view->file->file);
}

#define MAX_EXPANSION (4096 * CS_MIB)
#define REBUILD "torch._utils._rebuild_"
#define REBUILD_SUBCLASS "torch._tensor._rebuild_from_type"

static bool calls_any(const cs_py *value, const char *prefix) {
    return cs_py_callee(value) && cs_starts_with(cs_py_callee(value), prefix);
}

bool cs_torch_is_tensor(const cs_py *value) {
    return calls_any(value, REBUILD) || calls_any(value, REBUILD_SUBCLASS);
}

/* Looks through a Parameter, and through a tensor that has attributes or a class of its own. */
static cs_py unwrap(const cs_py *value) {
    if (calls_any(value, REBUILD "parameter") && cs_py_argument(value, 0))
        value = cs_py_argument(value, 0);
    const cs_py *arguments = cs_py_argument(value, 2);
    if (calls_any(value, REBUILD_SUBCLASS) && arguments && arguments->kind == CS_PY_LIST)
        return (cs_py){CS_PY_CALL, .callable = cs_py_argument(value, 0), .arguments = arguments};
    return *value;
}

/* Whether the elements that a view of `width` bytes each reaches lie within `size` bytes. */
static bool fits(const cs_torch_view *view, int64_t first, uint64_t width, uint64_t size) {
    int64_t last = first, reach;
    for (int d = 0; d < view->shape.ndim; d++)
        if (__builtin_mul_overflow(view->shape.dims[d] - 1, view->strides[d], &reach) ||
            __builtin_add_overflow(last, reach, &last))
            return false;
    return first >= 0 && (uint64_t)last < size / width;
}

/* PyTorch counts pairs of 4-bit values; safetensors counts the values. */
static cs_status count_halves(cs_torch_view *view) {
    if (view->shape.ndim == 0 || !cs_torch_view_is_contiguous(view))
        return cs_fail(CS_UNSUPPORTED, "it is a scalar or a strided view of 4-bit values");
    view->shape.dims[view->shape.ndim - 1] *= 2;
    for (int d = 0; d + 1 < view->shape.ndim; d++)
        view->strides[d] *= 2;
    view->strides[view->shape.ndim - 1] = 1;
    return CS_OK;
}

static cs_status place(cs_torch_view *view, const cs_torch_archive *archive, const cs_py *call) {
    const cs_py *id = cs_py_argument(call, 0)->arguments, *part_of = cs_py_item(id, 5);
    if (part_of && part_of->kind != CS_PY_NONE)
        return cs_fail(CS_UNSUPPORTED, "its storage is part of another, as before PyTorch 0.4");
    const char *key = cs_py_string(cs_py_item(id, 2));
    const cs_torch_storage *storage = cs_torch_storage_find(archive, key);
    if (!storage)
        return cs_fail(CS_DAMAGED, "its storage %s is not in the file", key ? key : "");
    int64_t first;
    cs_shape strides;
    if (!cs_py_integer(cs_py_argument(call, 1), &first) ||
        !cs_py_shape(cs_py_argument(call, 2), &view->shape) ||
        !cs_py_sizes(cs_py_argument(call, 3), &strides) || strides.ndim != view->shape.ndim)
        return cs_py_refuse_shape();
    memcpy(view->strides, strides.dims, sizeof view->strides);
    uint64_t width = CS_MAX(cs_dtype_bytes(view->dtype, 1), 1);
    if (cs_shape_count(&view->shape) == 0)
        first = 0;
    else if (!fits(view, first, width, storage->size))
        return cs_fail(CS_DAMAGED, "it reaches beyond its storage %s", key);
    if ((uint64_t)cs_shape_count(&view->shape) * width > CS_MAX(storage->size, MAX_EXPANSION))
        return cs_fail(CS_UNSUPPORTED, "it is a view that expands beyond %s",
                       cs_size_label(MAX_EXPANSION).text);
    view->offset = storage->offset + (uint64_t)first * width;
    return view->dtype == CS_F4 ? count_halves(view) : CS_OK;
}

cs_status cs_torch_view_of(cs_torch_view *view, const cs_torch_archive *archive,
                           const cs_py *tensor) {
    if (!cs_torch_is_tensor(tensor))
        return cs_fail(CS_DAMAGED, "it is not a tensor but %s", cs_py_label(tensor).text);
    cs_py call = unwrap(tensor);
    const cs_py *storage = cs_py_argument(&call, 0);
    if (!calls_any(&call, REBUILD "tensor") || !storage || storage->kind != CS_PY_REFERENCE)
        return cs_fail(CS_UNSUPPORTED, "it is not a plain dense tensor but %s",
                       cs_py_label(&call).text);

    bool names_dtype = cs_py_calls(&call, REBUILD "tensor_v3");
    const cs_py *type = names_dtype ? cs_py_argument(&call, 6) : cs_py_item(storage->arguments, 1);
    *view = (cs_torch_view){archive->file, .dtype = cs_torch_dtype(type)};
    if (view->dtype == CS_NO_DTYPE)
        return cs_fail(CS_UNSUPPORTED, "its dtype is %s, which safetensors lacks",
                       cs_py_label(type).text);
    if (cs_py_entries(cs_py_argument(&call, names_dtype ? 7 : 6)) > 0)
        return cs_fail(CS_UNSUPPORTED, "it is a negated or conjugated view; save its clone()");
    return place(view, archive, &call);
}

cs_status cs_torch_number(double *number, const cs_torch_archive *archive, const cs_py *value) {
    if (cs_py_number(value, number))
        return CS_OK;
    cs_torch_view view;
    CS_TRY(cs_torch_view_of(&view, archive, value));
    return cs_torch_view_number(number, &view);
}
