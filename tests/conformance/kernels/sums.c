/* Residual sums, and the sums that gradients go through. */
#include "shapes.h"

static void reference_residual(array *out, const array *x, const array *bias, const array *base,
                               const cs_residual *sum) {
    for (int64_t i = 0; i < x->rows; i++) {
        for (int64_t j = 0; j < x->width; j++) {
            double keep = dropout_factor(&sum->dropout, i, 0, j) * sum->scale;
            double b = at_or(bias, 0, j, 0), start = at_or(base, i, j, 0);
            double size = fabs(start) + masked(keep, fabs(at(x, i, j)) + fabs(b));
            expect(out, i, j, start + masked(keep, at(x, i, j) + b), fp32_error(3) * size);
        }
    }
}

static void check_residual(trial *t) {
    int64_t rows = t->sizes[0], width = t->sizes[1];
    array *x = input(t, "x", t->dtype, rows, width);
    array *bias = option(t, "bias") ? input(t, "bias", t->dtype, 1, width) : NULL;
    array *base = option(t, "base") ? input(t, "base", t->dtype, rows, width) : NULL;
    array *out = option(t, "out_is_x")              ? x
                 : base && option(t, "out_is_base") ? base
                                                    : output(t, "out", t->dtype, rows, width);
    cs_residual sum = {.dtype = t->dtype,
                       .rows = rows,
                       .width = width,
                       .out = out->device,
                       .x = x->device,
                       .bias = on_device(bias),
                       .base = on_device(base),
                       .dropout = choose_dropout(t),
                       .scale = vary(t, "scaled", 2) ? 0.22f : 1};
    reference_residual(out, x, bias, base, &sum);
    RUN(t, t->device->math->residual(t->device, &sum));
}

static void reference_add_rows(array *sums, const array *x) {
    double error = fp32_error(x->rows);
    expect_old_values(sums, error);
    for (int64_t i = 0; i < x->rows; i++)
        for (int64_t j = 0; j < x->width; j++)
            expect_term(sums, 0, j, at(x, i, j), error * fabs(at(x, i, j)));
}

static void check_add_rows(trial *t) {
    array *x = input(t, "x", t->dtype, t->sizes[0], t->sizes[1]);
    array *sums = input(t, "sums", CS_F32, 1, x->width);
    reference_add_rows(sums, x);
    RUN(t,
        t->device->math->add_rows(t->device, sums->device, x->device, t->dtype, x->rows, x->width));
}

static void reference_accumulate(array *to, const array *from, bool add) {
    for (int64_t i = 0; i < to->width; i++) {
        double sum = at(from, 0, i) + (add ? at(to, 0, i) : 0);
        expect(to, 0, i, sum, add ? rounding_error(CS_F32) * fabs(sum) : 0);
    }
}

static void check_accumulate(trial *t) {
    int64_t count = t->sizes[0];
    bool add = option(t, "add");
    array *from = input(t, "from", CS_F32, 1, count);
    array *to = (add ? input : output)(t, "to", t->dtype, 1, count);
    if (count > 2) {
        set(from, 0, 0, -1e6); /* fp16 must overflow, not saturate */
        set(from, 0, 1, 1e-6);
    }
    reference_accumulate(to, from, add);
    RUN(t, t->device->math->accumulate(t->device, to->device, t->dtype, from->device, count, add));
}

/* The depth is capped: a model's billions of values cannot be one sum in fp32. */
static void reference_add_squares(array *sum, const array *x) {
    double error = fp32_error(CS_MIN(x->width, 1024));
    expect_old_values(sum, (double)x->width * rounding_error(CS_F64));
    for (int64_t i = 0; i < x->width; i++) {
        double square = at(x, 0, i) * at(x, 0, i);
        expect_term(sum, 0, 0, square, error * square);
    }
}

static void check_add_squares(trial *t) {
    array *x = input(t, "x", t->dtype, 1, t->sizes[0]);
    array *sum = input(t, "sum", CS_F64, 1, 1);
    if (option(t, "huge"))
        rescale(x, t->dtype == CS_F16 ? 6e4 : 3e38, 0);
    reference_add_squares(sum, x);
    RUN(t, t->device->math->add_squares(t->device, sum->device, x->device, t->dtype, x->width));
}

const operation sum_operations[] = {
    MATH_OPERATION(residual, row_shapes, 2),
    MATH_OPERATION(add_rows, row_shapes, 2),
    MATH_OPERATION(accumulate, count_shapes, 1),
    MATH_OPERATION(add_squares, count_shapes, 1),
    {0},
};
