#include "shapes.h"

enum { MEAN, INVERSE_DEVIATION };

typedef struct {
    cs_norm call;
    array *x, *weight, *bias, *statistics, *moments;
} norm;

static double gain(const norm *n, int64_t column) {
    return n->weight ? at(n->weight, 0, column) + n->call.weight_offset : 1;
}

static void reference_statistics(const norm *n) {
    double width = (double)n->call.width, error = fp32_error(n->call.width);
    for (int64_t i = 0; i < n->call.rows; i++) {
        double mean = 0, size = 0, variance = 0;
        for (int64_t j = 0; j < n->call.width && !n->call.rms; j++) {
            mean += at(n->x, i, j) / width;
            size += fabs(at(n->x, i, j)) / width;
        }
        for (int64_t j = 0; j < n->call.width; j++)
            variance += (at(n->x, i, j) - mean) * (at(n->x, i, j) - mean) / width;
        if (n->moments)
            variance = at(n->moments, 0, i) / n->call.parts;
        double inverse = 1 / sqrt(variance + n->call.epsilon);
        expect(n->statistics, i, MEAN, mean, error * size);
        /* The 4 is for squares that are much alike, whose roundings do not cancel. */
        expect(n->statistics, i, INVERSE_DEVIATION, inverse,
               error * (4 + size * inverse) * inverse);
    }
}

static void reference_norm(array *y, const norm *n) {
    reference_statistics(n);
    for (int64_t i = 0; i < n->call.rows; i++) {
        const double *row = n->statistics->expected + 2 * i, *slack = n->statistics->slack + 2 * i;
        for (int64_t j = 0; j < n->call.width; j++) {
            double centred = at(n->x, i, j) - row[MEAN];
            double weight = gain(n, j), bias = at_or(n->bias, 0, j, 0);
            double scaled = centred * row[INVERSE_DEVIATION] * weight;
            double inherited =
                slack[MEAN] * row[INVERSE_DEVIATION] + fabs(centred) * slack[INVERSE_DEVIATION];
            expect(y, i, j, scaled + bias,
                   inherited * fabs(weight) + fp32_error(1) * (fabs(scaled) + fabs(bias)));
        }
    }
}

static double normalized(const norm *n, int64_t row, int64_t column) {
    return (at(n->x, row, column) - at(n->statistics, row, MEAN)) *
           at(n->statistics, row, INVERSE_DEVIATION);
}

/* What the error of `normalized` is relative to. */
static double normalized_size(const norm *n, int64_t row, int64_t column) {
    return (fabs(at(n->x, row, column)) + fabs(at(n->statistics, row, MEAN))) *
           at(n->statistics, row, INVERSE_DEVIATION);
}

/* With g = dy * weight and z = normalized: dx += (g - mean(g) - z * mean(g * z)) / deviation. */
static void reference_norm_backward(array *dx, const array *dy, const norm *n) {
    double width = (double)n->call.width, error = 2 * fp32_error(n->call.width);
    for (int64_t i = 0; i < n->call.rows; i++) {
        double mean_g = 0, mean_gz = 0, size_g = 0, size_gz = 0;
        for (int64_t j = 0; j < n->call.width; j++) {
            double g = at(dy, i, j) * gain(n, j);
            mean_g += n->call.rms ? 0 : g / width;
            mean_gz += g * normalized(n, i, j) / width;
            size_g += fabs(g) / width;
            size_gz += fabs(g) * normalized_size(n, i, j) / width;
        }
        double inverse = at(n->statistics, i, INVERSE_DEVIATION);
        if (n->moments)
            size_gz = mean_gz = at(n->moments, 0, i) / n->call.parts * inverse;
        for (int64_t j = 0; j < n->call.width; j++) {
            double g = at(dy, i, j) * gain(n, j);
            expect_term(dx, i, j, (g - mean_g - normalized(n, i, j) * mean_gz) * inverse,
                        error * (fabs(g) + size_g + normalized_size(n, i, j) * size_gz) * inverse);
        }
    }
}

/* The gradient of the weight, or else of the bias. */
static void reference_parameter_gradient(array *sums, bool of_weight, const array *dy,
                                         const norm *n) {
    double error = fp32_error(n->call.rows);
    expect_old_values(sums, error);
    for (int64_t i = 0; i < n->call.rows; i++)
        for (int64_t j = 0; j < n->call.width; j++)
            expect_term(sums, 0, j, at(dy, i, j) * (of_weight ? normalized(n, i, j) : 1),
                        error * fabs(at(dy, i, j)) * (of_weight ? normalized_size(n, i, j) : 1));
}

