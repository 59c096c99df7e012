/* A tensor as PyTorch keeps it: strides over bytes of a file. */
#ifndef CS_FORMATS_TORCH_VIEW_H
#define CS_FORMATS_TORCH_VIEW_H

#include "tensor/store.h"

typedef struct {
    cs_data_file *file;
    uint64_t offset; /* of the first element, as cs_data_file_read counts */
    cs_dtype dtype;
    cs_shape shape;
    int64_t strides[CS_MAX_DIMS]; /* in elements; 0 where the tensor is expanded */
} cs_torch_view;

cs_torch_view cs_torch_view_row_major(cs_data_file *file, uint64_t offset, cs_dtype dtype,
                                      const cs_shape *shape);
/* Whether its values lie in the file in row-major order, without gaps. */
bool cs_torch_view_is_contiguous(const cs_torch_view *view);
/* Says that a piece's values are the view's, in `file`. The view must outlive the piece. */
void cs_torch_view_locate(cs_piece *piece, const cs_torch_view *view, cs_data_file *file);

/* Whether it is one F32, F64, I32 or I64 value. */
bool cs_torch_view_is_number(const cs_torch_view *view);
/* Reads and checks such a value, outside any pass. */
cs_status cs_torch_view_number(double *number, const cs_torch_view *view);

#endif
