#include "history.h"

#include <math.h>

enum { WIDTH = 800, HEIGHT = 450, LEFT = 72, RIGHT = WIDTH - 40, TOP = 48, BOTTOM = HEIGHT - 56 };
#define MOST_TICKS 8
#define MOST_MARKERS 64 /* more would hide the line */
#define EARLY_SHARE 0.1 /* of the steps: where the first drop is taken to lie */
#define TRAINING_COLOUR "#2563eb"
#define HELD_OUT_COLOUR "#ea580c"

static curve_point join(curve_point a, curve_point b) {
    int64_t count = a.count + b.count;
    double share = (double)b.count / (double)count;
    return (curve_point){count, a.step + share * (b.step - a.step),
                         a.loss + share * (b.loss - a.loss), fmin(a.least, b.least),
                         fmax(a.most, b.most)};
}

void curve_add(curve *losses, int64_t step, double loss) {
    if (!isfinite((float)loss))
        return;
    curve_point *points = losses->points, added = {1, (double)step, loss, loss, loss};
    if (losses->count == 0)
        losses->first_step = step;
    losses->last_step = step;
    if (losses->count > 0 && points[losses->count - 1].count < (int64_t)1 << losses->halvings) {
        points[losses->count - 1] = join(points[losses->count - 1], added);
        return;
    }
    if (losses->count == CURVE_POINTS) {
        losses->count /= 2;
        losses->halvings++;
        for (int i = 0; i < losses->count; i++)
            points[i] = join(points[2 * i], points[2 * i + 1]);
    }
    points[losses->count++] = added;
}

typedef struct {
    double low, high, tick;
    double from, to; /* pixels */
} axis;

typedef struct {
    axis x, y;
} frame;

static double place(const axis *along, double value) {
    return along->from +
           (value - along->low) / (along->high - along->low) * (along->to - along->from);
}

static void cover(frame *view, const curve *losses) {
    for (int i = 0; i < losses->count; i++) {
        view->x.low = fmin(view->x.low, (double)losses->first_step);
        view->x.high = fmax(view->x.high, (double)losses->last_step);
        view->y.low = fmin(view->y.low, losses->points[i].least);
        view->y.high = fmax(view->y.high, losses->points[i].most);
    }
}

static double highest_after(const curve *losses, double step) {
    double highest = -INFINITY;
    for (int i = 0; i < losses->count; i++)
        if (losses->points[i].step > step)
            highest = fmax(highest, losses->points[i].most);
    return highest;
}

/* The loss often falls further in the first few steps than in all the rest, which would then be a
 * flat line. So the early losses may add no more to the axis than the later ones span. */
static void crop_first_drop(frame *view, const curve *training, const curve *held_out) {
    if (training->count * EARLY_SHARE < 1)
        return;
    double early = view->x.low + EARLY_SHARE * (view->x.high - view->x.low);
    double later = fmax(highest_after(training, early), highest_after(held_out, early));
    if (later > view->y.low)
        view->y.high = fmin(view->y.high, later + (later - view->y.low));
}

/* Widens the axis to multiples of a tick that is 1, 2 or 5 times a power of ten. */
static void round_out(axis *along, double least_tick) {
    if (along->low > along->high)
        along->low = along->high = 0;
    double wanted = fmax((along->high - along->low) / MOST_TICKS, least_tick);
    double power = pow(10, floor(log10(wanted))), ratio = wanted / power;
    along->tick = power * (ratio <= 1 ? 1 : ratio <= 2 ? 2 : ratio <= 5 ? 5 : 10);
    along->low = floor(along->low / along->tick) * along->tick;
    along->high = fmax(ceil(along->high / along->tick) * along->tick, along->low + along->tick);
}

static long intervals(const axis *along) {
    return lround((along->high - along->low) / along->tick);
}

static void draw_axes(cs_text *svg, const frame *view) {
    for (long i = 0; i <= intervals(&view->y); i++) {
        double loss = view->y.low + (double)i * view->y.tick, y = place(&view->y, loss);
        cs_text_printf(svg, "<path d='M%d %.1fH%d' stroke='#e5e7eb'/>", LEFT, y, RIGHT);
        cs_text_printf(svg, "<text x='%d' y='%.1f' text-anchor='end'>%g</text>\n", LEFT - 8, y + 4,
                       loss);
    }
    for (long i = 0; i <= intervals(&view->x); i++) {
        double step = view->x.low + (double)i * view->x.tick, x = place(&view->x, step);
        cs_text_printf(svg, "<path d='M%.1f %dv5' stroke='#6b7280'/>", x, BOTTOM);
        cs_text_printf(svg, "<text x='%.1f' y='%d' text-anchor='middle'>%s</text>\n", x,
                       BOTTOM + 20, cs_count_label((uint64_t)step).text);
    }
    cs_text_printf(svg, "<path d='M%d %dV%dH%d' fill='none' stroke='#6b7280'/>\n", LEFT, TOP,
                   BOTTOM, RIGHT);
    cs_text_printf(svg, "<text x='%d' y='%d' text-anchor='middle'>step</text>\n",
                   (LEFT + RIGHT) / 2, HEIGHT - 12);
    cs_text_printf(
        svg, "<text transform='translate(18 %d) rotate(-90)' text-anchor='middle'>loss</text>\n",
        (TOP + BOTTOM) / 2);
}

