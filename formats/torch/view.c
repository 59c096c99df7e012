#include "torch/view.h"

cs_torch_view cs_torch_view_row_major(cs_data_file *file, uint64_t offset, cs_dtype dtype,
                                      const cs_shape *shape) {
    cs_torch_view view = {file, offset, dtype, *shape, {0}};
    cs_shape_strides(view.strides, shape);
    return view;
}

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
