/* Cross entropy over a vocabulary that ranks share. */
#include "shapes.h"

enum { LARGEST, SUM, TARGET, SUMMARY_WIDTH };

/* A split vocabulary has an empty part, one before these logits, these, and one after. */
enum { EMPTY_PART, EARLIER_PART, OWN_PART, LATER_PART, PARTS, OTHER_COLUMNS = 3 };

typedef struct {
    cs_logits call;
    array *values, *targets;
    bool split;
    double centre;
} logits;

static bool part_has(double target, int64_t first, int64_t count) {
    return target >= (double)first && target < (double)(first + count);
}

/* Fills the rows of `summaries` from `start` on. */
static void reference_summarize(array *summaries, int64_t start, const array *values, int64_t first,
                                const array *targets) {
    for (int64_t i = 0; i < values->rows; i++) {
        double largest = -INFINITY, sum = 0, target = at(targets, 0, i);
        for (int64_t j = 0; j < values->width; j++)
            largest = fmax(largest, at(values, i, j));
        for (int64_t j = 0; j < values->width; j++)
            sum += exp(at(values, i, j) - largest);
        bool here = part_has(target, first, values->width);
        expect(summaries, start + i, LARGEST, largest, isnan(sum) ? INFINITY : 0);
        expect(summaries, start + i, SUM, sum, 4 * fp32_error(values->width) * sum);
        expect(summaries, start + i, TARGET, here ? at(values, i, (int64_t)target - first) : 0, 0);
    }
}

static void reference_cross_entropy(array *losses, array *gradient, const array *summaries,
                                    const logits *l, double scale, double cap) {
    expect_zeros(losses);
    if (gradient)
        expect_zeros(gradient);
    for (int64_t i = 0, rows = l->call.rows; i < rows; i++) {
        int64_t target = (int64_t)at(l->targets, 0, i);
        if (target == CS_NO_TARGET)
            continue;
        double sum = 0, chosen = 0; /* fp64 holds the exponentials of all logits here */
        for (int64_t row = i; row < summaries->rows; row += rows) {
            sum += at(summaries, row, SUM) * exp(at(summaries, row, LARGEST));
            chosen += at(summaries, row, TARGET);
        }
        double error = fp32_error(1) * (8 + fabs(log(sum)));
        expect(losses, 0, i, log(sum) - chosen, error);
        for (int64_t j = 0; gradient && j < l->call.count; j++) {
            double p = exp(at(l->values, i, j)) / sum, hot = l->call.first + j == target;
            double slope = cap_slope(at(l->values, i, j), cap);
            expect(gradient, i, j, scale * (p - hot) * slope,
                   scale * (error * p + fp32_error(1) * hot));
        }
    }
}

/* Targets favour the columns on both sides of this part's ends. */
static logits make_logits(trial *t) {
    static const double centres[] = {0, 120, -120}; /* beyond the range of exp in fp32 */
    int64_t rows = t->sizes[0], count = t->sizes[1];
    logits l = {.split = count == 0 || option(t, "split"), .centre = centres[vary(t, "centre", 3)]};
    l.values = padded_input(t, "logits", CS_F32, rows, count, vary_stride(t, "padding", count));
    rescale(l.values, 4, l.centre);
    int64_t first = l.split ? OTHER_COLUMNS : 0, vocabulary = count + 2 * first;
    l.targets = output(t, "targets", CS_I32, 1, rows);
    for (int64_t i = 0; i < rows; i++) {
        const int64_t edges[] = {CS_NO_TARGET, first - 1, first, first + count - 1, first + count};
        int64_t kind = below(t, 8), target = kind < 5 ? edges[kind] : below(t, vocabulary);
        set(l.targets, 0, i, (double)CS_MIN(target, vocabulary - 1));
    }
    l.call = (cs_logits){.rows = rows,
                         .first = first,
                         .count = count,
                         .logits = l.values->device,
                         .stride = l.values->stride,
                         .targets = l.targets->device};
    return l;
}

static void check_summarize_logits(trial *t) {
    logits l = make_logits(t);
    array *summaries = output(t, "summaries", CS_F32, l.call.rows, SUMMARY_WIDTH);
    reference_summarize(summaries, 0, l.values, l.call.first, l.targets);
    RUN(t, t->device->math->summarize_logits(t->device, summaries->device, &l.call));
}

static array *gather_summaries(trial *t, const logits *l) {
    int64_t rows = l->call.rows;
    array *all = output(t, "summaries", CS_F32, (l->split ? PARTS : 1) * rows, SUMMARY_WIDTH);
    reference_summarize(all, l->split ? OWN_PART * rows : 0, l->values, l->call.first, l->targets);
    for (int part = 0; l->split && part < PARTS; part++) {
        if (part == OWN_PART)
            continue;
        array *other =
            input(t, "other logits", CS_F32, rows, part == EMPTY_PART ? 0 : OTHER_COLUMNS);
        rescale(other, 6, l->centre);
        int64_t first = part == LATER_PART ? l->call.first + l->call.count : 0;
        reference_summarize(all, part * rows, other, first, l->targets);
    }
    adopt_expected(all);
    return all;
}

static void check_cross_entropy(trial *t) {
    logits l = make_logits(t);
    array *summaries = gather_summaries(t, &l);
    array *losses = output(t, "losses", CS_F32, 1, l.call.rows), *gradient = NULL;
    if (option(t, "gradient"))
        gradient =
            t->dtype == CS_F32 && option(t, "in_place")
                ? l.values
                : padded_output(t, "gradient", t->dtype, l.call.rows, l.call.count, l.call.stride);
    cs_cross_entropy entropy = {.summaries = summaries->device,
                                .parts = l.split ? PARTS : 1,
                                .losses = losses->device,
                                .gradient = on_device(gradient),
                                .dtype = t->dtype,
                                .scale = 37.5f,
                                .cap = vary(t, "capped", 2) ? (float)fabs(l.centre) + 4.5f : 0};
    reference_cross_entropy(losses, gradient, summaries, &l, entropy.scale, entropy.cap);
    RUN(t, t->device->math->cross_entropy(t->device, &entropy, &l.call));
}

/* From values that the cap hardly changes, which must keep their precision, to far beyond it. */
static void check_soft_cap(trial *t) {
    static const double ranges[] = {0.01, 20, 100, 1e30};
    const float cap = 30;
    array *x = input(t, "x", CS_F32, 1, t->sizes[0]);
    rescale(x, ranges[choose(t, "range", CS_LENGTH(ranges))], 0);
    for (int64_t i = 0; i < x->width; i++) {
        double y = capped(at(x, 0, i), cap);
        expect(x, 0, i, y, 8 * rounding_error(CS_F32) * fabs(y));
    }
    RUN(t, t->device->math->soft_cap(t->device, x->device, x->width, cap));
}

const operation loss_operations[] = {
    MATH_OPERATION(soft_cap, count_shapes, 1),
    MATH_OPERATION(summarize_logits, row_shapes, 2),
    MATH_OPERATION(cross_entropy, row_shapes, 2),
    {0},
};