static void put_point(cs_text *svg, const frame *view, double step, double loss) {
    cs_text_printf(svg, "%.1f,%.1f ", place(&view->x, step), place(&view->y, loss));
}

/* Where a point stands for several losses, a band shows their range. */
static void draw_band(cs_text *svg, const frame *view, const curve *losses, const char *colour) {
    cs_text_printf(svg, "<polygon fill='%s' opacity='0.18' points='", colour);
    for (int i = 0; i < losses->count; i++)
        put_point(svg, view, losses->points[i].step, losses->points[i].most);
    for (int i = losses->count - 1; i >= 0; i--)
        put_point(svg, view, losses->points[i].step, losses->points[i].least);
    cs_text_add(svg, "'/>\n");
}

static void draw_series(cs_text *svg, const frame *view, const curve *losses, const char *id,
                        const char *colour, bool with_markers) {
    cs_text_printf(svg, "<g id='%s' clip-path='url(#chart)'>\n", id);
    if (losses->halvings > 0)
        draw_band(svg, view, losses, colour);
    cs_text_printf(
        svg,
        "<polyline fill='none' stroke='%s' stroke-width='1.6' stroke-linejoin='round' points='",
        colour);
    for (int i = 0; i < losses->count; i++)
        put_point(svg, view, losses->points[i].step, losses->points[i].loss);
    cs_text_add(svg, "'/>\n");
    for (int i = 0; with_markers && i < losses->count; i++)
        cs_text_printf(svg, "<circle cx='%.1f' cy='%.1f' r='3.5' fill='%s'/>\n",
                       place(&view->x, losses->points[i].step),
                       place(&view->y, losses->points[i].loss), colour);
    cs_text_add(svg, "</g>\n");
}

static void draw_legend(cs_text *svg, int x, const curve *losses, const char *name,
                        const char *colour) {
    cs_text_printf(svg, "<path d='M%d %dh20' stroke='%s' stroke-width='3'/>", x, TOP - 24, colour);
    cs_text_printf(svg, "<text x='%d' y='%d'>%s", x + 26, TOP - 20, name);
    if (losses->halvings > 0)
        cs_text_printf(svg, " (mean and range of %s at a time)",
                       cs_count_label((uint64_t)1 << losses->halvings).text);
    cs_text_add(svg, "</text>\n");
}

void draw_curves(cs_text *svg, const curve *training, const curve *held_out) {
    frame view = {.x = {INFINITY, -INFINITY, .from = LEFT, .to = RIGHT},
                  .y = {INFINITY, -INFINITY, .from = BOTTOM, .to = TOP}};
    cover(&view, training);
    cover(&view, held_out);
    double highest = view.y.high;
    crop_first_drop(&view, training, held_out);
    round_out(&view.x, 1);
    round_out(&view.y, fmax(1e-4 * fabs(fmax(view.y.high, 0)), 1e-6));

    cs_text_printf(
        svg,
        "<svg xmlns='http://www.w3.org/2000/svg' width='%d' height='%d' viewBox='0 0 %d %d' "
        "font-family='sans-serif' font-size='13' fill='#374151'>\n%s",
        WIDTH, HEIGHT, WIDTH, HEIGHT, CURVE_TITLE);
    draw_axes(svg, &view);
    cs_text_printf(svg, "<clipPath id='chart'><rect y='%d' width='%d' height='%d'/></clipPath>\n",
                   TOP - 4, WIDTH, HEIGHT);
    if (highest > view.y.high)
        cs_text_printf(svg,
                       "<text x='%d' y='%d' fill='#6b7280'>earlier losses reach %.4g, above the "
                       "chart</text>\n",
                       (LEFT + RIGHT) / 2 + 16, TOP + 16, highest);
    draw_series(svg, &view, training, "training", TRAINING_COLOUR, training->count == 1);
    draw_legend(svg, LEFT, training, "training", TRAINING_COLOUR);
    if (held_out->count > 0) {
        draw_series(svg, &view, held_out, "held-out", HELD_OUT_COLOUR,
                    held_out->count <= MOST_MARKERS);
        draw_legend(svg, (LEFT + RIGHT) / 2 + 16, held_out, "held out", HELD_OUT_COLOUR);
    }
    cs_text_add(svg, "</svg>\n");
}
