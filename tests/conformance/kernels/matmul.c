#include "trial.h"

static double operand_at(const array *stored, bool transposed, int64_t row, int64_t column) {
    return transposed ? at(stored, column, row) : at(stored, row, column);
}

static void reference_matmul(array *out, const array *a, const array *b, const array *bias,
                             const cs_matmul *product) {
    bool is_scaled = product->scale != 0; /* which takes one more rounding */
    double error = fp32_error(product->depth + is_scaled), scale = is_scaled ? product->scale : 1;
    for (int64_t i = 0; i < product->rows; i++) {
        for (int64_t j = 0; j < product->columns; j++) {
            double sum = product->accumulate ? at(out, i, j) : at_or(bias, 0, j, 0);
            double size = fabs(sum);
            for (int64_t k = 0; k < product->depth; k++) {
                double term = scale * operand_at(a, product->a.transposed, i, k) *
                              operand_at(b, product->b.transposed, k, j);
                sum += term;
                size += fabs(term);
            }
            expect(out, i, j, sum, error * size);
        }
    }
}

static array *make_operand(trial *t, cs_operand *operand, const char *name, const char *padding,
                           int64_t rows, int64_t columns) {
    int64_t width = operand->transposed ? rows : columns;
    operand->stride = vary_stride(t, padding, width);
    array *stored = padded_input(t, name, t->dtype, operand->transposed ? columns : rows, width,
                                 operand->stride);
    operand->data = stored->device;
    return stored;
}

static void check_matmul(trial *t) {
    int64_t rows = t->sizes[0], columns = t->sizes[1], depth = t->sizes[2];
    cs_matmul product = {.dtype = t->dtype, .rows = rows, .columns = columns, .depth = depth};
    product.a.transposed = option(t, "a_transposed");
    product.b.transposed = option(t, "b_transposed");
    product.scale = rows % 2 == 1 && !product.a.transposed ? 0.375f : 0;
    product.out_dtype = t->dtype != CS_F32 && option(t, "fp32_out") ? CS_F32 : t->dtype;
    product.accumulate = option(t, "accumulate");
    bool biased = !product.accumulate && product.out_dtype == t->dtype && option(t, "bias");
    product.out_stride = vary_stride(t, "out_padding", columns);

    array *a = make_operand(t, &product.a, "a", "a_padding", rows, depth);
    array *b = make_operand(t, &product.b, "b", "b_padding", depth, columns);
    array *bias = biased ? input(t, "bias", t->dtype, 1, columns) : NULL;
    array *out = (product.accumulate ? padded_input : padded_output)(
        t, "out", product.out_dtype, rows, columns, product.out_stride);
    product.bias = on_device(bias);
    product.out = out->device;
    reference_matmul(out, a, b, bias, &product);
    RUN(t, t->device->math->matmul(t->device, &product));
}

/* Rows, columns, depth. */
static const int64_t shapes[][MAX_SIZES] = {
    {7, 19, 13},  {0, 5, 3},     {5, 0, 3},    {5, 3, 0},    {4, 9, 0},    {1, 1, 1},
    {1, 67, 33},  {67, 1, 33},   {33, 35, 1},  {32, 64, 16}, {65, 49, 37}, {131, 133, 9},
    {3, 1100, 5}, {5, 18, 1100}, {2100, 5, 3}, {2, 4200, 2}, {3, 2, 4200}, {50, 70, 270},
};

const operation matmul_operations[] = {MATH_OPERATION(matmul, shapes, 3), {0}};