static norm make_norm(trial *t, bool backward) {
    int64_t rows = t->sizes[0], width = t->sizes[1];
    norm n = {.x = input(t, "x", t->dtype, rows, width)};
    n.weight = option(t, "weight") ? input(t, "weight", t->dtype, 1, width) : NULL;
    if (option(t, "bias"))
        n.bias = (backward ? random_array : input)(t, "bias", t->dtype, 1, width);
    n.statistics = output(t, "statistics", CS_F32, rows, 2);
    n.statistics->unspecified = width == 0;
    /* A mean far from 0 defeats a variance taken as mean(x^2) - mean(x)^2. */
    rescale(n.x, 1, vary(t, "far_mean", 2) ? 50 : 0.25);
    n.call = (cs_norm){.dtype = t->dtype,
                       .rows = rows,
                       .width = width,
                       .rms = option(t, "rms"),
                       .epsilon = 0.02f, /* large enough to show in 16 bits */
                       .x = n.x->device,
                       .weight = on_device(n.weight),
                       .bias = on_device(n.bias),
                       .statistics = n.statistics->device,
                       .weight_offset = (float)vary(t, "weight_offset", 2)};
    if (vary(t, "divided", 2) && n.call.rms) {
        n.moments = random_array(t, "moments", CS_F32, 1, rows);
        rescale(n.moments, 1, 2);
        n.call.moments = n.moments->device;
        n.call.parts = 3;
    }
    return n;
}

static void check_norm(trial *t) {
    norm n = make_norm(t, false);
    array *y = output(t, "y", t->dtype, n.call.rows, n.call.width);
    reference_norm(y, &n);
    RUN(t, t->device->math->norm(t->device, y->device, &n.call));
}

static array *make_parameter_gradient(trial *t, const char *name, bool of_weight, const array *dy,
                                      const norm *n) {
    if (!(of_weight ? n->weight : n->bias) || !option(t, name))
        return NULL;
    array *sums = random_array(t, name, CS_F32, 1, n->call.width);
    reference_parameter_gradient(sums, of_weight, dy, n);
    return sums;
}

static void check_norm_backward(trial *t) {
    norm n = make_norm(t, true);
    reference_statistics(&n);
    adopt_expected(n.statistics);
    array *dy = input(t, "dy", t->dtype, n.call.rows, n.call.width), *dx;
    bool accumulate = option(t, "accumulate");
    if (accumulate) {
        dx = random_array(t, "dx", t->dtype, dy->rows, dy->width);
        expect_old_values(dx, fp32_error(1));
    } else {
        dx = option(t, "dx_is_dy") ? dy : output(t, "dx", t->dtype, dy->rows, dy->width);
        expect_zeros(dx);
    }
    reference_norm_backward(dx, dy, &n);
    cs_norm_gradients gradients = {.x = dx->device, .accumulate = accumulate};
    gradients.weight = on_device(make_parameter_gradient(t, "dweight", true, dy, &n));
    gradients.bias = on_device(make_parameter_gradient(t, "dbias", false, dy, &n));
    RUN(t, t->device->math->norm_backward(t->device, &gradients, dy->device, &n.call));
}

static void check_norm_moments(trial *t) {
    bool backward = option(t, "backward");
    norm n = make_norm(t, true);
    array *dy = backward ? input(t, "dy", t->dtype, n.call.rows, n.call.width) : NULL;
    array *moments = output(t, "own moments", CS_F32, 1, n.call.rows);
    moments->unspecified = n.call.width == 0;
    expect_zeros(moments);
    for (int64_t i = 0; i < n.call.rows; i++) {
        for (int64_t j = 0; j < n.call.width; j++) {
            double x = at(n.x, i, j), other = dy ? at(dy, i, j) * gain(&n, j) : x;
            double term = x * other / (double)n.call.width;
            expect_term(moments, 0, i, term, 4 * fp32_error(n.call.width) * fabs(term));
        }
    }
    RUN(t, t->device->math->norm_moments(t->device, moments->device, on_device(dy), &n.call));
}

const operation norm_operations[] = {
    MATH_OPERATION(norm_moments, row_shapes, 2),
    MATH_OPERATION(norm, row_shapes, 2),
    MATH_OPERATION(norm_backward, row_shapes, 2),
    {0},
};
